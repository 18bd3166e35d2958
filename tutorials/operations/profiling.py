"""
Find the slow rank with the profiler
====================================

One rank with a slow data loader holds up all four, and a profile shows which it is: the
one that spends the *least* time communicating.

Record a few steps on every rank with ``torch.profiler``, and compare the time that each
spends in collectives. Read :doc:`../data_parallel/ddp` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import json
import os
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile, record_function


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

SUPPORTED_RANKS = (2, 4)  # one slow rank, and at least one that waits for it
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%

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


SAMPLES = 256
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


torch.manual_seed(0)
initial = TinyLM().to(device)
# Neither warning matters here: one is about the counter's hooks, and the other about
# changing the model's output in place, which this page does not do.
warnings.filterwarnings("ignore", "Full backward hook is firing")
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")

# %%
# What does a step send?
# ----------------------
# Before you time :term:`collectives <collective>`, count them with ``CommDebugMode``.
# This model's gradients fit in one :term:`bucket`, so DDP should make one all-reduce.
# :doc:`FSDP <../fsdp/fully_shard>` should gather and reduce-scatter each of its three
# units, and gather the two blocks once more for the backward pass.

sharded = copy.deepcopy(initial)
mesh = init_device_mesh(device.type, (world_size,))
for unit in [*sharded.blocks, sharded]:
    fully_shard(unit, mesh=mesh)
replicated = DistributedDataParallel(copy.deepcopy(initial))

counts = {}
for name, candidate in [("DDP", replicated), ("FSDP", sharded)]:
    with CommDebugMode() as counter:
        loss_on(candidate, data.chunk(world_size)[rank]).backward()
    counts[name] = {str(op): n for op, n in counter.get_comm_counts().items()}
    print(f"{name:5}", counts[name])

assert list(counts["DDP"].values()) == [1]
assert list(counts["FSDP"].values()) == [3 + 2, 3]

# %%
# A job with a slow rank
# ----------------------
# Here is a DDP step, in which :func:`torch.profiler.record_function` gives each part a
# name. ``delay`` stands for a slow disk.

model = copy.deepcopy(initial)
ddp = DistributedDataParallel(model)
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.3)


def train_step(delay: float) -> float:
    """Make one step, and return the seconds that it took."""
    start = time.perf_counter()
    with record_function("load"):
        time.sleep(delay)
        rows = data.chunk(world_size)[rank]
    with record_function("forward"):
        loss = loss_on(ddp, rows)
    with record_function("backward"):
        loss.backward()
    with record_function("update"):
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # on a GPU, this waits until the step has really run
    return time.perf_counter() - start


# %%
# A mistake: timing the step on each rank
# ---------------------------------------
# Give rank 1 a delay, which makes it a :term:`straggler`, and look for it with a clock.

STEPS, SLOW_RANK = 5, 1
healthy = torch.tensor(median(train_step(0) for _ in range(STEPS)), device=device)
dist.all_reduce(healthy, op=dist.ReduceOp.MAX)
delay = max(0.1, 4 * healthy.item()) if rank == SLOW_RANK else 0

slow = median(train_step(delay) for _ in range(STEPS))
print(f"a step took {1000 * healthy:.0f} ms, and now takes {1000 * slow:.0f} ms")

# %%
# *Every* rank is slow, by about the same amount, since none can finish the all-reduce
# before the last has joined it. You have to see inside the step.
#
# Record a trace on every rank
# ----------------------------
# Traces are large, so put :class:`torch.profiler.profile` around a few steps only, and
# not the first ones, which are full of one-time work. Each rank writes its own file.

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
activities = [ProfilerActivity.CPU]
if device.type == "cuda":
    activities.append(ProfilerActivity.CUDA)

with profile(activities=activities, acc_events=True) as profiler:
    for _ in range(STEPS):
        train_step(delay)
trace_file = Path(f"trace_rank{rank}.json")
profiler.export_chrome_trace(str(trace_file))

calls = {row.key: row.count for row in profiler.key_averages()}
for name in sorted(calls):
    if name.startswith(("c10d::", "gloo:", "nccl:")):
        print(f"{name:18} {calls[name]} calls")

assert calls["c10d::allreduce_"] == STEPS * sum(counts["DDP"].values())

# %%
# The ``c10d::`` event only hands the work over. The one to measure is gloo's own, or on
# a GPU the NCCL kernel. The trace is JSON, with a start ``ts`` and a duration ``dur``
# for each event, in microseconds. The folded cell sorts those into ``spans``, by name.

# sphinx_gallery_fold = "Reading the trace"
PARTS = ["load", "forward", "backward", "update"]
trace = json.loads(trace_file.read_text())

spans: dict[str, list] = {part: [] for part in [*PARTS, "all-reduce"]}
for event in trace["traceEvents"]:
    name, kind = event.get("name", ""), event.get("cat")
    if name == "gloo:all_reduce" or (kind == "kernel" and name.startswith("nccl")):
        name = "all-reduce"
    if name in spans and kind != "gpu_user_annotation":
        spans[name].append((event["ts"] / 1000, event["dur"] / 1000))

assert all(found and len(found) % STEPS == 0 for found in spans.values())

# %%
# Compare the ranks
# -----------------
# One rank's trace cannot tell waiting from working, so gather all of them. Add up each
# part's time within a step: a larger model makes many all-reduces, and only the first
# few hold the wait. Then take the median over the steps.

everyone: list = [None] * world_size
dist.all_gather_object(everyone, {part: sorted(spans[part]) for part in spans})


def per_step(found: list[tuple[float, float]]) -> float:
    lengths = torch.tensor([length for _, length in found])
    return lengths.view(STEPS, -1).sum(dim=1).median().item()


typical = [{part: per_step(theirs[part]) for part in spans} for theirs in everyone]
straggler = min(range(world_size), key=lambda r: typical[r]["all-reduce"])

if rank == 0:
    print("ms    ", *(f"{part:>10}" for part in spans))
    for r, row in enumerate(typical):
        print(f"rank {r}", *(f"{ms:10.1f}" for ms in row.values()))
    print(f"rank {straggler} spends the least time in the all-reduce")

assert straggler == SLOW_RANK
assert max(range(world_size), key=lambda r: typical[r]["load"]) == straggler

# %%
# From rank 0's row alone, you would blame the network. But a collective's time is the
# transfer *plus the wait for the last rank*, and the last rank waits for nobody. So the
# rank with the shortest is the straggler. Its row also says why: ``load``.

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt
    from matplotlib.patches import Patch

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    LOAD = dict(facecolor="white", hatch="////")
    zero = min(theirs["load"][-3][0] for theirs in everyone)
    fig, ax = plt.subplots(figsize=(7.6, 1.2 + 0.6 * world_size))
    for r, theirs in enumerate(everyone):
        bars = {part: [(t - zero, ms) for t, ms in theirs[part][-3:]] for part in spans}
        lane, colour = (r - 0.35, 0.42), COLOURS[r]
        ax.broken_barh(bars["load"], lane, edgecolor=colour, **LOAD)
        ax.broken_barh(bars["forward"] + bars["update"], lane, facecolor=colour)
        ax.broken_barh(bars["backward"], lane, facecolor=colour, alpha=0.4)
        ax.broken_barh(bars["all-reduce"], (r + 0.12, 0.16), facecolor="black")
    ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
    ax.set(xlabel="milliseconds", ylim=(world_size - 0.5, -0.6))
    ax.spines[["top", "right"]].set_visible(False)
    keys = [
        Patch(edgecolor="grey", label="load", **LOAD),
        Patch(color="grey", label="forward, update"),
        Patch(facecolor="grey", alpha=0.4, label="backward"),
        Patch(color="black", label="all-reduce"),
    ]
    fig.legend(handles=keys, ncols=4, loc="upper center", frameon=False)
    fig.set_label(
        "Three steps on each rank. Rank 1 spends most of each step loading. The others "
        "spend that time in an all-reduce, which ends just after rank 1 joins it."
    )
    fig.savefig("profile_timeline.png", bbox_inches="tight")

# %%
# The black bars start at different times and end together. They lie inside
# ``backward``, where DDP waits for them: a long backward pass need not be computation.
#
# Check it against one process
# ----------------------------
# A straggler costs time and changes no result, and neither does the profiler.

reference = copy.deepcopy(initial)
plain = torch.optim.SGD(reference.parameters(), lr=0.3)
losses = []
for _ in range(3 * STEPS):
    loss = loss_on(reference, data)
    plain.zero_grad()
    loss.backward()
    plain.step()
    losses.append(loss.item())

torch.testing.assert_close(model.state_dict(), reference.state_dict())
assert losses[-1] < 0.75 * losses[0], "the model must learn"
print(f"the same weights as one process; loss {losses[0]:.3f} -> {losses[-1]:.3f}")

# %%
# Open the trace in Perfetto
# --------------------------
# The files hold every operator. Run this page with ``torchrun``, and they are in your
# working directory. `Perfetto <https://ui.perfetto.dev>`_, a viewer in your browser,
# `reads their format <https://perfetto.dev/docs/faq>`_. It is not run here.
#
# On GPUs and on several machines
# -------------------------------
# The times above are this machine's, and say nothing about a GPU's. There, Python only
# queues work (see torch's ``ProcessGroupNCCL.hpp``), so the four named parts show when
# it was queued, and the NCCL kernels hold the wait. The rule needs only durations, so
# the machines' clocks need not agree. If the all-reduce is long on *all* ranks, there
# is no straggler: go to :doc:`../scaling/throughput`.
#
# Recap
# -----
# - Step times are about the same on all ranks, whoever is slow.
# - Profile a few steps on every rank, with names on the parts of the step.
# - The straggler is the rank that spends the least of a step in collectives.
#
# **Exercise.** Count the collectives of an evaluation, a forward pass under
# ``torch.no_grad()``, for ``replicated`` and for ``sharded``. Which of them could rank
# 0 evaluate alone?

# sphinx_gallery_fold = "Answer"
# Only the DDP model, which has no buffers to send. FSDP gathers each unit's weights for
# every forward pass, so all ranks must take part.
made = {}
for name, candidate in [("DDP", replicated), ("FSDP", sharded)]:
    with torch.no_grad(), CommDebugMode() as counter:
        loss_on(candidate, data[:8])
    made[name] = counter.get_total_counts()
print(made)
assert made == {"DDP": 0, "FSDP": len(sharded.blocks) + 1}

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../scaling/choose` counts memory and traffic for each kind of parallelism,
# to help you pick one.
