"""
Combine pipeline, FSDP and tensor parallelism
=============================================

Eight ranks train one transformer that is split in three ways at once, with gradient
clipping and a stop at a checkpoint, and follow the loss curve of one process.

Cut out the stage, split its layers, apply FSDP, and make the optimizer last. Then only
one of the three dimensions chooses the data, while the gradient norm and the checkpoint
span all of them. Read :doc:`../fsdp/fully_shard`, :doc:`../pipeline/splitting` and
:doc:`../tensor_parallel/transformer` first.
"""

# sphinx_gallery_ranks = 8
# sphinx_gallery_timeout = 300
# sphinx_gallery_thumbnail_number = 2
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "GPT", "Part", "text", "loss_fn", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import logging
import os
import tempfile
import time
import warnings
from pathlib import Path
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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 8 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4, 8)  # with fewer than 8, a dimension of the mesh has size 1
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# The model and the data
# ----------------------
# ``GPT``, whose head is tied to its embedding, and ``Part``, which holds one stage of
# it, are those of :doc:`../pipeline/splitting`. A batch depends on the step's number
# alone, so that is all that a checkpoint needs to know about the data.

# sphinx_gallery_fold = "GPT, Part and the batches"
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


DEPTH, BATCH, MICROBATCHES, STEPS, MAX_NORM = 2, 64, 2, 16, 0.5
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT)


def global_batch(step: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step)
    return data[torch.randint(len(data), (BATCH,), generator=generator)].to(device)


def loss_fn(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


# %%
# The reference: one process
# --------------------------
# The optimizer is SGD, because Adam would hide a gradient of the wrong size. It has
# momentum to save, and decays only the matrices. ``foreach`` is off because the
# parameters will lie on different meshes.


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    matrices = [p for p in model.parameters() if p.dim() >= 2]
    rest = [p for p in model.parameters() if p.dim() < 2]
    groups = [{"params": matrices, "weight_decay": 0.01}, {"params": rest}]
    return torch.optim.SGD(groups, lr=0.3, momentum=0.8, foreach=False)


torch.manual_seed(0)
initial = GPT(DEPTH).to(device)
reference = copy.deepcopy(initial)
optimizer = make_optimizer(reference)
expected = []
for step in range(STEPS):
    rows = global_batch(step)
    optimizer.zero_grad()
    loss = loss_fn(reference(rows[:, :-1]), rows[:, 1:])
    loss.backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
    optimizer.step()
    expected.append((loss.item(), norm.item()))

clipped = sum(norm > MAX_NORM for _, norm in expected)
print(f"loss {expected[0][0]:.3f} -> {expected[-1][0]:.3f},", end=" ")
print(f"{clipped} of {STEPS} steps clipped")
assert expected[-1][0] < 0.7 * expected[0][0], "the model must learn"
assert clipped > 0, "the clipping must have work to do"

# %%
# One mesh with three dimensions
# ------------------------------
# Each technique gets one dimension of a :term:`device mesh`. ``pp`` says which layers a
# rank has, ``dp`` which rows it reads and which shard it stores, and ``tp`` which part
# of each layer. Neighbouring ranks differ in the last dimension and will share a
# machine, so the order runs from the least traffic to the most.

from torch.distributed.device_mesh import init_device_mesh

PP, TP = 2, min(2, world_size // 2)
DP = world_size // (PP * TP)
mesh = init_device_mesh(device.type, (PP, DP, TP), mesh_dim_names=("pp", "dp", "tp"))
pp_rank, dp_rank, tp_rank = mesh.get_coordinate()
print(*(f"{name} {mesh[name].mesh.tolist()}" for name in ["pp", "dp", "tp"]), sep="   ")

# %%
# Build this rank's share
# -----------------------
# All cutting happens on the :term:`meta device`, so ``build`` never allocates the whole
# model. ``to_empty`` then gives it memory and no values. The weights will come from a
# checkpoint, but the buffer is in none, so it is computed again here.

from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)


def build() -> tuple[Part, torch.optim.Optimizer, Schedule1F1B]:
    with torch.device("meta"):
        part = Part(GPT(DEPTH), pp_rank, PP)
    plan = {name: ColwiseParallel() for name in ["q", "k", "v", "up"]}
    plan |= {name: RowwiseParallel() for name in ["out", "down"]}
    for block in part.blocks.values():
        parallelize_module(block, mesh["tp"], plan)
        fully_shard(block, mesh=mesh["dp"], reshard_after_forward=False)
    fully_shard(part, mesh=mesh["dp"], reshard_after_forward=False)
    part.to_empty(device=device)
    if part.first:
        part.scale.fill_(WIDTH**0.5)

    stage = PipelineStage(part, pp_rank, PP, device, group=mesh.get_group("pp"))
    return part, make_optimizer(part), Schedule1F1B(stage, MICROBATCHES, loss_fn)


part, optimizer, schedule = build()

# %%
# ``reshard_after_forward=False`` saves FSDP from gathering the weights again for every
# :term:`microbatch`. So during a step, a rank holds its stage's weights and gradients
# split over ``tp`` only. Between steps it stores much less.

name, weight = next(p for p in part.named_parameters() if p[0].endswith("down.weight"))
held = sum(p.to_local().numel() for p in part.parameters())
total = sum(p.numel() for p in initial.parameters())
print(f"{name}: {tuple(weight.to_local().shape)} of {tuple(weight.shape)};", end=" ")
print(f"in all {held:,} of {total:,} parameters")

assert weight.to_local().numel() * DP * TP == weight.numel()
assert weight.device_mesh.mesh_dim_names == ("dp", "tp")
assert len(part.blocks) * PP == DEPTH

# %%

# sphinx_gallery_fold = "Plotting code"
from torch.distributed.tensor import DTensor

mine = torch.full_like(weight.to_local(), rank)
owner = DTensor.from_local(mine, weight.device_mesh, weight.placements).full_tensor()
owners: list[Any] = [None] * world_size
dist.all_gather_object(owners, (name, owner.cpu(), dp_rank, tp_rank))
if rank == 0:
    import matplotlib.pyplot as plt
    from matplotlib.colors import ListedColormap

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    style = {"cmap": ListedColormap(COLOURS), "vmin": 0, "vmax": 8, "alpha": 0.45}
    fig, axes = plt.subplots(1, PP, figsize=(7.5, 2.4), layout="constrained")
    for r, (title, owner, d, t) in enumerate(owners):
        ax = axes[r // (DP * TP)]
        if d == t == 0:
            ax.imshow(owner, aspect="auto", interpolation="nearest", **style)
            ax.set(title=f"pp {r // (DP * TP)}: {title}", xticks=[], yticks=[])
        y, x = (owner == r).nonzero().float().mean(dim=0)
        ax.text(x, y, f"rank {r}\ndp {d}, tp {t}", ha="center", va="center", size=11)
    fig.set_label(
        "One weight of each pipeline stage, coloured by the rank that stores each "
        "tile. Tensor parallelism cuts it from left to right, FSDP from top to bottom."
    )
    fig.savefig("three_d_layout.png", bbox_inches="tight")

# %%
# The pipeline chooses the block, tensor parallelism the left or right half, and FSDP
# the top or bottom of that. A rank stores more than an eighth of the model, because
# this plan does not split the embeddings, the norms and the head over ``tp``.
#
# Load the first weights
# ----------------------
# A distributed :term:`checkpoint` stores tensors by name, whatever their layout, and
# each rank reads what it needs. This one holds the whole model as its own ``__init__``
# made it. The tied matrix is there under both names, so its two copies start equal.

import torch.distributed.checkpoint as dcp

scratch = tempfile.TemporaryDirectory(dir=Path.cwd()) if rank == 0 else None
shared = [scratch.name if scratch else ""]
dist.broadcast_object_list(shared)  # all ranks must use one folder
folder = Path(shared[0])

dcp.save(initial.state_dict(), checkpoint_id=folder / "initial")
dcp.load(part.state_dict(), checkpoint_id=folder / "initial")
torch.testing.assert_close(weight.full_tensor(), initial.get_parameter(name))

# %%
# Clip by the norm of the whole model
# -----------------------------------
# First complete the tied gradient. The first and the last stage shard their copies
# alike, so each rank adds its shard to that of its partner at the other end.
#
# ``clip_grad_norm_`` knows nothing of the other stage, and cannot combine the gradients
# on (``dp``, ``tp``) with those on ``dp`` alone. So add the squared norms over the
# meshes and then over the stages, and count the tied gradient **once**.

from torch.nn.utils import clip_grads_with_norm_, get_total_norm

pairs = mesh.mesh[[0, -1]].flatten(1).T.tolist()
ends, _ = dist.new_subgroups_by_enumeration(pairs)


def tie_and_clip(part: Part) -> torch.Tensor:
    if part.first or part.last:
        tied = part.embed.weight if part.first else part.head.weight
        dist.all_reduce(tied.grad.to_local(), group=ends)
    by_mesh: dict[Any, dict[str, nn.Parameter]] = {}
    for name, p in part.named_parameters():
        by_mesh.setdefault(p.device_mesh, {})[name] = p
    squared = torch.zeros((), device=device)
    for group in by_mesh.values():
        once = [p.grad for name, p in group.items() if name != "head.weight"]
        squared += get_total_norm(once).full_tensor() ** 2
    dist.all_reduce(squared, group=mesh.get_group("pp"))
    for group in by_mesh.values():
        clip_grads_with_norm_(group.values(), MAX_NORM, squared.sqrt())
    return squared.sqrt()


# %%
# One training step
# -----------------
# **Only** ``dp_rank`` **chooses the data.** Ranks that differ in ``tp`` compute parts
# of the same layer, and ranks that differ in ``pp`` handle the inputs and the targets
# of the same rows. So tell the sampler: its defaults would give every rank other rows.
#
# Only the last stage has a loss. The others add zero, so that all can log the mean.

from torch.utils.data import DistributedSampler

sampler = DistributedSampler(range(BATCH), num_replicas=DP, rank=dp_rank)


def train_step(step: int) -> tuple[float, float]:
    rows = global_batch(step)[list(sampler)]
    losses: list[torch.Tensor] = []
    optimizer.zero_grad()
    inputs = [rows[:, :-1].contiguous()] if part.first else []
    targets = rows[:, 1:].contiguous() if part.last else None
    schedule.step(*inputs, target=targets, losses=losses, return_outputs=False)
    norm = tie_and_clip(part)
    optimizer.step()

    loss = torch.stack(losses).mean().detach() if losses else torch.zeros_like(norm)
    dist.all_reduce(loss)
    return loss.item() / (DP * TP), norm.item()


# %%
# Check the first step before you pay for more. A wrong split or wrong rows change the
# loss, and a wrong reduction changes the gradient norm.

# Two notices that need no action: nothing here changes the logits in place, and a norm
# over two mesh dimensions does take two small collectives.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

history = [train_step(0)]
print("split model: loss {:.5f}, gradient norm {:.5f}".format(*history[0]))
print("one process: loss {:.5f}, gradient norm {:.5f}".format(*expected[0]))
torch.testing.assert_close(history[0], expected[0], rtol=1e-5, atol=0)

# %%
# A mistake: clipping each stage alone
# ------------------------------------
# The job runs just as well with a norm for each stage, or with a sum that counts both
# copies of the tied gradient. Work out both for that step, undoing its clipping.

whole = history[0][1]
own = get_total_norm([p.grad.full_tensor() for p in part.parameters()])
own *= whole / MAX_NORM
twice = own**2
dist.all_reduce(twice, group=mesh.get_group("pp"))
print(f"right {whole:.3f}, my stage alone {own:.3f}, tied twice {twice.sqrt():.3f}")
assert own < whole and twice.sqrt() > 1.01 * whole

# %%
# With the first, each stage would take too long a step, by a factor of its own. With
# the second, all would take too short a one.
#
# Stop, and go on from a checkpoint
# ---------------------------------
# Parameter names are unique across the stages, because ``Part`` keeps those of the
# whole model. The optimizer's ``param_groups`` are not, and only one stage's would be
# saved. ``flatten_optimizer_state_dict`` stores them under the parameters' names.

from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True)


def save(path: Path, step: int) -> None:
    weights, moments = get_state_dict(part, optimizer, options=OPTIONS)
    dcp.save({"model": weights, "optim": moments, "step": step}, checkpoint_id=path)


def load(path: Path) -> int:
    weights, moments = get_state_dict(part, optimizer, options=OPTIONS)
    state = {"model": weights, "optim": moments, "step": 0}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        part,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optim"],
        options=OPTIONS,
    )
    return state["step"]


# %%
# Check it against one process
# ----------------------------
# Train to the halfway point and save. Then build everything anew, as a restarted job
# would, load, and train to the end. The reference never stopped. Every step's loss and
# gradient norm should be its own, and so should the final weights.

history += [train_step(step) for step in range(1, STEPS // 2)]
save(folder / "halfway", step=len(history))

part, optimizer, schedule = build()
resumed = load(folder / "halfway")
history += [train_step(step) for step in range(resumed, STEPS)]
print(f"resumed at step {resumed}; loss {history[0][0]:.3f} -> {history[-1][0]:.3f}")

ours = {name: p.full_tensor() for name, p in part.named_parameters()}
theirs = {name: reference.get_parameter(name) for name in ours}
torch.testing.assert_close(history, expected, rtol=1e-4, atol=0)
torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
gap = max((ours[name] - theirs[name]).abs().max() for name in ours)
print(f"my stage's weights differ from one process's by {gap:.1e}")

dist.barrier()  # nobody reads the folder any more
if scratch:
    scratch.cleanup()
dist.destroy_process_group()

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    fig, axes = plt.subplots(2, figsize=(7, 4.6), sharex=True, height_ratios=(2, 1))
    split = f"{PP} stages x {DP} FSDP x {TP} tensor parallel"
    for column, ax in enumerate(axes):
        ax.plot([h[column] for h in expected], color="black", label="one process")
        ax.plot([h[column] for h in history], "o", color="black", mfc="w", label=split)
        ax.axvline(resumed - 0.5, color="0.5", ls=":", label="saved, rebuilt, loaded")
        ax.spines[["top", "right"]].set_visible(False)
    axes[1].axhline(MAX_NORM, color="#D55E00", lw=1, label="clipped above this")
    axes[0].set(ylabel="loss")
    axes[1].set(xlabel="step", ylabel="gradient norm", xticks=range(0, STEPS, 2))
    axes[1].set_ylim(0, 1.2 * axes[1].get_ylim()[1])
    axes[0].legend(framealpha=1, edgecolor="white")
    axes[1].legend(handles=axes[1].lines[-1:], frameon=False, loc="upper right")
    fig.set_label(
        "Loss and gradient norm by step. The points of the split model lie on the "
        "one-process curves, before and after the restart halfway."
    )
    fig.savefig("three_d_loss.png", bbox_inches="tight")

# %%
# The points lie on the line, and the restart leaves no mark.
#
# Start your own project from this file
# -------------------------------------
# Keep the mesh, ``build``, ``tie_and_clip``, ``train_step``, ``save`` and ``load``, and
# rewrite ``Part`` and the plan for your model. ``TP`` must divide its attention heads,
# and ``DP * MICROBATCHES`` :doc:`the batch </errors/batch_does_not_divide>`. For a
# script that also has AdamW, a learning-rate schedule, dropout and bfloat16, and that
# chooses its layout by flags, take :doc:`../recipes/gpt`.
#
# On GPUs and on several machines
# -------------------------------
# With eight GPUs the file stays as it is. On several machines, start it from a folder
# that all of them share, as in :doc:`../launch/slurm`. :doc:`choose` and the
# :doc:`planner </explorers/memory>` help you to pick ``PP``, ``DP`` and ``TP``.
#
# Recap
# -----
# - One mesh names the three dimensions, with tensor parallelism last.
# - Cut the stage, split its layers, apply FSDP, and then make the optimizer.
# - Only the ``dp`` coordinate chooses the data.
# - The gradient norm, the logged loss and the checkpoint each span all stages.
#
# **Exercise.** You have 4 machines with 8 GPUs each, and set ``PP, TP = 2, 4``. Which
# ranks are in the three groups of rank 0, and which groups cross between machines?

# sphinx_gallery_fold = "Answer"
# DP is 32 / (2 x 4) = 4. Only the tp group stays on one machine. The fake backend lays
# out a job of any size in one process.
dist.init_process_group("fake", rank=0, world_size=32)
big = init_device_mesh("cpu", (2, 4, 4), mesh_dim_names=("pp", "dp", "tp"))
groups = {name: big[name].mesh.tolist() for name in ["tp", "dp", "pp"]}
for name, members in groups.items():
    print(f"{name} {members}, on machines {sorted({r // 8 for r in members})}")
assert groups == {"tp": [0, 1, 2, 3], "dp": [0, 4, 8, 12], "pp": [0, 16]}
dist.destroy_process_group()

# %%
# Next, :doc:`dry_run` tries a job of hundreds of ranks on a laptop.
