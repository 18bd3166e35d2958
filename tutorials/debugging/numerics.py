"""
Track down a NaN or a loss spike
================================

Three bad rows hide in the data of four ranks: the job skips two steps together, traces
each fault to its rank and row, and matches one process up to rounding.

You will see why the loss is the wrong thing to test for NaN, seed the ranks so that a
step can be replayed, and tell rounding from a bug. Read
:doc:`../data_parallel/safe_code` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "distance", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import math
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector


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

SUPPORTED_RANKS = (2, 4, 8)  # the batch must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# Data with three bad rows
# ------------------------
# A small network predicts a number from eight measurements. Three rows are damaged in
# ways that real data is. The rest of the page has to find them.

STEPS, BATCH = 30, 32
torch.manual_seed(0)
inputs = torch.randn(STEPS * BATCH, 8)
targets = inputs[:, :4].sum(1, keepdim=True) / 2
inputs[133, 2] = math.nan  # a missing value
inputs[290, 5] = -math.inf  # the logarithm of zero
targets[643] = 300  # in other units
inputs, targets = inputs.to(device), targets.to(device)

batches = torch.arange(STEPS * BATCH).view(STEPS, BATCH)  # the rows of each step
my_batches = batches[:, rank::world_size].contiguous()
initial = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)


def loss_on(model: nn.Module, rows: Tensor) -> Tensor:
    return F.mse_loss(model(inputs[rows]), targets[rows])


# %%
# A mistake: testing the loss
# ---------------------------
# The usual guard is ``if loss.isfinite()``. Look at what it sees in the two steps that
# hold the first two rows, and at the gradients in the same steps.

from torch.nn.parallel import DistributedDataParallel

ddp = DistributedDataParallel(copy.deepcopy(initial))
alarms = []
for row in 133, 290:
    ddp.zero_grad()
    loss = loss_on(ddp, my_batches[row // BATCH])
    loss.backward()
    broken = sum(int(p.grad.isnan().sum()) for p in ddp.parameters())
    print(f"step {row // BATCH}: my loss is {loss:.2f}, and {broken} gradients are NaN")
    alarms.append(not loss.isfinite())
    assert broken

assert alarms == [rank == 133 % world_size, False]

# %%
# In the first step, one rank has a NaN loss, and the :term:`all-reduce` hands its NaN
# to all. With that guard, the rank at fault would skip, and the innocent ones would
# ruin their weights. Had it skipped ``backward()`` as well, :doc:`the job would hang
# </errors/uneven_batches>`.
#
# In the second, *no* rank has a bad loss. The ``Tanh`` turns infinity into 1, and only
# the backward pass multiplies it by zero. So even a vote on the losses would miss it.
#
# Skip together, on the gradient's norm
# -------------------------------------
# Test what the optimizer is about to use. One bad element makes the norm of the
# gradient NaN or infinite. Under DDP all ranks have the same gradient, so they decide
# alike without a vote. Under :term:`FSDP` each has a shard, so the norm is a
# :term:`DTensor`, and ``full_tensor()`` gives its value over all shards.

from torch.distributed.tensor import DTensor


def gradient_norm(model: nn.Module) -> float:
    """The same on all ranks, if DDP or FSDP2 manages all of the model."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()


def train(model: nn.Module, batches: Tensor, limit: float = math.inf) -> Tensor:
    """Return a log: for each step, this rank's loss and the norm of the gradient."""
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.05), []
    for rows in batches:
        optimizer.zero_grad()  # a skipped step must not leave its NaN behind
        loss = loss_on(model, rows)
        loss.backward()
        norm = gradient_norm(model)
        if norm < limit:  # false for NaN, too
            optimizer.step()
        log.append([loss.item(), norm])
    return torch.tensor(log)


# %%
# The reference has no guard. It is one process that never sees those two batches. The
# guarded loop must match it under DDP, and under :doc:`FSDP2 <../fsdp/fully_shard>`.

from torch.distributed.fsdp import fully_shard

reference = copy.deepcopy(initial)
optimizer = torch.optim.SGD(reference.parameters(), lr=0.05)
for rows in batches:
    if 133 not in rows and 290 not in rows:
        optimizer.zero_grad()
        loss_on(reference, rows).backward()
        optimizer.step()

model = copy.deepcopy(initial)
losses, norms = train(DistributedDataParallel(model), my_batches).T
skipped = (~norms.isfinite()).nonzero().flatten().tolist()
print(f"skipped steps {skipped}")
torch.testing.assert_close(model.state_dict(), reference.state_dict())

mesh = dist.init_device_mesh(device.type, (world_size,))
sharded = fully_shard(copy.deepcopy(initial), mesh=mesh)
_, sharded_norms = train(sharded, my_batches).T
torch.testing.assert_close(sharded_norms, norms, rtol=1e-3, atol=0, equal_nan=True)
for ours, theirs in zip(sharded.parameters(), reference.parameters(), strict=True):
    torch.testing.assert_close(ours.full_tensor(), theirs)

# %%
# Skipping saves the weights and the optimizer's state. It does not undo the forward
# pass, so BatchNorm's running statistics can keep the NaN. And if *every* step is
# skipped from some point on, the cause is in the model or its precision: stop the job.
#
# Find the rank and the row
# -------------------------
# After the all-reduce, all ranks look equally guilty. So replay the step on the plain
# model, which does not communicate, one row at a time. That needs the weights from just
# before the step. Here a second run up to it stands in for a checkpoint. If rows meet
# in your model, as they do in BatchNorm, or if it has dropout, replay each rank's whole
# share instead. A BatchNorm that spans the ranks hands the NaN to all of them again.


def worst_row(step: int) -> tuple[float, int, int]:
    """The largest gradient norm of one row in this step, its rank and its row."""
    model = copy.deepcopy(initial)
    train(DistributedDataParallel(model), my_batches[:step])
    plain, suspects = copy.deepcopy(model), []
    for row in my_batches[step]:
        plain.zero_grad()
        loss_on(plain, row[None]).backward()
        norm = gradient_norm(plain)
        suspects.append((math.inf if math.isnan(norm) else norm, rank, int(row)))
    worst: list = [None] * world_size
    dist.all_gather_object(worst, max(suspects))
    return max(worst)


found = []
for step in skipped:
    _, owner, row = worst_row(step)
    print(f"step {step}: rank {owner}, row {row}, smallest input {inputs[row].min()}")
    found.append(row)

assert found == [133, 290]

# %%
# Trace a spike to its batch
# --------------------------
# The third row is finite, so it passed the guard. Its step shows in the log as a norm
# far above those before it. Take the *first* such step: the later ones are the damage.

spike = next(s for s in range(5, STEPS) if norms[s] > 10 * norms[:s].nanmedian())
size, owner, row = worst_row(spike)
print(f"step {spike}: my loss {losses[spike]:.1f}; rank {owner} has row {row}")
assert row == 643

# %%
# One rank's loss stands out, and on it one row. To confirm the suspect, run again
# without that step. The guard can do it, with a limit on the norm.

limit = 10 * norms[:spike].nanmedian().item()
guarded = DistributedDataParallel(copy.deepcopy(initial))
mended, new_norms = train(guarded, my_batches, limit).T
print(f"my loss in the next step: {losses[spike + 1]:.3f}, now {mended[spike + 1]:.3f}")

assert (new_norms < limit).sum() == STEPS - 3
assert mended[spike + 1] < losses[spike + 1] / 5
assert mended[-4:].mean() < mended[:4].mean() / 3, "the model must learn"

# %%

# sphinx_gallery_fold = "Plotting code"
curves: list = [None] * world_size
dist.all_gather_object(curves, [losses.tolist(), mended.tolist()])
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(1, 2, figsize=(7, 3.3), sharey=True, layout="constrained")
    panels = {"Skip what is not finite": skipped, "And the spike": [*skipped, spike]}
    for i, (title, steps) in enumerate(panels.items()):
        for r, curve in enumerate(curves):
            axes[i].semilogy(curve[i], color=COLOURS[r], label=f"rank {r}")
        for step in steps:
            label = "skipped" if step == steps[0] else None
            axes[i].axvline(step, color="black", ls=":", lw=1, label=label)
        axes[i].set(title=title, xlabel="step")
        axes[i].spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("each rank's own loss")
    entries = axes[0].get_legend_handles_labels()
    fig.legend(*entries, loc="outside upper center", ncols=5, frameon=False)
    fig.set_label(
        "Each rank's loss by step. One rank's loss leaps, and in the next step all are "
        "high. When that step is skipped, the others carry on as before."
    )
    fig.savefig("spike.png", bbox_inches="tight")

# %%
# That is the mark of bad data: one rank first, then all. A mean over the ranks hides
# who came first, so keep each rank's loss and row numbers. If all ranks rise together
# and no row stands out, look at the learning rate and the precision instead.
#
# Seeds that let you replay a step
# --------------------------------
# A replay needs the same dropout masks and augmentations as the first time. Ranks need
# different ones, and ``seed + rank`` gives them that. But to get back to a step you
# would have to repeat every draw before it. And rank 1 of the run with seed 0 draws the
# same numbers as rank 0 of the run with seed 1.
#
# Instead, mix the numbers that name the draw into a seed, at the start of each step.

import numpy


def mask(seed: int, step: int, rank: int) -> str:
    mixed = numpy.random.SeedSequence([seed, step, rank]).generate_state(1)
    torch.manual_seed(int(mixed[0]))
    kept = F.dropout(torch.ones(32, device=device))
    return "".join("#" if each else "." for each in kept.tolist())


first_time = [mask(0, step, rank) for step in range(STEPS)]
print(f"step {spike}: {first_time[spike]}, replayed: {mask(0, spike, rank)}")

masks: list = [None] * world_size
dist.all_gather_object(masks, [*first_time, mask(1, spike, rank)])
assert mask(0, spike, rank) == first_time[spike]
assert len({each for part in masks for each in part}) == world_size * (STEPS + 1)

# %%
# No two ranks, steps or runs share a mask, and any one can be had again. Build the
# model before this, under one seed for all. The masks still depend on the number of
# ranks, so turn dropout off when you compare with one process. This seed does not reach
# a ``DataLoader``'s workers, which have generators of their own.
#
# Why N ranks never match one, bit for bit
# ----------------------------------------
# Every addition of floats rounds, so the order matters. A float32 has about seven
# digits, and 1 is lost when it is added to a hundred million.

big, one = torch.tensor(1e8), torch.tensor(1.0)
in_a_row, in_pairs = ((big + one) - big) + one, (big + one) + (-big + one)
print(f"the same four numbers: {in_a_row} in a row, {in_pairs} in pairs; exactly, 2")
assert in_a_row != in_pairs

# %%
# A gradient is a sum over the batch. Ranks add up their own rows first, and the
# all-reduce adds up the ranks, which is another order than one process's. No seed or
# setting changes that. What does hold is that the :term:`replicas <replica>` agree with
# *each other* to the last bit, since they get the same sum.

mine = parameters_to_vector(model.parameters()).detach()
equal = (mine == parameters_to_vector(reference.parameters())).sum()
rank_0 = mine.clone()
dist.broadcast(rank_0, src=0)
print(f"of {len(mine)} weights, {equal} equal one process's", end=", ")
print(f"and {(mine == rank_0).sum()} equal rank 0's")

assert equal < len(mine) and torch.equal(mine, rank_0)

# %%
# So is a small difference rounding, or a small bug? Run both sides in float64. Rounding
# shrinks by many digits, and a bug stays. The bug here: rank 0 loses one of its
# rows.


def distance(a: nn.Module, b: nn.Module) -> float:
    """The largest difference between two models' weights."""
    gap = parameters_to_vector(a.parameters()) - parameters_to_vector(b.parameters())
    return gap.abs().max().item()


def gap(dtype: torch.dtype, rows: Tensor) -> float:
    one, many = (copy.deepcopy(initial).to(dtype) for _ in range(2))
    for each, part in (one, batches[0]), (DistributedDataParallel(many), rows):
        F.mse_loss(each(inputs[part].to(dtype)), targets[part].to(dtype)).backward()
    pairs = zip(one.parameters(), many.parameters(), strict=True)
    gaps = [a.grad - b.grad for a, b in pairs if a.requires_grad]
    return max(each.abs().max().item() for each in gaps)


lossy = my_batches[0, 1:] if rank == 0 else my_batches[0]
right = [gap(dtype, my_batches[0]) for dtype in (torch.float32, torch.float64)]
wrong = [gap(dtype, lossy) for dtype in (torch.float32, torch.float64)]
print(f"right: the gradients differ by {right[0]:.0e}, in float64 by {right[1]:.0e}")
print(f"wrong: the gradients differ by {wrong[0]:.0e}, in float64 by {wrong[1]:.0e}")

assert right[1] < right[0] / 1e6 and wrong[1] > wrong[0] / 2

# %%
# Compare one step from the same weights, as here and as :doc:`check` does. Over a long
# run, each step starts from the last one's rounding, and right runs can drift apart.
# Take out any ``.float()`` before a sum over ranks, or its rounding stays like a bug.
#
# On GPUs
# -------
# Some GPU kernels add in an order that varies from run to run, so even a replay may
# differ in its last digits. :func:`torch.use_deterministic_algorithms` picks kernels
# that repeat, or raises an error where there is none. It does not make four ranks add
# as one does. And ``item()`` makes the CPU wait for the GPU, once in each step.
#
# Recap
# -----
# - Run ``backward()`` on every rank, and skip the step on the gradient's norm.
# - Log each rank's loss and rows. Replay the first bad step, one row at a time.
# - Expect replicas to be equal, and one process to be close. Ask float64 how close.
#
# **Exercise.** Write the loop with two microbatches a step and a
# :class:`torch.amp.GradScaler`. Where does the guard go?

# sphinx_gallery_fold = "Answer"
# Nowhere: scaler.step() makes the same test on the averaged gradients, and skips. Call
# update() on those steps too, so that the scale falls. A bad microbatch spoils the sum,
# so the whole step goes. A scaler with enabled=False, as is usual under bfloat16, tests
# nothing: keep the guard then.
model = DistributedDataParallel(copy.deepcopy(initial))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler(device.type, init_scale=1024)
for rows in my_batches:
    optimizer.zero_grad()
    first, second = rows.chunk(2)
    with model.no_sync():
        scaler.scale(loss_on(model, first) / 2).backward()
    scaler.scale(loss_on(model, second) / 2).backward()
    scaler.step(optimizer)
    scaler.update()

print(f"scale {scaler.get_scale()}; weights off by {distance(model, reference):.0e}")
assert scaler.get_scale() == 1024 / 2 ** len(skipped)
assert distance(model, reference) < 1e-5

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../operations/checkpoints` saves the state that a replay starts from.
