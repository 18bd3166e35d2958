"""
Trade arithmetic for memory with activation checkpointing
=========================================================

A checkpointed block keeps a sixteenth of its activations and computes the rest again,
for at most a third more arithmetic and the same gradients.

You will checkpoint a block by hand, count what full and selective checkpointing save
and add, and combine them with FSDP. Read :doc:`accounting` first.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
import warnings
import weakref
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def connect() -> torch.device:
    """Join the other ranks: on GPUs if each has one that works, or else on the CPU."""
    torch.set_float32_matmul_precision("highest")  # TF32 is too coarse for the checks
    index, problem = int(os.environ["LOCAL_RANK"]), ""
    if not (torch.accelerator.is_available() and dist.is_nccl_available()):
        problem = "no GPU with NCCL"
    elif torch.accelerator.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        problem = "fewer GPUs than ranks"
    else:
        try:
            torch.accelerator.set_device_index(index)
            torch.ones(1, device=index).item()
        except RuntimeError as error:  # as on a card too old for this torch
            problem = str(error).splitlines()[0]

    store, me, size = next(dist.rendezvous("env://"))  # all ranks must choose alike
    store.set(f"problem/{me}", problem)
    problem = max(store.get(f"problem/{r}") for r in range(size)).decode()

    device = torch.device("cpu" if problem else index)
    backend, why = ("gloo", problem) if problem else ("nccl", "a GPU for each rank")
    dist.init_process_group(backend, device_id=None if problem else device)
    atexit.register(time.sleep, 0.1)  # gloo's threads abort if Python exits first
    print(f"using {device} and {backend}: {why}\n", end="")
    return device


if "RANK" not in os.environ:
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 2 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4, 8)  # the batch must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# Checkpoint one block by hand
# ----------------------------
# The backward pass needs a block's :term:`activations <activation>`, but they follow
# from its input. :term:`Activation checkpointing <activation checkpointing>` keeps the
# input alone, and runs the block again when backward gets there.

# sphinx_gallery_fold = "The model and data from the DDP tutorial"
VOCAB, CONTEXT, WIDTH, HEAD = 128, 16, 32, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm1(x)
        q, k, v = (
            layer(h).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class TinyLM(nn.Module):
    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.position = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = self.embed(tokens) + self.position(positions)
        return self.head(self.norm(self.blocks(x)))


SAMPLES, BATCH = 256, 32
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


# %%

torch.manual_seed(0)
DEPTH, batch = 4, data[:BATCH]
initial, rows = TinyLM(DEPTH).to(device), batch.chunk(world_size)[rank]
block, x = Block().to(device), initial.embed(rows.to(device))
(usual,) = torch.autograd.grad(block(x).square().sum(), x)

with torch.no_grad():
    y = block(x)  # forward: nothing is kept but x
(again,) = torch.autograd.grad(block(x), x, 2 * y)  # backward: 2y arrives from above

print(f"one gradient: {usual[0, 0, 0]:+.4f} as usual, {again[0, 0, 0]:+.4f} recomputed")
torch.testing.assert_close(again, usual)

# %%
# Full and selective
# ------------------
# :func:`torch.utils.checkpoint.checkpoint` does that for any function, called as
# ``checkpoint(block, x, use_reentrant=False)``. ``checkpoint_wrapper`` makes the same
# call from outside, so that the model's code stays as it is. Its module is private.
#
# **Full** checkpointing keeps only the block's input. **Selective** checkpointing also
# keeps the results of operators that you list. List the matrix products of the linear
# layers, which are most of the arithmetic, and only the rest is done twice. A kept
# result must not change, so turn off ``inplace=True`` in a ReLU that follows one.

from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.utils.checkpoint import create_selective_checkpoint_contexts

PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
keep_products = partial(create_selective_checkpoint_contexts, PRODUCTS)


def checkpointed(model: nn.Module, **options: object) -> nn.Module:
    model = copy.deepcopy(model)  # so that this page can compare
    for name, block in model.blocks.named_children():
        model.blocks.register_module(name, checkpoint_wrapper(block, **options))
    return model


models = {
    "none": copy.deepcopy(initial),
    "selective": checkpointed(initial, context_fn=keep_products),
    "full": checkpointed(initial),
}

# %%
# Predict the trade
# -----------------
# For each token, a block keeps 16 vectors of the model's width. Full checkpointing
# keeps 1. Selective keeps 10: the input, the results of ``q``, ``k``, ``v``, ``out``
# and ``down``, and 4 for that of ``up``.
#
# A linear layer costs 2 floating-point operations (FLOPs) for each weight and token in
# forward, and 4 in backward. So a second forward pass adds a third. Here it adds less,
# because PyTorch stops recomputing once it has all that backward needs, and backward
# does not need the result of ``down``. That spares 4 of the block's 12 squares of
# weights.

tokens = len(rows) * CONTEXT
once = 6 * tokens * (12 * WIDTH**2 * DEPTH + WIDTH * VOCAB)


def predict(vectors: int, squares_redone: int) -> tuple[int, int]:
    kept = 4 * tokens * (vectors * WIDTH * DEPTH + 2 * WIDTH + VOCAB)
    return kept, once + 2 * tokens * squares_redone * WIDTH**2 * DEPTH


predicted = {"none": predict(16, 0), "selective": predict(10, 0), "full": predict(1, 8)}

# %%
# Count it
# --------
# The meter gives the bytes that are kept at the end of forward, and their peak.
# ``FlopCounterMode`` counts the arithmetic. Take only the linear layers from it, since
# it counts attention on a GPU and not on the CPU.

# sphinx_gallery_fold = "The meter from the previous tutorial"
from torch.utils._python_dispatch import TorchDispatchMode


class Meter(TorchDispatchMode):
    """Notes the bytes of weights, gradients, optimizer state and all other tensors."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.weights, self.optimizer = list(model.parameters()), optimizer
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.phase, self.history = "forward", list[tuple[str, list[int]]]()

    def storages(self, values: Any) -> set[torch.UntypedStorage]:
        here = (t for t in values if torch.is_tensor(t) and t.device == device)
        return {t.untyped_storage() for t in here}  # a view, or a tie, counts once

    def __torch_dispatch__(self, op: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.alive |= self.storages(out if isinstance(out, list | tuple) else [out])
            state = (t for s in self.optimizer.state.values() for t in s.values())
            known = self.weights, (p.grad for p in self.weights), state
            parts = [self.storages(tensors) for tensors in known]
            parts.append(set(self.alive).difference(*parts))
            sizes = [sum(s.nbytes() for s in part) for part in parts]
            self.history.append((self.phase, sizes))
        return out


# %%

from torch.utils.flop_counter import FlopCounterMode


def cost(label: str, model: nn.Module) -> tuple[int, int, list[int]]:
    with FlopCounterMode(display=False) as counter:
        loss_on(model, rows).backward()
    by_operator = counter.get_flop_counts()["Global"]
    flops = sum(by_operator.get(op.overloadpacket, 0) for op in PRODUCTS)

    model.zero_grad()
    with Meter(model, torch.optim.SGD(model.parameters())) as meter:
        loss = loss_on(model, rows)
        loss.clone()  # one more reading, now that the logits are gone
        kept = meter.history[-1][1][-1]
        loss.backward()
    curve = [sizes[-1] for _, sizes in meter.history]
    print(f"{label:9} keeps {kept:9,} bytes, peak {max(curve):9,}; {flops:,} FLOPs")
    return kept, flops, curve


counted = {name: cost(name, model) for name, model in models.items()}
for name in models:
    kept, flops, curve = counted[name]
    assert abs(kept / predicted[name][0] - 1) < 0.15  # attention kernels differ
    assert flops == predicted[name][1]

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(1, 3, figsize=(7.5, 3), sharey=True, layout="constrained")
    for ax, (name, (_, flops, curve)) in zip(axes, counted.items(), strict=True):
        ax.stackplot(range(len(curve)), torch.tensor(curve) / 1e6, colors=COLOURS)
        line = ax.axhline(predicted[name][0] / 1e6, color="black", linestyle="--")
        ax.set(title=f"{name}: {flops / once:.0%} of the FLOPs", xticks=[])
        ax.set_xlabel("forward, then backward")
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("MB of activations on rank 0")
    axes[2].legend([line], ["predicted to be kept"], frameon=False)
    fig.set_label(
        "Activation memory through one step. Without checkpointing it is one tall "
        "peak, and with selective checkpointing a lower one. With full checkpointing "
        "it stays low, with a small tooth for each block as that block runs."
    )
    fig.savefig("checkpointing_memory.png", bbox_inches="tight")

# %%
# Each tooth on the right is one block at work. The peak is what is kept plus one
# block's activations, so a deeper model gains more. Selective checkpointing repeats no
# linear layer, but it does repeat the norms, the GELU and the attention, which take
# time that this count does not show. Use the least that makes your batch fit.
#
# With FSDP, checked against one process
# --------------------------------------
# Wrap the blocks first, and then :doc:`shard <../fsdp/fully_shard>` the wrappers. FSDP
# gathers a block's weights for backward anyway, and the second forward pass uses those.
# So expect the usual three collectives for each block, and two for the rest.

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode

# Neither matters here: the page never changes an output in place, or uses those hooks.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
warnings.filterwarnings("ignore", "Full backward hook")

reference, mesh = copy.deepcopy(initial), init_device_mesh(device.type, (world_size,))
loss_on(reference, batch).backward()

for name in ("selective", "full"):
    model = models[name]
    model.zero_grad()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    with CommDebugMode() as calls:
        loss_on(model, rows).backward()
    print(f"{name}: {calls.get_total_counts()} collectives")

    assert calls.get_total_counts() == 3 * DEPTH + 2
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
    assert list(model.state_dict()) == list(reference.state_dict())

# %%
# The gradients are those of one process with no checkpointing, and the keys of the
# ``state_dict`` are unchanged, so saved weights load either way.
#
# Your own model
# --------------
# ``checkpointed`` needs to know where your blocks are, and ``cost`` uses your
# ``loss_on``. Here is another design, with tied weights and dropout. The second forward
# pass must drop the same units as the first, so PyTorch restores the random state for
# it. From the same seed, the gradients should agree. It does not restore buffers, so a
# checkpointed BatchNorm updates its running statistics twice in each step.

own = nn.Sequential()
own.embed = nn.Embedding(VOCAB, 16)
layer = nn.TransformerEncoderLayer(16, 2, 64, dropout=0.3, batch_first=True)
own.blocks = nn.Sequential(*(copy.deepcopy(layer) for _ in range(3)))
own.head = nn.Linear(16, VOCAB)
own.to(device).head.weight = own.embed.weight

pair = {"none": own, "full": checkpointed(own)}
for name, model in pair.items():
    torch.manual_seed(rank)
    cost(name, model)
torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in pair.values()))

# %%
# A mistake: reentrant checkpointing after a frozen layer
# -------------------------------------------------------
# Older code passes ``use_reentrant=True``, which is also what ``checkpoint`` does if
# you pass nothing. That version joins a block to the graph only if the block's *input*
# needs a gradient. Freeze the embeddings, as fine-tuning often does, and it does not.

from torch.utils.checkpoint import checkpoint


def without_gradient(reentrant: bool) -> int:
    model = checkpointed(initial, checkpoint_fn=checkpoint, use_reentrant=reentrant)
    model.embed.requires_grad_(False)
    model.position.requires_grad_(False)
    with warnings.catch_warnings(record=True) as said:
        loss_on(model, rows).backward()
    missing = sum(p.grad is None for p in model.blocks.parameters())
    print(f"use_reentrant={reentrant}: {missing} of the blocks' tensors lack gradients")
    print(*{f"  warning: {w.message}\n" for w in said}, end="")
    return missing


assert without_gradient(reentrant=True) == len(list(initial.blocks.parameters()))
assert without_gradient(reentrant=False) == 0

# %%
# No block would train. The head still would, so the loss falls, and one warning is the
# only sign. Pass ``use_reentrant=False``, as ``checkpoint_wrapper`` does by default.
# That also avoids :doc:`an error under DDP </errors/marked_ready_twice>`. If backward
# says that it recomputed something else, see :doc:`/errors/recomputed_differently`.
#
# Recap
# -----
# - Checkpoint each block, and then shard. Gradients and collectives stay the same.
# - Full checkpointing keeps a block's input, for up to a third more FLOPs. Selective
#   checkpointing keeps more and repeats less.
# - Weights, gradients and optimizer state are as large as before.
#
# **Exercise.** Wrap all of ``blocks`` as one piece, which keeps a single input in place
# of four. What happens to the bytes that are kept, and to the peak?

# sphinx_gallery_fold = "Answer"
# Less is kept, but backward recomputes all blocks at once. The peak is nearly that of
# no checkpointing, and the extra arithmetic buys next to nothing.
one_piece = copy.deepcopy(initial)
one_piece.blocks = checkpoint_wrapper(one_piece.blocks)
kept, _, curve = cost("one piece", one_piece)
assert kept < counted["full"][0] and max(curve) > 0.8 * max(counted["none"][2])

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`mixed_precision` shrinks the activations that are left.
