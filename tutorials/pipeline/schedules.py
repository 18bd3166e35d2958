"""
Choose a pipeline schedule
==========================

Four schedules train the same pipeline to the same weights as one process, and differ in
how long the ranks wait and how many activations they keep.

Start with 1F1B and several microbatches for each rank. Move to an interleaved schedule
when you cannot add microbatches, and the links have room for more traffic. To see why,
you will record the order in which each schedule works, and count its idle time and its
memory. Read :doc:`splitting` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "GPT", "Part", "text", "loss_fn", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 4 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4)  # eight blocks must make two stages for each rank
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# The reference: one process
# --------------------------
# The model now has eight blocks, and each batch will be cut into eight
# :term:`microbatches <microbatch>`. A few steps are enough to compare weights.

# sphinx_gallery_fold = "The model, Part and the one-process loop of the previous page"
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


class Part(nn.Module):
    def __init__(self, model: GPT, index: int, count: int) -> None:
        super().__init__()
        self.first, self.last = index == 0, index == count - 1
        if self.first:
            self.position, self.embed = model.position, model.embed
            self.register_buffer("scale", model.scale, persistent=False)
        self.blocks = nn.ModuleDict()
        for number, block in enumerate(model.blocks):
            if number * count // len(model.blocks) == index:
                self.blocks[str(number)] = block
        if self.last:
            self.norm, self.head = model.norm, model.head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.first:
            x = self.embed(x) * self.scale + self.position
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.norm(x)) if self.last else x


def loss_fn(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


SAMPLES, BATCH = 128, 32
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)
batches = [
    (rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
    for rows in data.to(device).split(BATCH)
]

DEPTH, MICROBATCHES = 8, 8
torch.manual_seed(0)
initial = GPT(DEPTH).to(device)
reference = copy.deepcopy(initial)
optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
reference_losses = []
for inputs, targets in batches:
    optimizer.zero_grad()
    loss = loss_fn(reference(inputs), targets)
    loss.backward()
    optimizer.step()
    reference_losses.append(loss.item())

print(f"loss {reference_losses[0]:.3f} -> {reference_losses[-1]:.3f}")
assert reference_losses[-1] < 0.95 * reference_losses[0], "the model must learn"

# %%
# Record what a schedule does
# ---------------------------
# In one step, each :term:`stage` runs a forward and a backward pass for each
# microbatch. A :term:`schedule` is the order in which it does so. To see that order,
# use a stage that takes notes: ``F`` for a forward pass, ``B`` for a backward pass, and
# ``I`` and ``W`` for two halves of a backward pass that you will meet below.

# sphinx_gallery_fold = "NotingStage, which overrides three undocumented methods"
from torch.distributed.pipelining import PipelineStage

Action = tuple[str, int, int]  # kind, stage, microbatch
notes: list[Action] = []


class NotingStage(PipelineStage):
    def forward_one_chunk(self, microbatch: int, *args: Any, **kwargs: Any) -> Any:
        notes.append(("F", self.stage_index, microbatch))
        return super().forward_one_chunk(microbatch, *args, **kwargs)

    def backward_one_chunk(self, microbatch: int, **kwargs: Any) -> None:
        kind = "B" if kwargs.get("full_backward", True) else "I"
        notes.append((kind, self.stage_index, microbatch))
        super().backward_one_chunk(microbatch, **kwargs)

    def backward_weight_one_chunk(self, microbatch: int, **kwargs: Any) -> None:
        notes.append(("W", self.stage_index, microbatch))
        super().backward_weight_one_chunk(microbatch, **kwargs)


# %%
# Some schedules put several stages on each rank, dealt out like cards: of eight stages
# on four ranks, rank 0 gets stages 0 and 4. Either way rank 0 takes the inputs, the
# last rank takes the targets, and the two add up the tied gradient. With
# ``return_outputs=False`` the last rank does not collect the logits of all
# microbatches.

first, last = rank == 0, rank == world_size - 1
ends = dist.new_group([0, world_size - 1])


def make_stages(per_rank: int) -> list[PipelineStage]:
    model, count = copy.deepcopy(initial), per_rank * world_size
    return [
        NotingStage(Part(model, index, count), index, count, device)
        for index in range(rank, count, world_size)
    ]


def step(schedule: Any, inputs: torch.Tensor, targets: torch.Tensor) -> None:
    args, target = [inputs] if first else [], targets if last else None
    schedule.step(*args, target=target, return_outputs=False)


def add_tied_gradients(mine: dict[str, nn.Parameter]) -> None:
    if first or last:
        tied = mine["embed.weight" if first else "head.weight"]
        dist.all_reduce(tied.grad, group=ends)


# %%
# One function then serves all four schedules. It trains, checks this rank's weights
# against one process, prints the start of its last step, and gathers all ranks' notes.


def train(kind: type, per_rank: int = 1) -> list[list[Action]]:
    stages = make_stages(per_rank)
    schedule = kind(stages if per_rank > 1 else stages[0], MICROBATCHES, loss_fn)
    mine = {name: p for s in stages for name, p in s.submod.named_parameters()}
    optimizer = torch.optim.SGD(mine.values(), lr=0.1)
    for inputs, targets in batches:
        notes.clear()
        optimizer.zero_grad()
        step(schedule, inputs, targets)
        add_tied_gradients(mine)
        optimizer.step()

    torch.testing.assert_close(mine, {n: reference.get_parameter(n) for n in mine})
    print(*(f"{what}{microbatch}" for what, _, microbatch in notes[:20]))
    orders: list[list[Action]] = [[] for _ in range(world_size)]
    dist.all_gather_object(orders, notes)
    return orders


# %%
# GPipe: all forward, then all backward
# -------------------------------------
# :class:`~torch.distributed.pipelining.schedules.ScheduleGPipe` is the plainest order.

from torch.distributed.pipelining import ScheduleGPipe

recorded = {"GPipe": train(ScheduleGPipe)}

# %%
# The weights matched, and ``F3`` is the forward pass of microbatch 3. All ranks work in
# the same order, but a stage cannot start on a microbatch before its neighbour has
# delivered it. A stopwatch would mostly show how this machine shares its cores, so
# replay the recorded order on an ideal clock. A block takes one tick forward and two
# backward, and sending is free.


# sphinx_gallery_fold = "Replaying an order on the ideal clock, and drawing it"
def replay(orders: list[list[Action]]) -> dict[Action, tuple[int, int]]:
    """The ticks at which each action starts and ends."""
    count = 1 + max(stage for _, stage, _ in orders[-1])
    spans, clock, todo = {}, [0] * world_size, [list(order) for order in orders]
    sent: dict[tuple[bool, int, int], int] = {}  # (is forward, stage, microbatch): tick
    while any(todo):
        for r in (r for r in range(world_size) if todo[r]):
            kind, stage, microbatch = todo[r][0]
            source = stage - 1 if kind == "F" else stage + 1
            waits = kind != "W" and 0 <= source < count
            ready = sent.get((kind == "F", source, microbatch)) if waits else 0
            if ready is not None:
                start = max(clock[r], ready)
                clock[r] = start + DEPTH // count * (2 if kind == "B" else 1)
                spans[todo[r].pop(0)] = (start, clock[r])
                sent.setdefault((kind == "F", stage, microbatch), clock[r])
    return spans


def ticks(orders: list[list[Action]]) -> int:
    return max(end for _, end in replay(orders).values())


def draw(name: str, alt: str) -> None:
    if rank != 0:
        return
    import matplotlib.pyplot as plt
    from matplotlib.patches import Patch

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    looks = {
        "F": ("F: forward", 0.25),
        "B": ("B: backward", 0.7),
        "I": ("I: input gradient", 0.7),
        "W": ("W: weight gradient", 0.0),
    }
    spans = replay(recorded[name])
    fig, ax = plt.subplots(figsize=(8, 1.1 + 0.4 * world_size), layout="constrained")
    for (kind, stage, microbatch), (start, end) in spans.items():
        r = stage % world_size
        fill = (COLOURS[r], looks[kind][1])
        ax.barh(r, end - start, 0.8, start, fc=fill, ec="0.25", lw=0.5)
        ax.text((start + end) / 2, r, microbatch, ha="center", va="center", size=8)
        if stage >= world_size:
            ax.barh(r + 0.34, end - start, 0.12, start, color="0.15")
    ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
    ax.set(xlim=(0, ticks(recorded["GPipe"])), xlabel="tick")
    ax.set_title(name, loc="left")
    ax.invert_yaxis()
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params(axis="y", length=0)
    keys = [
        Patch(fc=("0.3", alpha), ec="0.25", lw=0.5, label=label)
        for kind, (label, alpha) in looks.items()
        if any(action[0] == kind for action in spans)
    ]
    place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    ax.legend(handles=keys, ncols=4, frameon=False, fontsize=9, **place)
    fig.set_label(f"Timeline of {name}. {alt}")
    fig.savefig(f"{name.lower().replace(' ', '_')}.png", bbox_inches="tight")


draw(
    "GPipe", "Each rank runs all forward passes, waits, then runs all backward passes."
)

# %%
# Each box is one pass, with the number of its microbatch. The empty space is the
# :term:`bubble`: ranks wait while the pipeline fills, and again while it drains.
#
# There is a second cost, which the picture hides. A forward pass saves its
# :term:`activations <activation>` until its backward pass, so in the middle of this
# step each rank holds those of all eight microbatches.
#
# 1F1B: start the backward pass early
# -----------------------------------
# In :class:`~torch.distributed.pipelining.schedules.Schedule1F1B`, a rank runs just
# enough forward passes to fill the pipeline. From then on it alternates: one forward,
# one backward.

from torch.distributed.pipelining import Schedule1F1B

recorded["1F1B"] = train(Schedule1F1B)
draw(
    "1F1B", "Forward and backward passes alternate, and the step is as long as before."
)

# %%
# The step ends at the same tick, so 1F1B is no faster. Its gain is memory. Count the
# forward passes before the first ``B``: a rank never holds more microbatches than that.
#
# Interleaved 1F1B: smaller stages
# --------------------------------
# The last rank waits at the start because the first microbatch has to cross all other
# ranks. :class:`~torch.distributed.pipelining.schedules.ScheduleInterleaved1F1B` takes
# a list of stages for each rank. With two stages of half the size, that crossing takes
# half as long. Each microbatch now comes by twice. In the figure, a dark underline
# marks the rank's second stage.

from torch.distributed.pipelining import ScheduleInterleaved1F1B

recorded["Interleaved 1F1B"] = train(ScheduleInterleaved1F1B, per_rank=2)
draw("Interleaved 1F1B", "Each rank alternates between two stages, and ends sooner.")

# %%
# The axis is the same, and the step is shorter. The price is traffic: each microbatch
# now goes around the ranks twice.
#
# Zero bubble: put off the weight gradients
# -----------------------------------------
# A backward pass computes two things of about equal cost: the gradient of the stage's
# input (``I``) and the gradients of its weights (``W``). The neighbour waits only for
# the first.
# :class:`~torch.distributed.pipelining.schedules.ScheduleInterleavedZeroBubble` sends
# that on at once, and keeps the ``W`` work for moments that would be idle. On the ideal
# clock, each half takes one tick for a block.

from torch.distributed.pipelining import ScheduleInterleavedZeroBubble

recorded["Zero bubble"] = train(ScheduleInterleavedZeroBubble, per_rank=2)
draw(
    "Zero bubble",
    "Weight gradients fill the gaps, leaving a short wait near the start.",
)

# %%
# The gaps at the end have closed. Despite the name some bubble is left, because the
# first microbatch must still reach the last stage before any backward pass can start.
#
# What it costs: the bubble
# -------------------------
# Predict it. With ``p`` ranks, the last one starts after ``p - 1`` forward passes of a
# stage, and the step ends ``p - 1`` backward passes after that rank has finished. So
# each rank idles for ``p - 1`` times one forward and one backward pass of a stage.
# Interleaving halves the stage, and the zero-bubble schedule leaves only the forward
# part.

p, blocks = world_size, DEPTH // world_size  # ranks, and blocks on each
work = MICROBATCHES * blocks * (1 + 2)
predicted_idle = {
    "GPipe": (p - 1) * blocks * (1 + 2),
    "1F1B": (p - 1) * blocks * (1 + 2),
    "Interleaved 1F1B": (p - 1) * blocks // 2 * (1 + 2),
    "Zero bubble": (p - 1) * blocks // 2,
}
for name, orders in recorded.items():
    idle = ticks(orders) - work
    print(f"{name:16} idle ticks: predicted {predicted_idle[name]:2},", end=" ")
    print(f"counted {idle:2}, which is {idle / ticks(orders):3.0%} of the step")
    assert idle == predicted_idle[name]

# %%
# The number of microbatches, ``m``, is in the work and not in the idle time. For GPipe
# and 1F1B the idle share is ``(p - 1) / (m + p - 1)``, so the first remedy for a bubble
# is more microbatches.
#
# What it costs: live activations
# -------------------------------
# One block's activations for one microbatch are live from the ``F`` until the ``B`` or
# ``W`` that uses them last. Under GPipe a rank holds those of all ``m`` microbatches.
# Under 1F1B it holds one for itself and one for each rank after it. The interleaved
# schedules run further ahead, with stages of half the size.

# sphinx_gallery_fold = "Predicting and counting the live activations"
from itertools import accumulate

later = p - 1 - rank
predicted_live = {
    "GPipe": MICROBATCHES * blocks,
    "1F1B": (1 + later) * blocks,
    "Interleaved 1F1B": (p + 1 + 2 * later) * blocks // 2,
    "Zero bubble": 2 * p * blocks // 2,
}
change = {"F": +1, "I": 0, "B": -1, "W": -1}
for name, orders in recorded.items():
    size = blocks // len({stage for _, stage, _ in orders[rank]})
    live = max(accumulate(size * change[kind] for kind, _, _ in orders[rank]))
    print(f"{name:16} most live: predicted {predicted_live[name]:2}, counted {live:2}")
    assert live == predicted_live[name]

# %%
# Only GPipe's count grows with ``m``. So under the other three you can add microbatches
# of the same size to shrink the bubble, and hold no more activations. Under both kinds
# of 1F1B the load is uneven, and rank 0 is the one that runs out of memory.
#
# A mistake: accumulating over two steps
# --------------------------------------
# At the end of ``step``, the schedule divides ``.grad`` by the number of microbatches,
# which is right for a loss that is a mean. But the division hits whatever is in
# ``.grad``. Try :term:`gradient accumulation` in the usual way: halve the loss, and run
# two batches before the optimizer steps.

whole = copy.deepcopy(initial)
for inputs, targets in batches[:2]:
    (loss_fn(whole(inputs), targets) / 2).backward()


def accumulation_error(divisor: int, scale_grads: bool) -> float:
    def scaled_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return loss_fn(logits, targets) / divisor

    [stage] = make_stages(per_rank=1)
    schedule = Schedule1F1B(stage, MICROBATCHES, scaled_loss, scale_grads=scale_grads)
    for inputs, targets in batches[:2]:
        step(schedule, inputs, targets)
    mine = dict(stage.submod.named_parameters())
    add_tied_gradients(mine)  # once for each optimizer step
    ours = torch.cat([mine[name].grad.flatten() for name in mine])
    theirs = torch.cat([whole.get_parameter(name).grad.flatten() for name in mine])
    return ((ours - theirs).norm() / theirs.norm()).item()


error = accumulation_error(divisor=2, scale_grads=True)
print(f"my gradient is off by {error:.0%}")
assert error > 0.1

# %%
# Nothing complains. The first batch's gradients were divided by eight twice, so that
# batch hardly counts. The fix is to turn the schedule's scaling off, and divide the
# loss by the number of all microbatches between two optimizer steps.

error = accumulation_error(divisor=2 * MICROBATCHES, scale_grads=False)
print(f"my gradient is off by {error:.4%}")
assert error < 1e-5

# %%
# Evaluate in a pipeline
# ----------------------
# All ranks take part. The schedule's ``eval`` is ``step`` without the backward passes;
# switching the modules to evaluation mode and autograd off is up to you. The stages
# expect one shape, so pad a short batch, and give the padding the target -100, which
# ``cross_entropy`` ignores. Only the last rank gets the output.

[stage] = make_stages(per_rank=1)
schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn)
short_inputs, short_targets = (tensor[:27] for tensor in batches[0])
padding = (0, 0, 0, BATCH - len(short_inputs))
inputs = F.pad(short_inputs, padding)
targets = F.pad(short_targets, padding, value=-100)

stage.submod.eval()
with torch.no_grad():
    args = [inputs] if first else []
    logits = schedule.eval(*args, target=targets if last else None)
stage.submod.train()

score = loss_fn(logits, targets) if last else torch.zeros((), device=device)
dist.broadcast(score, src=world_size - 1)
print(f"output {logits.shape if last else logits}, loss {score:.3f}")
torch.testing.assert_close(score, loss_fn(initial(short_inputs), short_targets))
assert all(weight.grad is None for weight in stage.submod.parameters())

# %%
# The score is taken over the whole output, because the microbatches now have different
# numbers of real tokens, and :doc:`a mean of their means </errors/loss_differs>` would
# weight them wrongly.
#
# On GPUs and on several machines
# -------------------------------
# The file stays as it is, and so do the recorded orders. The ideal clock does not carry
# over: sending takes time, and the embeddings and the head are not free. Use the
# formulas to pick two candidates, and :doc:`time those <../scaling/throughput>`.
#
# Recap
# -----
# - All schedules give the same weights. They differ in idle time, memory and traffic.
# - 1F1B has the bubble of GPipe, and holds fewer activations.
# - More microbatches, interleaving and late weight gradients each shrink the bubble.
# - ``step`` divides ``.grad`` each time. To accumulate, scale the loss yourself.
#
# **Exercise.** Make a 1F1B schedule with 32 microbatches. What share of a step is idle
# now, and how many microbatches does rank 0 hold at once?

# sphinx_gallery_fold = "Answer"
# With p ranks and m microbatches, the idle share is (p - 1) / (m + p - 1). Rank 0 still
# holds one microbatch for each rank, where GPipe would hold all 32.
schedule = Schedule1F1B(make_stages(per_rank=1)[0], 32, loss_fn)
notes.clear()
step(schedule, *batches[0])
orders = [[] for _ in range(world_size)]
dist.all_gather_object(orders, notes)

idle = ticks(orders) - 32 * blocks * (1 + 2)
live = max(accumulate(change[kind] for kind, _, _ in orders[0]))
print(f"{idle / ticks(orders):.0%} idle, and rank 0 holds {live} microbatches")
assert (idle / ticks(orders), live) == ((p - 1) / (32 + p - 1), p)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../tensor_parallel/dtensor` prepares for splitting *inside* a layer.
