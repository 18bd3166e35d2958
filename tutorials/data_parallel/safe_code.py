"""
Make your script safe to run four times at once
===============================================

Four ranks prepare their data once, skip the same batches, stop at the same step, and
save the weights that one process gets.

DDP takes care of the gradients, but every other line of your script now also runs on
every rank. Read :doc:`ddp` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "distance", "COLOURS"]

# %%
# Checklist
# ---------
# The page runs each of these, most of them beside the mistake that they prevent.
#
# - **Files.** One rank writes, and renames when it is done. The others wait.
# - **Seeds.** Dropout uses ``seed + rank``. The data split uses one seed for all.
# - **Logs.** All ranks reduce the numbers, and rank 0 writes them.
# - **Branches.** Each ``if`` around a backward pass or an update tests a value that is
#   the same on all ranks. No collective stands under ``if rank == 0``.
# - **Saving.** One rank saves ``ddp.module.state_dict()``, and loading is strict.
# - **BatchNorm.** Its statistics are those of one rank's rows.

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.utils.data import random_split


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


SAMPLES, BATCH, EPOCHS = 256, 32, 3
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def distance(a: nn.Module, b: nn.Module) -> float:
    """The largest difference between two models' weights."""
    gap = parameters_to_vector(a.parameters()) - parameters_to_vector(b.parameters())
    return gap.abs().max().item()


torch.manual_seed(0)
initial = TinyLM().to(device)

# %%
# Prepare data once
# -----------------
# The ranks of one :term:`node` share its disk, so let the first of them write: the one
# whose :term:`local rank` is 0. For a disk that all nodes share, choose rank 0.
# :doc:`../launch/multi_node` runs both.

local_rank = int(os.environ["LOCAL_RANK"])
names: list = [None] * world_size
dist.all_gather_object(names, tempfile.mkdtemp() if local_rank == 0 else None)
folder = Path(names[rank - local_rank])
corpus, path = bytes(data.flatten().tolist()), folder / "corpus.txt"

if local_rank == 0 and not path.exists():
    path.with_suffix(".part").write_bytes(corpus)
    path.with_suffix(".part").replace(path)
    print("prepared", path.name)
dist.barrier()  # outside the if: every rank calls it

assert path.read_bytes() == corpus

# %%
# A mistake: "if the file is missing, make it"
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# The rename and the :term:`barrier` matter, because a file exists from the moment that
# it is opened. A rank that comes a little later finds it, and reads half of it.
# :doc:`/errors/half_written` stages that moment.
#
# If that rank is slow
# ~~~~~~~~~~~~~~~~~~~~
# The others :doc:`give up at their group's timeout </errors/slow_rank_0>`, and that
# ends the job. So wait for slow work in a second group, here ``patient``.
#
# If that rank fails
# ~~~~~~~~~~~~~~~~~~
# If something catches its exception, the rank misses the barrier, or passes it as if
# the file were there. So in place of a barrier, exchange the outcome.

patient = dist.new_group(backend="gloo", timeout=timedelta(hours=2))


def run_once(work: Callable[[], object], chosen: bool) -> None:
    """Call this on every rank. The chosen ranks do the work, and the others wait."""
    failure = None
    if chosen:
        try:
            work()
        except Exception as error:
            failure = error
    reports: list = [None] * world_size
    dist.all_gather_object(reports, failure and repr(failure), group=patient)
    for culprit, report in enumerate(reports):
        if report:
            raise RuntimeError(f"rank {culprit} failed: {report}") from failure


message = ""
try:
    run_once((folder / "missing.txt").read_bytes, chosen=local_rank == 0)
except RuntimeError as error:
    print(message := str(error))
assert message.startswith("rank 0 failed: FileNotFoundError")

# %%
# Seeds: some the same, some different
# ------------------------------------
# With one seed for all, all ranks draw the same dropout masks, so people add the rank.
# But the split into training and validation rows must be the *same* everywhere. Count
# this rank's validation rows that another rank trains on.

for name, seed in [("one seed", 0), ("seed + rank", rank)]:
    torch.manual_seed(seed)
    mask = F.dropout(torch.ones(8), p=0.5).bool().int().tolist()
    generator = torch.Generator().manual_seed(seed)
    training, validation = random_split(data, [SAMPLES - 32, 32], generator)
    trained_on = torch.zeros(SAMPLES, device=device)
    trained_on[training.indices] = 1
    dist.all_reduce(trained_on)
    leaked = int(trained_on[validation.indices].count_nonzero())
    print(f"{name:11}  mask {mask}, {leaked} of 32 rows leak")
    assert (leaked == 0) == (name == "one seed")

# %%
# So give ``torch.manual_seed`` the rank, and the split a generator with a fixed seed.
#
# Log from one rank, about all ranks
# ----------------------------------
# Leave the printing to rank 0, but give it a number that covers all ranks.


def mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / world_size


loss = loss_on(initial, data[:BATCH].chunk(world_size)[rank])
mean = mean_over_ranks(loss)  # a collective, so it stays outside the if
if rank == 0:
    print(f"loss {mean:.4f} (rank 0 alone would report {loss:.4f})")

torch.testing.assert_close(torch.tensor(mean), loss_on(initial, data[:BATCH]).cpu())

# %%
# Make decisions together
# -----------------------
# This loop skips any batch with a damaged row, and stops once the loss is low enough.
# One row is damaged on purpose. First comes the reference, with no distributed code.

TARGET = 3.3
damaged_data = data.clone()
damaged_data[2 * BATCH + BATCH // world_size] = 0  # in rank 1's share of batch 2
batches = damaged_data.split(BATCH) * EPOCHS


def is_damaged(rows: torch.Tensor) -> bool:
    return bool((rows == 0).any())


reference = copy.deepcopy(initial)
optimizer = torch.optim.SGD(reference.parameters(), lr=0.3)
reference_steps = []
for step, rows in enumerate(batches):
    if is_damaged(rows):
        continue
    loss = loss_on(reference, rows)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    reference_steps.append(step)
    if loss < TARGET:
        break

print(f"trained on batches {reference_steps}")
assert loss < TARGET and 2 not in reference_steps

# %%
# A mistake: each rank decides for itself
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# Under DDP, only one rank gets the damaged row. If it says ``continue``, :doc:`the job
# hangs </errors/uneven_batches>`. A tempting repair is to skip only the update.

E, alone = ord("e"), {}  # one weight after each batch, for the figure
ddp = DistributedDataParallel(model := copy.deepcopy(initial))
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.3)
for step, batch in enumerate(batches[: reference_steps[-1] + 1]):
    rows = batch.chunk(world_size)[rank]
    optimizer.zero_grad()
    loss_on(ddp, rows).backward()
    if not is_damaged(rows):
        optimizer.step()
    alone[step] = model.head.bias[E].item()

rank_0 = parameters_to_vector(model.parameters()).detach()
dist.broadcast(rank_0, src=0)
drift = (parameters_to_vector(model.parameters()) - rank_0).abs().max()
print(f"my weights differ from rank 0's by {drift:.1e}")
assert (drift > 1e-3) == (rank == 1)

# %%
# The :term:`replicas <replica>` are no longer one model, and DDP never compares them.
# Branch only on values that are the same on all ranks. For "does any rank want to?",
# all-reduce a flag. For a threshold, use the mean over the ranks.


def on_any_rank(flag: bool) -> bool:
    votes = torch.tensor(int(flag), device=device)
    dist.all_reduce(votes)
    return votes.item() > 0


ddp = DistributedDataParallel(model := copy.deepcopy(initial))
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.3)
together = {}
for step, batch in enumerate(batches):
    rows = batch.chunk(world_size)[rank]
    if on_any_rank(is_damaged(rows)):
        continue
    loss = loss_on(ddp, rows)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    together[step] = model.head.bias[E].item()
    if mean_over_ranks(loss) < TARGET:
        break

print(f"trained on batches {list(together)}")
assert list(together) == reference_steps
torch.testing.assert_close(model.state_dict(), reference.state_dict())

# %%

# sphinx_gallery_fold = "Plotting code"
traces: list = [None] * world_size
dist.all_gather_object(traces, [alone, together])
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), sharey=True, layout="constrained")
    for i, title in enumerate(["Each rank decides alone", "The ranks decide together"]):
        for r, trace in enumerate(traces):
            width = 1.5 + 7 * (1 - (r + 1) / world_size)  # so that equal lines all show
            style = {"color": COLOURS[r], "linewidth": width, "label": f"rank {r}"}
            axes[i].step(*zip(*trace[i].items(), strict=True), where="post", **style)
        axes[i].axvline(2, color="black", linestyle=":", label="first skip")
        axes[i].set(title=title, xlabel="batch", xticks=range(0, step + 1, 2))
        axes[i].spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel('output bias for "e"')
    axes[1].legend(frameon=False, loc="lower right")
    fig.set_label(
        "One weight on each rank, by batch. When ranks decide alone, rank 1 parts from "
        "the others at the damaged batch. Deciding together, all lines coincide."
    )
    fig.savefig("decisions.png", bbox_inches="tight")

# %%
# Save once, and save the model inside
# ------------------------------------
# The wrapper's ``state_dict`` has :doc:`keys that a plain model rejects
# </errors/module_prefix>`, and with ``strict=False`` nothing at all is loaded. Save
# ``ddp.module``, on one rank. Load before you wrap, and DDP copies the weights to all.

fresh, saved = TinyLM().to(device), folder / "model.pt"
missing = fresh.load_state_dict(ddp.state_dict(), strict=False).missing_keys
print(f"strict=False left out {len(missing)} of {len(fresh.state_dict())} tensors")
assert len(missing) == len(fresh.state_dict())

run_once(lambda: torch.save(ddp.module.state_dict(), saved), chosen=rank == 0)
if rank == 0:
    fresh.load_state_dict(torch.load(saved, map_location="cpu"))
resumed = DistributedDataParallel(fresh)
print(f"loaded weights differ from one process's by {distance(fresh, reference):.1e}")

torch.testing.assert_close(fresh.state_dict(), reference.state_dict())
run_once(lambda: shutil.rmtree(folder), chosen=local_rank == 0)

# %%
# DDP does not copy optimizer state, so to resume training, every rank has to load that,
# as in :doc:`../operations/restarts`.
#
# BatchNorm sees only its own rank
# --------------------------------
# DDP matches one process when each row's loss depends on that row alone. BatchNorm
# normalizes over the rows that *this rank* holds, so the gradients differ.

torch.manual_seed(0)
x, y = torch.randn(2, BATCH, 8).to(device)
for norm in [nn.BatchNorm1d(8), nn.LayerNorm(8), nn.GroupNorm(2, 8)]:
    whole = nn.Sequential(nn.Linear(8, 8), norm, nn.Tanh()).to(device)
    split = DistributedDataParallel(copy.deepcopy(whole))
    F.mse_loss(whole(x), y).backward()
    F.mse_loss(split(x.chunk(world_size)[rank]), y.chunk(world_size)[rank]).backward()
    ours, theirs = split.module[0].weight.grad, whole[0].weight.grad
    off = (ours - theirs).norm() / theirs.norm()
    print(f"{type(norm).__name__:11} gradient off by {off:.1%}")
    assert off > 0.01 if isinstance(norm, nn.BatchNorm1d) else off < 1e-5

# %%
# :doc:`across_ranks` pools the statistics of all ranks. A model with BatchNorm also
# :doc:`hangs if one rank calls the wrapper alone </errors/validation_on_rank_0>`.
#
# Recap
# -----
# Go through your script line by line, and ask what happens when all ranks run it.
#
# **Exercise.** Your job must stop before its time on the cluster runs out. What is
# wrong with ``if time.time() > deadline: break``, and what do you write instead?

# sphinx_gallery_fold = "Answer"
# The ranks read the clock at different moments, so one can start a step that the others
# never join. Ask on_any_rank. This pretend clock ticks once a step.
past_deadline = [step + rank / world_size > 3.25 for step in range(9)]
by_myself = past_deadline.index(True)
agreed = next(step for step, late in enumerate(past_deadline) if on_any_rank(late))
print(f"alone I stop at step {by_myself}; together we stop at step {agreed}")
assert agreed == 3 and (rank != 0 or by_myself == 4)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`batch_size` shows what more ranks do to your batch and your learning rate.
