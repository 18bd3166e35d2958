"""
Account for the memory of a step
================================

Two lines of arithmetic predict the peak memory of a training step, and a meter that
sees every tensor confirms it on each rank.

You will find where in the step the peak is, measure a model of your own, and read an
out-of-memory message. Read :doc:`/concepts/memory` first: it introduces the four things
that fill a GPU.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
import weakref
from collections.abc import Callable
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

SUPPORTED_RANKS = (2,)  # one with a small batch, and one with a large one
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# Predict the peak
# ----------------
# Two ranks train the same model in float32 with AdamW. Rank 0 gets one row of the
# batch and rank 1 gets eight, as if it had drawn the long documents.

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
# Each parameter costs 4 bytes for its weight, 4 for its gradient and 8 for the
# optimizer's state. Each token costs its :term:`activations <activation>`. A block
# keeps 16 vectors of the model's width: the input and output of two norms (4), the
# query, key, value and output of the attention (4), and the input and output of the
# GELU, each four times as wide (8). The last norm keeps two more, and the loss keeps a
# number for each word of the vocabulary.
#
# These are never all there at once, so there are two candidates for the peak.
#
# - **The start of backward** has all activations and no gradients yet. The loss makes
#   two more tensors as large as the logits, which matters with a large vocabulary.
# - **The optimizer step** has all gradients and no activations. With ``foreach=True``,
#   the default on GPUs, AdamW makes one more temporary copy of the parameters.


def predict(P: float, tokens: int, width: int, depth: int, vocab: int) -> dict:
    activations = 4 * tokens * (16 * width * depth + 2 * width + vocab)
    backward = 4 * P + 8 * P + activations + 2 * 4 * tokens * vocab
    return {"backward": backward, "optimizer": 4 * P + 4 * P + 8 * P + 4 * P}


torch.manual_seed(0)
initial, batch = TinyLM().to(device), data[:9]
rows = batch.split([1, 8])[rank]
P = sum(p.numel() for p in initial.parameters())
predicted = predict(P, len(rows) * CONTEXT, WIDTH, len(initial.blocks), VOCAB)
print(*(f"{phase}: {size:9,} bytes" for phase, size in predicted.items()), sep="    ")

# %%
# Measure it
# ----------
# A dispatch mode sees every operator that PyTorch runs, in backward and in the
# optimizer too. (It is documented, though its module is private.) This one holds weak
# references to the results, so that after each operator it knows which are still alive.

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


def measure(model: nn.Module, optimizer: Any, get_loss: Callable) -> list:
    with Meter(model, optimizer) as meter:
        for _ in range(2):  # the optimizer's state is missing from the first
            meter.phase = "forward"
            loss = get_loss()
            meter.phase = "backward"
            loss.backward()
            meter.phase = "optimizer"
            optimizer.step()
            optimizer.zero_grad()
    phase, sizes = max(meter.history, key=lambda moment: sum(moment[1]))
    print(f"peak of {sum(sizes):,} bytes in {phase}:")
    print("{:,} weights, {:,} gradients, {:,} state, {:,} other".format(*sizes))
    return meter.history


# %%
# The ranks add up their gradients in place, which takes no memory, and each weights
# its loss by its share of the rows. Attention kernels differ a little in what they
# keep, so allow the prediction 15%.

model = copy.deepcopy(initial)
for p in model.parameters():
    p.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
optimizer, share = torch.optim.AdamW(model.parameters(), foreach=True), len(rows) / 9
history = measure(model, optimizer, lambda: loss_on(model, rows) * share)

peaks = {at: max(sum(s) for phase, s in history if phase == at) for at in predicted}
print(*(f"{at}: {peaks[at] / predicted[at]:.0%}" for at in peaks), "of the prediction")
torch.testing.assert_close(peaks, predicted, rtol=0.15, atol=0)
assert max(peaks, key=lambda at: peaks[at]) == ["optimizer", "backward"][rank]

# %%
# Those were real steps: Adam's averages of the gradients are those of one process that
# takes all nine rows.

reference = copy.deepcopy(initial)
alone = torch.optim.AdamW(reference.parameters())
for _ in range(2):
    loss_on(reference, batch).backward()
    alone.step()
    alone.zero_grad()
torch.testing.assert_close(optimizer.state_dict()["state"], alone.state_dict()["state"])

# %%

# sphinx_gallery_fold = "Plotting code"
runs: list[Any] = [None] * world_size
dist.all_gather_object(runs, (history, max(predicted.values())))
if rank == 0:
    from itertools import groupby

    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(2, figsize=(7.5, 5), sharey=True, layout="constrained")
    for r, (ax, (moments, expected)) in enumerate(zip(axes, runs, strict=True)):
        phases, sizes = zip(*moments, strict=True)
        kB = torch.tensor(sizes).T[[0, 2, 1, 3]] / 1000
        spans = [(phase, len(list(same))) for phase, same in groupby(phases)]
        x = [i + j / n for i, (_, n) in enumerate(spans) for j in range(n)]
        names = ["weights", "optimizer state", "gradients", "activations and the rest"]
        shades = ["0.35", "0.6", "0.82", COLOURS[r]]
        ax.stackplot(x, kB, labels=names, colors=shades, step="post")
        ax.axhline(expected / 1000, color="black", ls="--", label="predicted peak")
        ax.set_xticks(range(len(spans)), [f"  {at}" for at, _ in spans], ha="left")
        ax.set(title=f"rank {r}", ylabel="kB", xlim=(0, len(spans)))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].legend(ncols=3, frameon=False, fontsize=9, loc="upper left")
    fig.set_label(
        "Memory after each operator of two steps. Activations rise in forward and fall "
        "in backward, as gradients appear. Rank 0 peaks in the optimizer step, and "
        "rank 1 at the start of the second backward pass, both near the prediction."
    )
    fig.savefig("memory_timeline.png", bbox_inches="tight")

# %%
# The same model peaks in two different places, and they call for different remedies. A
# smaller batch or :doc:`activation checkpointing <activation_checkpointing>` would help
# rank 1, and do nothing for rank 0, which needs :doc:`sharding <zero>`. Rank 1's second
# step is also higher than its first, which began without the optimizer's state: one
# step that fits proves nothing.
#
# Your own model
# --------------
# ``measure`` takes any unsharded model on ``device``, its optimizer, and a function
# that returns a loss. Here is another design, whose head is tied to its embedding, with
# a frozen layer in between. The tied weight should count once, and the frozen ones
# should cost 4 bytes each and not 16. The meter misses buffers, such as a stored mask,
# so add their ``nbytes`` to its peak.

layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).requires_grad_(False)
own = nn.Sequential(nn.Embedding(VOCAB, 64), layer, nn.Linear(64, VOCAB, bias=False))
own.to(device)[2].weight = own[0].weight
moments = measure(own, torch.optim.AdamW(own.parameters()), lambda: loss_on(own, rows))

frozen = sum(p.numel() for p in layer.parameters())
stays = max(sum(sizes[:3]) for _, sizes in moments)  # Adam's step count may add 4
torch.testing.assert_close(stays, 4 * frozen + 16 * VOCAB * 64, atol=4, rtol=0)

# %%
# For a model that is too large to try, the formula gives a first answer. This one is
# calculated and not measured: 7 billion parameters, and one row of 4,096 tokens.

large = predict(7e9, tokens=4096, width=4096, depth=32, vocab=32_000)
print(*(f"{phase}: {size / 1e9:.0f} GB" for phase, size in large.items()), sep="    ")

# %%
# Neither fits an 80 GB GPU, and no smaller batch changes that. The
# :doc:`planner </explorers/memory>` lists layouts that do fit, and
# :doc:`../scaling/dry_run` measures a sharded model of that size on a laptop.
#
# A mistake: validation that keeps its activations
# ------------------------------------------------
# It is ``backward()`` that frees activations, and a validation loop never calls it. If
# the loop adds up its losses, the sum keeps every batch's activations alive.
# ``model.eval()`` does not prevent that, and :class:`torch.no_grad` does.


def validate(batches: int) -> int:
    with Meter(model.eval(), optimizer) as meter:
        sum(loss_on(model, some) for some in data.split(4)[:batches])
    return max(sizes[-1] for _, sizes in meter.history)


leaking = [validate(batches) for batches in (2, 4, 6)]
with torch.no_grad():
    flat = [validate(batches) for batches in (2, 4, 6)]
print(f"peak bytes for 2, 4 and 6 batches: {leaking}\nunder no_grad: {flat}")
assert leaking[2] > 2.5 * leaking[0] and flat[2] == flat[0]

# %%
# Read an out-of-memory message
# -----------------------------
# The meter counts tensors, as :func:`torch.cuda.max_memory_allocated` does on a GPU. A
# GPU holds more than that, and the error says how much. This is its wording in torch's
# ``c10/cuda/CUDACachingAllocator.cpp``.
#
# .. code-block:: text
#
#     # Not run: it needs a GPU. The figures are made up, and the last lines left out.
#     torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
#     GPU 1 has a total capacity of 79.19 GiB of which 1.21 GiB is free.
#     Including non-PyTorch memory, this process has 77.97 GiB memory in use.
#     Of the allocated memory 70.12 GiB is allocated by PyTorch,
#     and 6.35 GiB is reserved by PyTorch but unallocated.
#
# - **Tried to allocate** is only the last request, not what the step lacks.
# - **Allocated by PyTorch** is the live tensors: the height of the figure at the moment
#   of the failure. The traceback says in which phase that was.
# - **Reserved but unallocated** lies between live tensors, in pieces that did not suit
#   the request. If it exceeds the request, as here, fragmentation is part of the cause.
# - **In use**, less those two, is CUDA's and NCCL's own memory: 1.5 GiB here.
# - **Capacity**, less what is free and in use, belongs to other processes: none here.
#   The message lists any as ``Process 1234 has ...``.
#
# :doc:`/errors/cuda_out_of_memory` gives the fix for each case.
#
# Recap
# -----
# - The peak is at the start of backward, which grows with the tokens, or in the
#   optimizer step, which grows only with the parameters. Find out which you have.
# - Measure two steps, on the rank with the most tokens.
# - A GPU needs room beyond its tensors, for fragments and for CUDA itself.
#
# **Exercise.** A fused optimizer updates each weight in place, with no temporary copy.
# Predict the bytes for each parameter in the optimizer step with ``fused=True``, and
# measure them. Which rank's peak falls?

# sphinx_gallery_fold = "Answer"
# 16 in place of 20. Only rank 0 gains, and its peak moves into backward.
fused = torch.optim.AdamW(reference.parameters(), fused=True)
moments = measure(reference, fused, lambda: loss_on(reference, rows))
in_step = max(sum(sizes) for phase, sizes in moments if phase == "optimizer")
print(f"{in_step / P:.1f} bytes for each parameter in the optimizer step")
assert round(in_step / P) == 16

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`activation_checkpointing` cuts down the peak that rank 1 has.
