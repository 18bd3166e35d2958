"""
Dry-run a job of 512 GPUs on a laptop
=====================================

One process plays one rank of 512, and finds the peak memory and the collectives of an
8-billion-parameter model with no GPU and no data.

You will check such a *dry run* against a real run of a small model, scale it up, and
keep one file that does the same for your own model. Read :doc:`../fsdp/fully_shard`
first. For a quick answer about a well-known model, use the
:doc:`memory planner </explorers/memory>`.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_companions = ["dry_run_tools.py", "dry_run_llama.py"]
# sphinx_gallery_cpu_only = "a dry run is checked against the CPU's allocator"
# sphinx_gallery_timeout = 300
# sphinx_gallery_shared = ["connect"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import itertools
import os
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist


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

SUPPORTED_RANKS = (2,)  # each rank tries one layout
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# The job
# -------
# Write the job as a function that builds the model and the optimizer on a
# :term:`device mesh`, and returns one training step. This is ordinary FSDP code with
# :term:`mixed precision`, and nothing in it knows about dry runs. The model has Llama's
# design, and its file is at the end of the page.

from dry_run_llama import Llama, Shape, loss_of
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

# FSDP warns against changing this model's output in place. This page never does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")


def build(shape: Shape, length: int, mesh: DeviceMesh) -> Callable:
    model = Llama(shape)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        row = torch.randint(shape.vocab, (1, length + 1))
        loss_of(model(row[:, :-1]), row[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


# %%
# The reference: a real run
# -------------------------
# Take two real steps with a small model on both ranks. ``measure`` calls ``build``,
# runs the steps, and counts the last one's collectives. For memory, ask an independent
# witness: the profiler, which hears of every block that the CPU's allocator hands out
# or takes back.

from dry_run_tools import Report, extrapolate, measure, pretend

SMALL = Shape(depth=6, width=32, inner=96, heads=2, kv_heads=1, head_size=16, vocab=999)
LENGTH = 256

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs as it starts
both = DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
with torch.autograd.profiler.profile(profile_memory=True) as profiler:
    real = measure(build, SMALL, LENGTH, both)
dist.barrier()
dist.destroy_process_group()  # from here on, each process works alone

events = [e for e in profiler.kineto_results.events() if e.name() == "[memory]"]
events.sort(key=lambda event: event.start_ns())
real_peak = max(itertools.accumulate(event.nbytes() for event in events))
print(f"peak {real_peak:,} bytes, {real.calls.total()} collectives")

# %%
# Take away the data and the other ranks
# --------------------------------------
# Memory and traffic follow from the *shapes* of tensors, not from their values. So a
# dry run fakes two things. A :term:`fake tensor` has a shape and no data. A *fake
# process group* has a rank and a world size, and its collectives return at once.
#
# .. literalinclude:: dry_run_tools.py
#     :pyobject: pretend
#
# Under those two, your code runs as it is. ``measure`` watches each operator, and adds
# up the sizes of the tensors that are alive after it.
#
# A fake operator takes as long for a large tensor as for a small one, but it does take
# time, and a model repeats the same ones in every block. So run three blocks and four,
# and let ``extrapolate`` add the rest. Expect the real run's collectives and its peak.


def dry_run(shape: Shape, length: int, steps: int = 2, **degrees: int) -> Report:
    with pretend(rank, **degrees) as mesh:
        return measure(build, shape, length, mesh, steps=steps)


three, four = (dry_run(SMALL._replace(depth=d), LENGTH, shard=2) for d in (3, 4))
dry = extrapolate(three, four, SMALL.depth)
print(f"peak {dry.peak.total():,} bytes, {dry.calls.total()} collectives")
print(f"that is {dry.peak.total() / real_peak:.1%} of the real peak")

assert dry.calls == real.calls and dry.sizes == real.sizes
assert dry.calls["reduce-scatter", 2] == SMALL.depth + 1, "one for each FSDP unit"
assert 0.9 < dry.peak.total() / real_peak < 1.02

# %%
# No number was computed and no message sent, and the dry run has the real run's costs.
# The check leaves some room, since it cannot see scratch space inside an operator, or a
# buffer that gloo still holds.
#
# Eight billion parameters on 512 ranks
# -------------------------------------
# Now only the numbers change. This is the shape of Llama 3.1 8B, with one sequence of
# 8,192 tokens on each GPU. Both processes pretend to be in a job of 512 ranks, and each
# tries another layout: one shards the model within a node of 8, the other over 32.

LLAMA_8B = Shape(32, 4096, 14336, heads=32, kv_heads=8, head_size=128, vocab=128_256)
GIB = 2**30

layout = [{"replicate": 64, "shard": 8}, {"replicate": 16, "shard": 32}][rank]
shallow = [dry_run(LLAMA_8B._replace(depth=d), 8192, 2, **layout) for d in (3, 4)]
large = extrapolate(shallow[0], shallow[1], LLAMA_8B.depth)

print(f"{layout}: peak {large.peak.total() / GIB:.1f} GiB")
for part, size in large.peak.items():
    print(f"  made by {part:9} {size / GIB:5.1f} GiB")
for (name, size), calls in large.calls.items():
    gib = large.sizes[name, size] / GIB
    print(f"  {calls} x {name:14} in a group of {size:2}, {gib:4.1f} GiB in all")

# %%
# Hold one part to arithmetic: the model's own tensors should be four bytes for each
# parameter, divided by the shards.

with torch.device("meta"):
    parameters = sum(p.numel() for p in Llama(LLAMA_8B).parameters())
print(f"{parameters:,} parameters")
assert large.peak["model"] == 4 * parameters // layout["shard"]

# %%
# Four times as many shards cut the weights and the optimizer's state to a quarter, but
# lower the peak only a little. Most of it is what the forward pass made, the
# :term:`activations <activation>`, and no number of shards divides those. This job
# needs :doc:`activation checkpointing <../memory/activation_checkpointing>`, not more
# GPUs. The timeline of the run with four blocks shows where the peak is.

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    timeline = shallow[1].timeline
    layers = {part: [moment[part] / GIB for moment in timeline] for part in large.peak}
    top = max(range(len(timeline)), key=lambda i: timeline[i].total())
    fig, ax = plt.subplots(figsize=(7, 3.4))
    shades = ["#444444", "#999999", "#E69F00", "#56B4E9"]
    ax.stackplot(range(len(timeline)), *layers.values(), labels=layers, colors=shades)
    ax.plot([m.total() / GIB for m in timeline], color="black", linewidth=0.5)
    peak = top, timeline[top].total() / GIB
    ax.annotate("the peak, at the loss", peak, (8, -10), textcoords="offset points")
    ax.set(xlabel="operators so far in the step", ylabel="GiB alive on one rank")
    ax.margins(x=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(title="made by", loc="upper left", frameon=False, reverse=True)
    fig.set_label(
        "Memory on one rank during a step with four blocks. It climbs block by block "
        "in the forward pass, spikes at the loss, and falls in the backward pass. The "
        "weights and the optimizer's state are a flat band at the bottom."
    )
    fig.savefig("dry_run_timeline.png", bbox_inches="tight")

# %%
# The forward pass climbs and the backward pass descends. The spike between them is the
# loss, which holds three float32 tensors with a number for every token and every word
# of the vocabulary.
#
# A mistake: measuring the first step
# -----------------------------------
# One step looks like enough, since all steps do the same. Try it on the small model.

first = dry_run(SMALL._replace(depth=3), LENGTH, steps=1, shard=2)
for name, report in [("first step", first), ("second step", three)]:
    print(f"{name:11} {report.peak.total():,} bytes,", end=" ")
    print(f"{report.peak['optimizer']:,} of them the optimizer's")
assert first.peak["optimizer"] == 0
assert three.peak["optimizer"] >= 2 * three.peak["model"]

# %%
# AdamW makes its two averages in its first ``step()``, when the activations are gone.
# From the second step on, they are there at the peak. That is why ``measure`` takes two
# steps, and why a real job can survive its first step and die in the next.
#
# Your own model
# --------------
# Copy ``dry_run_tools.py`` from the end of this page. It knows nothing about Llama.
# Write your own ``build``, call it under ``pretend`` as ``dry_run`` does above, and
# start it with plain ``python``. Build on the CPU as if memory were free: only the last
# step is measured. If your blocks differ from each other, measure the full depth. That
# takes longer with every block, and with the number of shards.
#
# Leave ``model.to(...)`` and ``nn.init.trunc_normal_`` out of ``build``: both fail on
# fake tensors, as ``DistributedDataParallel`` does. And your step cannot look at a
# value.

with pretend(shard=512):
    loss = torch.ones(3).normal_().mean()
    try:
        print(loss.item())
    except RuntimeError as error:
        print(f"{type(error).__name__}: {error}")

# %%
# So leave logging out of the step, and any branch on a value. That includes routing
# tokens to experts.
#
# On GPUs, leave a margin
# -----------------------
# A dry run counts tensors, and a GPU holds more: blocks that PyTorch's allocator has
# reserved and is not using, the CUDA context and NCCL's buffers. The
# :doc:`planner </explorers/memory>` sets the same count beside torchtitan's published
# runs on H100s, which report up to a quarter more. Allow that much, and a few GiB.
#
# The fake tensors also take the CPU's code paths. The CPU has no fused attention with
# dropout, so set attention's dropout to 0. Unless your optimizer is fused, give it
# ``foreach=True``, which is the default on GPUs and takes more memory. And a dry run
# says nothing about time: for that, see :doc:`throughput`.
#
# Recap
# -----
# - Fake tensors and a fake process group run one rank of a job of any size.
# - Measure the second step, and extrapolate from three blocks and four.
# - The result counts tensors. A GPU needs about a quarter more.
#
# **Exercise.** With that quarter added, how many blocks of this model fit in 80 GiB?
# You need no new dry run.

# sphinx_gallery_fold = "Answer"
# The two shallow runs give the peak at any depth. Neither layout has room for all.
needs = {d: 1.25 * extrapolate(*shallow, depth=d).peak.total() for d in range(4, 33)}
deepest = max(depth for depth, size in needs.items() if size <= 80 * GIB)
print(f"{deepest} of {LLAMA_8B.depth} blocks, in {needs[deepest] / GIB:.1f} GiB")
assert deepest < LLAMA_8B.depth and needs[deepest + 1] > 80 * GIB

# %%
# Next, :doc:`throughput` asks whether a job that fits is also fast.
