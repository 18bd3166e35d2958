"""
Split a model into pipeline stages
==================================

Four ranks each hold a quarter of a transformer's layers, cut by hand and then by
PyTorch's tracer, and both times train to the same weights as one process.

Give each rank a module with its layers, wrap that in a ``PipelineStage``, and let a
schedule run both passes. Two things stay your job: weights that two stages share, and
the gradient norm. Read :doc:`../fsdp/fully_shard` first: it introduces the model.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "GPT", "Part", "text", "loss_fn", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import re
import time
import warnings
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

SUPPORTED_RANKS = (2, 4)  # the four blocks must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# The idea, on single numbers
# ---------------------------
# In :term:`pipeline parallelism` each rank holds a few consecutive layers, called a
# :term:`stage`. It receives its input from the rank before it, and sends its output,
# the :term:`activation`, to the rank after it. Autograd does not follow a tensor to
# another process, so the gradients need the same relay in the other direction.
#
# Take a model whose layers each multiply by one weight: 2 on rank 0, 3 on rank 1, and
# so on. Feed it a 1.

first, last = rank == 0, rank == world_size - 1
weight = torch.tensor(rank + 2.0, device=device, requires_grad=True)

x = torch.ones((), device=device)
if not first:
    dist.recv(x, src=rank - 1)
y = weight * x.requires_grad_()
if not last:
    dist.send(y.detach(), dst=rank + 1)

grad_y = torch.ones((), device=device)
if not last:
    dist.recv(grad_y, src=rank + 1)
y.backward(grad_y)
if not first:
    dist.send(x.grad, dst=rank - 1)

print(f"input {x:2.0f} times weight {weight:.0f} gives {y:3.0f}", end="; ")
print(f"the weight's gradient is {weight.grad:.0f}")
weights = torch.arange(2.0, world_size + 2, device=device, requires_grad=True)
weights.prod().backward()  # the whole model in one process
torch.testing.assert_close(weight.grad, weights.grad[rank])

# %%
# Each rank has the right gradient for its own weight, but only one rank worked at a
# time. So a real pipeline cuts each batch into :term:`microbatches <microbatch>`: while
# rank 1 works on the first, rank 0 starts on the second.
#
# The reference: one process
# --------------------------
# The model has four blocks, and its head is tied to its embedding.

# sphinx_gallery_fold = "The model and data from the FSDP tutorial"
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


SAMPLES, BATCH, EPOCHS = 256, 32, 2
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)
batches = [
    (rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
    for rows in data.to(device).split(BATCH) * EPOCHS
]


def loss_fn(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


# %%

DEPTH, MAX_NORM = 4, 0.1
torch.manual_seed(0)
initial = GPT(DEPTH).to(device)
reference = copy.deepcopy(initial)
optimizer = torch.optim.SGD(reference.parameters(), lr=2.5)
reference_losses = []
for inputs, targets in batches:
    optimizer.zero_grad()
    loss = loss_fn(reference(inputs), targets)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
    optimizer.step()
    reference_losses.append(loss.item())

print(f"loss {reference_losses[0]:.3f} -> {reference_losses[-1]:.3f}")
assert reference_losses[-1] < 0.75 * reference_losses[0], "the model must learn"
assert norm > MAX_NORM, "the clipping must have work to do"

# %%
# Option 1: split by hand
# -----------------------
# Write a module that holds one stage's layers, under the names that they have in the
# whole model. Then wrap it in a
# :class:`~torch.distributed.pipelining.stage.PipelineStage`, which does the sending and
# receiving.

from torch.distributed.pipelining import PipelineStage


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


def layers(module: nn.Module) -> list[str]:
    """The layers that own a module's weights, such as "embed" or "blocks.2"."""
    named = module.named_parameters(remove_duplicate=False)
    return list(dict.fromkeys(re.split(r"\.(?!\d)", name)[0] for name, _ in named))


part = Part(copy.deepcopy(initial), rank, world_size)
by_hand = PipelineStage(part, stage_index=rank, num_stages=world_size, device=device)
print(*layers(part))

# %%
# Read down the ranks, and you read the model from input to output.
#
# Why the ``ModuleDict``? A checkpoint stores tensors by name, and a slice of a
# ``ModuleList`` counts from 0 again. All stages would save a ``blocks.0``, and only one
# would be kept. ``Part`` keeps every name, even if the stages do not divide the blocks.

sliced = {name for i in range(DEPTH) for name in initial.blocks[i : i + 1].state_dict()}
print(f"slices have {len(sliced)} of {len(initial.blocks.state_dict())} names")
assert sliced == set(initial.blocks[:1].state_dict())
three = [name for index in range(3) for name in Part(initial, index, 3).state_dict()]
assert three == list(initial.state_dict())

# %%
# Tied weights and clipping
# -------------------------
# The first and the last rank each have a copy of the tied matrix, and each gets only a
# part of its gradient. Add the two parts, and the copies stay equal.
#
# ``clip_grad_norm_`` would see one stage alone. Squared norms add up, so all-reduce
# those. The tied gradient is now on two ranks, and must be counted **once**.

ends = dist.new_group([0, world_size - 1])


def tie_and_clip(part: nn.Module) -> None:
    grads = {name: p.grad for name, p in part.named_parameters() if p.grad is not None}
    if first or last:
        dist.all_reduce(grads["embed.weight" if first else "head.weight"], group=ends)
    once = [grad for name, grad in grads.items() if name != "head.weight"]
    squared = nn.utils.get_total_norm(once) ** 2
    dist.all_reduce(squared)
    nn.utils.clip_grads_with_norm_(part.parameters(), MAX_NORM, squared.sqrt())


# %%
# One training loop for both options
# ----------------------------------
# Hand the stage to a :term:`schedule`, whose ``step`` cuts the batch into microbatches
# and runs the forward *and* the backward pass of each. All ranks go through the same
# batches: the first passes the inputs, the last the targets, and those between nothing.

from torch.distributed.pipelining import ScheduleGPipe

MICROBATCHES = 4


def train(stage: PipelineStage) -> list[float]:
    """Train this rank's stage. Only the last stage has losses to return."""
    schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=loss_fn)
    optimizer = torch.optim.SGD(stage.submod.parameters(), lr=2.5)
    history = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(inputs)
        elif stage.is_last:
            losses: list[torch.Tensor] = []  # step puts in one for each microbatch
            schedule.step(target=targets, losses=losses)
            history.append(torch.stack(losses).mean().item())
        else:
            schedule.step()
        tie_and_clip(stage.submod)
        optimizer.step()
    return history


# %%
# Each rank's weights must be those of the same name in the reference, and each name
# must be on exactly one rank.


def check(stage: PipelineStage, history: list[float]) -> list[list[str]]:
    """Compare with one process, and return each rank's parameter names."""
    mine = dict(stage.submod.named_parameters())
    theirs = {name: reference.get_parameter(name) for name in mine}
    torch.testing.assert_close(mine, theirs)
    gap = max((mine[name] - theirs[name]).abs().max() for name in mine)
    print(f"my {len(mine)} tensors differ from one process's by {gap:.1e}")
    if stage.is_last:
        torch.testing.assert_close(history, reference_losses, rtol=0, atol=1e-5)
        print(f"loss {history[0]:.3f} -> {history[-1]:.3f}")

    names: list[list[str]] = [[] for _ in range(world_size)]
    dist.all_gather_object(names, list(mine))
    assert sorted(n for held in names for n in held) == sorted(reference.state_dict())
    return names


hand_names = check(by_hand, train(by_hand))

# %%
# Only the last rank prints a loss, because only it has one. In a pipeline, log from
# there and not from rank 0.
#
# Option 2: split with the tracer
# -------------------------------
# The tracer needs no ``Part``. :func:`~torch.distributed.pipelining.pipeline` runs the
# unchanged model once on an example, records a graph, and cuts that where you say.
#
# .. _beginning-or-end:
#
# ``split_spec`` has an entry for each cut. Its key is a path from
# ``model.named_modules()``. With ``BEGINNING`` that module opens a new stage, and with
# ``END`` it closes the current one.
#
# .. _why-the-example-is-one-microbatch:
#
# ``mb_args`` holds the arguments of ``forward`` for **one microbatch**, because a stage
# allocates what it receives from their shapes. Under either option those shapes are
# then fixed, so :doc:`drop a short last batch </errors/batch_does_not_divide>`.

from torch.distributed.pipelining import SplitPoint, pipeline

warnings.filterwarnings("ignore", ".*LeafSpec")  # torch warns about its own code


def split_with_tracer(model: GPT) -> PipelineStage:
    size = len(model.blocks) // world_size
    split_spec = {
        f"blocks.{index * size}": SplitPoint.BEGINNING for index in range(1, world_size)
    }
    rows = BATCH // MICROBATCHES
    microbatch = torch.zeros(rows, CONTEXT, dtype=torch.long, device=device)
    pipe = pipeline(model, mb_args=(microbatch,), split_spec=split_spec)
    assert pipe.num_stages == world_size
    stage = pipe.build_stage(rank, device)
    if first:  # it also got a copy of the tied head, which it would never train
        stage.submod.delete_submodule("head")
    return stage


traced = split_with_tracer(copy.deepcopy(initial))
print(*layers(traced.submod))
traced_names = check(traced, train(traced))
assert set(traced_names[rank]) == set(hand_names[rank])

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, grid = plt.subplots(figsize=(7, 2.6), layout="constrained")
    for column, layer in enumerate(layers(reference)):
        for r, held in enumerate(traced_names):
            own = [name for name in held if f"{name}.".startswith(f"{layer}.")]
            count = sum(reference.get_parameter(name).numel() for name in own)
            colour, alpha = (COLOURS[r], 0.45) if own else ("black", 0.05)
            grid.barh(r, 0.94, left=column - 0.47, color=colour, alpha=alpha)
            grid.text(column, r, f"{count:,}" if own else "", ha="center", va="center")
    grid.set_xticks(range(column + 1), layers(reference))
    grid.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
    grid.set(title="Parameters on each rank, under both options", frame_on=False)
    grid.tick_params(length=0)
    grid.invert_yaxis()
    fig.set_label(
        "A grid of ranks by layers: each layer is on one rank, in a staircase from the "
        "embeddings on rank 0 to the head on the last rank."
    )
    fig.savefig("splitting.png", bbox_inches="tight")

# %%
# The first and the last rank hold more than the others, and with a real vocabulary far
# more. The slowest stage sets the pace for all.
#
# What the tracer cannot capture
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# An ``if`` on a tensor's value :doc:`stops the tracer </errors/cannot_trace>`. The
# quiet failure is plain Python: it runs once, and the graph keeps only its outcome.
# That goes for ``self.training`` too, so a traced stage ignores ``eval()``.

if first:
    dropping = nn.Sequential(nn.Dropout(0.5), nn.Linear(1000, 1))
    ones = torch.ones(1, 1000)
    pipe = pipeline(dropping, (ones,), split_spec={"0": SplitPoint.END})
    plain, frozen = dropping[0].eval()(ones), pipe.get_stage_module(0).eval()(ones)
    print(f"dropped in eval mode: {(plain == 0).sum()} by the model,", end=" ")
    print(f"{(frozen == 0).sum()} by its traced stage")
    assert plain.all() and not frozen.all()

# %%
# How to choose
# -------------
# Split by hand when the model is yours, has dropout, or will also get FSDP or tensor
# parallelism, as in :doc:`../scaling/three_d`. Try the tracer when you cannot edit the
# model, or want to try several cuts quickly.
#
# What it costs
# -------------
# What crosses a cut is one activation for each microbatch, and later its gradient. Over
# a step that is ``BATCH * CONTEXT * WIDTH`` float32 numbers each way, however many
# layers a stage has.

# sphinx_gallery_fold = "Counting what each stage hands on"
sizes: list[int] = []
schedule = ScheduleGPipe(by_hand, MICROBATCHES, loss_fn=loss_fn)
by_hand.submod.register_forward_hook(lambda _, args, out: sizes.append(out.nbytes))
inputs, targets = batches[0]
for _ in range(2):  # a schedule's first step may add a pass to work out shapes
    sizes.clear()
    schedule.step(*([inputs] if first else []), target=targets if last else None)

if not last:
    predicted = 4 * BATCH * CONTEXT * WIDTH
    print(f"predicted {predicted:,} bytes, counted {sum(sizes):,}: {sizes}")
    assert (sum(sizes), len(sizes)) == (predicted, MICROBATCHES)

# %%
# Apart from the tied gradient, no weights or weight gradients travel, which is why
# pipelines suit the slow links between machines. Their real cost is waiting.
#
# A mistake: a model that mixes rows
# ----------------------------------
# Microbatches give the answer of the whole batch only if the model treats each row on
# its own. PyTorch's transformer layers default to ``batch_first=False``. Give one a
# tensor of shape (batch, sequence, width), and it attends *across the batch*, with no
# error. You can test any model for this in one process, before you split it.

x = torch.randn(BATCH, CONTEXT, WIDTH)
for batch_first in (False, True):
    encoder = nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=batch_first)
    in_parts = torch.cat([encoder(part) for part in x.chunk(MICROBATCHES)])
    gap = (in_parts - encoder(x)).abs().max()
    print(f"{batch_first=}: microbatches change the output by {gap:.1e}")
    assert (gap < 1e-5) == batch_first

# %%
# On GPUs and on several machines
# -------------------------------
# The file stays as it is. It builds the whole model on every rank, though.
# :doc:`../scaling/three_d` cuts the same model on the :term:`meta device`, and adds
# weight-decay groups and checkpoints.
#
# Recap
# -----
# - By hand: write a module for one stage that keeps the whole model's names.
# - With the tracer: give ``pipeline`` one microbatch and a ``split_spec``.
# - ``schedule.step`` runs forward and backward. Only the last stage has the loss.
# - Add up a tied weight's gradients, and clip by the norm of all stages.
#
# **Exercise.** Change ``split_with_tracer`` so that it makes the same stages with
# ``END`` in place of ``BEGINNING``, and run the page again.

# sphinx_gallery_fold = "Answer"
# Cut at the end of the block before. The page then passes as it did.
# Replace: {index * size}": SplitPoint.BEGINNING
# With:    {index * size - 1}": SplitPoint.END
print(*layers(traced.submod))
assert set(layers(traced.submod)) == set(layers(by_hand.submod))

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`schedules` keeps these stages, and changes the order in which they work.
