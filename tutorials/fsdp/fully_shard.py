"""
Shard a model with FSDP
=======================

Four ranks each store a quarter of the weights, gradients and optimizer state, and still
end with the weights of one process.

It takes three steps: call ``fully_shard`` on each block, call it on the whole model,
and only then create the optimizer. The training loop stays as it is. You will see why
that works, count the memory that it saves, and start a model that is too large for one
GPU. Read :doc:`../data_parallel/ddp` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "GPT", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
import warnings
from collections.abc import Iterable
from pydoc_data.topics import topics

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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 4 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4, 8)  # the batch and every weight must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# Shard one layer by hand
# -----------------------
# Fully sharded data parallelism (:term:`FSDP`) stores each number once. A rank keeps
# only a slice of each weight, its :term:`shard`, and borrows the rest while a layer
# runs. Try it on a linear layer with one row of weights and one input for each rank. An
# :term:`all-gather` lends every rank the whole weight.

weight = torch.arange(2.0 * world_size, device=device).view(world_size, 2)
inputs = torch.tensor([[1.0, r] for r in range(world_size)], device=device)
shard = weight[rank].clone()

pieces = [torch.empty_like(shard) for _ in range(world_size)]
dist.all_gather(pieces, shard)
borrowed = torch.stack(pieces).requires_grad_()
F.linear(inputs[rank], borrowed).square().sum().backward()
print("gradient from my input:", borrowed.grad.int().tolist())

# %%
# Each rank has a gradient for all rows, from its own input. It needs the opposite: the
# gradient for its own row, from all inputs. A :term:`reduce-scatter` adds the gradients
# up, and gives each rank only its row of the sum.

shard_grad = torch.empty_like(shard)
dist.reduce_scatter(shard_grad, list(borrowed.grad))
del pieces, borrowed
print("gradient of my shard:", shard_grad.int().tolist())

F.linear(inputs, weight.requires_grad_()).square().sum().backward()  # one process
torch.testing.assert_close(shard_grad, weight.grad[rank])

# %%
# Add up the first pair of every line in the cell before, and you get rank 0's result.
# That is the whole algorithm: **gather, compute, reduce-scatter, free**. This loss is a
# sum; for the usual mean, FSDP also divides by the number of ranks.
#
# The reference: one process
# --------------------------

# sphinx_gallery_fold = "The block and the data from the DDP tutorial"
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


SAMPLES, BATCH = 256, 32
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


# %%
# Around those blocks, the model now has what makes a real GPT harder to split: a head
# that is *tied* to the embedding, an initialization of its own, a bare parameter, and a
# buffer that is in no state dict, as rotary tables often are.


class GPT(nn.Module):
    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.register_buffer("scale", torch.tensor(WIDTH**0.5), persistent=False)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight  # tied: one matrix, used twice
        for matrix in (p for p in self.parameters() if p.dim() == 2):
            nn.init.normal_(matrix, std=0.05)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens) * self.scale + self.position
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


# %%
# One loop serves every run on this page. It decays only the matrices, and clips the
# gradients. The reference takes each batch whole, and a rank takes one chunk of it.
# (``batch[rank::world_size]`` would leave gaps in memory, which ``.view(-1)`` refuses.)

assert data.chunk(2)[1].is_contiguous() and not data[1::2].is_contiguous()
MAX_NORM = 0.1  # so low that every step is clipped


def train(model: GPT, chunks: int, mine: int) -> list[float]:
    decayed = {"params": [p for p in model.parameters() if p.dim() >= 2]}
    rest = {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0}
    optimizer = torch.optim.SGD([decayed, rest], lr=2.5, weight_decay=0.002)
    losses = []
    for batch in 2 * data.split(BATCH):
        loss = loss_on(model, batch.chunk(chunks)[mine])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        losses.append(loss.item())
    return losses


torch.manual_seed(0)
initial = GPT().to(device)
reference = copy.deepcopy(initial)
losses = train(reference, chunks=1, mine=0)
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < 0.75 * losses[0], "the model must learn"

# %%
# Let ``fully_shard`` do it
# -------------------------
# :func:`~torch.distributed.fsdp.fully_shard`, also called FSDP2, changes a module in
# place. It cuts each parameter along its first dimension, and adds hooks that gather
# and free. The :term:`device mesh` says which ranks to shard over: here, all of them.
#
# The last call takes the parameters that are left. Both tied layers are among them,
# which keeps them tied. Unlike DDP, it :doc:`does not copy rank 0's weights
# </errors/replicas_start_apart>`, so all ranks build the model from one seed.

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# FSDP warns against changing this model's output in place. This page never does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")

mesh = init_device_mesh(device.type, (world_size,))


def shard_blocks(model: GPT, **options: object) -> GPT:
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


model = shard_blocks(copy.deepcopy(initial))
head, mine = model.head.weight, model.head.weight.to_local()
print(f"{type(head).__name__} {list(head.shape)}, of which I hold", end=" ")
print(f"{list(mine.shape)}, starting with {mine[0, 0]:+.4f}")
torch.testing.assert_close(mine, initial.head.weight.chunk(world_size)[rank])
assert model.embed.weight is head, "still tied"

# %%
# Each parameter is now a :term:`DTensor`: a tensor that reports the whole shape, but
# stores only this rank's part. ``to_local()`` returns that part. ``full_tensor()``
# gathers the whole, so it is a collective, and all ranks must call it.
#
# .. _a-mistake-the-optimizer-comes-first:
#
# These are *new* parameters, which is why ``train`` creates the optimizer only now. One
# that was made earlier holds the old ones, and :doc:`the model never learns
# </errors/never_update>`.


def check(model: GPT) -> None:
    weights = {name: p.full_tensor() for name, p in model.state_dict().items()}
    torch.testing.assert_close(weights, reference.state_dict())
    gap = max((weights[n] - p).abs().max() for n, p in reference.named_parameters())
    print(f"the weights differ from one process's by {gap:.1e}")


train(model, chunks=world_size, mine=rank)
check(model)

# %%
# Clip by the norm of the whole gradient
# --------------------------------------
# A rank has only a part of each gradient, and yet the ordinary
# :func:`~torch.nn.utils.clip_grad_norm_` was right: DTensors communicate when they have
# to. Code that reaches for ``to_local()`` sees another norm on each rank. The last
# step's gradient is still there, clipped to ``MAX_NORM``.

whole = nn.utils.get_total_norm(p.grad for p in model.parameters()).full_tensor()
local = nn.utils.get_total_norm(p.grad.to_local() for p in model.parameters())
print(f"the whole gradient's norm is {whole:.3f}, that of my shards {local:.3f}")
torch.testing.assert_close(whole.item(), MAX_NORM, rtol=1e-4, atol=0)
assert local < whole

# %%
# What it saves: bytes on each rank
# ---------------------------------
# Training in float32 with Adam takes 16 bytes for each parameter: 4 for the weight, 4
# for its gradient, and 8 for Adam's two running averages. DDP keeps all of them on
# every rank, and FSDP should divide all of them by the number of ranks. Take one step
# with each, and add up the tensors that this rank holds.

from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def held(tensors: Iterable[torch.Tensor]) -> int:
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)


def count(model: nn.Module) -> list[int]:
    optimizer = torch.optim.Adam(parameters := list(model.parameters()))
    loss_on(model, data[:BATCH].chunk(world_size)[rank]).backward()
    optimizer.step()
    states = optimizer.state.values()
    averages = [state[key] for state in states for key in ("exp_avg", "exp_avg_sq")]
    return [held(parameters), held(p.grad for p in parameters), held(averages)]


P = sum(p.numel() for p in initial.parameters())
ddp = DistributedDataParallel(copy.deepcopy(initial), gradient_as_bucket_view=True)
counted = {"DDP": count(ddp), "FSDP": count(shard_blocks(copy.deepcopy(initial)))}
for name, shards in [("DDP", 1), ("FSDP", world_size)]:
    print(f"{name:4} predicted {16 * P // shards:7,}, counted {sum(counted[name]):7,}")
    assert counted[name] == [size * P // shards for size in (4, 4, 8)]

# %%

# sphinx_gallery_fold = "Plotting code"
everyone: list = [None] * world_size
dist.all_gather_object(everyone, counted)
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    PARTS = {"weights": "", "gradients": "////", "optimizer state": ".."}
    fig, axes = plt.subplots(1, 2, figsize=(6.5, 3.2), sharey=True)
    for ax, name in zip(axes, counted, strict=True):
        for r, sizes in enumerate(torch.tensor([c[name] for c in everyone]) / 1000):
            style = {"facecolor": (COLOURS[r], 0.55), "edgecolor": "0.25"}
            bottom = sizes.cumsum(0) - sizes
            ax.bar(r, sizes, bottom=bottom, hatch=list(PARTS.values()), **style)
        ax.set(title=name, xlabel="rank", xticks=range(world_size))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("kB held")
    keys = [plt.Rectangle((0, 0), 1, 1, fill=False, hatch=h) for h in PARTS.values()]
    axes[1].legend(keys[::-1], list(PARTS)[::-1], frameon=False, handleheight=1.4)
    fig.set_label(
        "Bytes that each rank holds, stacked as weights, gradients and optimizer "
        "state. FSDP divides all three by the number of ranks."
    )
    fig.savefig("fsdp_memory.png", bbox_inches="tight")

# %%
# .. _compute-in-bfloat16:
#
# FSDP does not shrink the :term:`activations <activation>`, which are not in the
# figure. For those, add :doc:`activation checkpointing
# <../memory/activation_checkpointing>`, and :doc:`compute in bfloat16
# <../memory/mixed_precision>`.
#
# Why each block gets its own call
# --------------------------------
# Each call to ``fully_shard`` makes one *unit*: parameters that are gathered together
# and freed together. With a single call, all weights are borrowed at once. With a call
# for each block, expect only the running block, plus the outer unit. ``watch`` counts
# the most bytes that are borrowed at a time, and the collectives of a step.

# sphinx_gallery_fold = "Counting borrowed bytes and collectives"
from torch.distributed.tensor.debug import CommDebugMode

warnings.filterwarnings("ignore", "Full backward hook")  # CommDebugMode's own hooks


def watch(label: str, model: GPT) -> tuple[int, int]:
    seen = []

    def note(*_: object) -> None:  # a gathered parameter is a plain tensor
        seen.append(held(p for p in model.parameters() if not isinstance(p, DTensor)))

    for block in model.blocks:
        block.up.register_forward_hook(note)
    with CommDebugMode() as calls:
        loss_on(model, data[:BATCH].chunk(world_size)[rank]).backward()
    print(f"{label}: {max(seen):7,} bytes borrowed, {calls.get_total_counts()} calls")
    return max(seen), calls.get_total_counts()


# %%

DEPTH = 8
block_bytes = held(initial.blocks[0].parameters())
outer_bytes = 4 * P - held(initial.blocks.parameters())
one_unit = watch("one unit      ", fully_shard(GPT(DEPTH), mesh=mesh))
per_block = watch("a unit a block", shard_blocks(GPT(DEPTH)))

assert one_unit == (outer_bytes + DEPTH * block_bytes, 2)
assert per_block == (outer_bytes + block_bytes, 2 + 3 * DEPTH)

# %%
# The memory is paid for in traffic. Each block makes three calls: an all-gather for the
# forward pass, another for the backward pass, and a reduce-scatter. DDP's all-reduce
# moves as much as two of them, so FSDP sends up to one and a half times as much.
#
# Start on the meta device
# ------------------------
# So far every rank built the whole model, which may be too large for that. On the
# :term:`meta device` a tensor has a shape and no memory. Build *and shard* the model
# there, and let ``to_empty`` allocate only the shards.
#
# They hold garbage, and so do the buffers. So rank 0 builds the model once in CPU
# memory, with the model's own initialization or with pretrained weights, and sends it
# out one tensor at a time.

from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
)

with torch.device("meta"):
    large = GPT()
shard_blocks(large).to_empty(device=device)

torch.manual_seed(0)
source = GPT() if rank == 0 else None
from_rank_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
set_model_state_dict(large, source.state_dict() if source else {}, options=from_rank_0)
for name, buffer in large.named_buffers():  # the state dict lacks some of these
    if source:
        buffer.copy_(source.get_buffer(name))
    dist.broadcast(buffer, src=0)

assert large.head.weight is large.embed.weight and large.scale == initial.scale
train(large, chunks=world_size, mine=rank)
check(large)

# %%
# It trains to the reference's weights again. If the model is too large even for rank
# 0's CPU memory, initialize it in place, as :doc:`../recipes/gpt` does.
#
# A mistake: ``to_empty``, then ``reset_parameters``
# --------------------------------------------------
# Much advice says to call ``to_empty`` and then each layer's ``reset_parameters()``.
# Try that on the unsharded model. Fill it with NaN first, so that what is missed shows.

with torch.device("meta"):
    naive = GPT()
naive.to_empty(device=device)
tensors = naive.state_dict() | dict(naive.named_buffers())
for tensor in tensors.values():
    tensor.fill_(torch.nan)
for module in naive.modules():
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()

missed = [name for name, tensor in tensors.items() if tensor.isnan().any()]
tied = naive.head.weight is naive.embed.weight
spread = naive.embed.weight.std() / initial.embed.weight.std()
print(f"never set: {missed}; tied: {tied}; embedding {spread:.0f} times too large")
assert missed == ["position", "scale"] and not tied and spread > 10

# %%
# That is three faults and no error. ``reset_parameters`` misses what is not in one of
# torch's own layers, and gives the rest torch's initialization in place of yours. And
# ``to_empty`` unties weights that are not sharded yet. The cell before has none of
# these.
#
# On GPUs and on several machines
# -------------------------------
# The file stays as it is. Only a GPU can show that FSDP gathers the next block while
# this one computes, which takes room for two: `torch's tutorial
# <https://docs.pytorch.org/tutorials/intermediate/FSDP_tutorial.html>`__ calls it
# prefetching. To save a sharded model, see :doc:`../operations/checkpoints`.
#
# From FSDP1 to FSDP2
# -------------------
# Older code uses the wrapper class ``FullyShardedDataParallel``, or FSDP1. Its
# ``auto_wrap_policy`` becomes the loop over the blocks, and ``summon_full_params``
# becomes ``full_tensor()``. The meta start above replaces ``param_init_fn`` and
# ``sync_module_states``. :doc:`process_groups` runs both versions side by side, and
# :doc:`../memory/zero` has the sharding strategies and offloading.
#
# Recap
# -----
# - FSDP divides weights, gradients and optimizer state by the number of ranks.
# - Call ``fully_shard`` on each block, then on the model, then create the optimizer.
# - On the meta device: build, shard, ``to_empty``, then fill weights *and* buffers.
#
# **Exercise.** Call ``watch`` once more, and this time pass
# ``reshard_after_forward=False`` to ``shard_blocks``. How many bytes are borrowed now,
# and how many calls are made?

# sphinx_gallery_fold = "Answer"
# No block is freed after its forward pass, so by the last one the whole model is
# borrowed, as with one unit. In return, each block saves one all-gather.
kept = watch("blocks kept", shard_blocks(GPT(DEPTH), reshard_after_forward=False))
assert kept == (one_unit[0], per_block[1] - DEPTH)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`process_groups` keeps FSDP's all-gathers off the slow network between
# machines.
