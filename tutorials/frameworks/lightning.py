"""
Train on several ranks with Lightning
=====================================

Lightning's ``Trainer`` on two ranks ends with the weights of a plain one-process loop,
but splits only some data sets, syncs no metric unasked, and under Slurm starts no rank.

You will see which of DDP's chores the ``Trainer`` takes over, and two ways to train on
the wrong data with no error. Read :doc:`../data_parallel/ddp` first. The page needs
``pip install lightning``, and downloads nothing.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_needs = ["lightning"]
# sphinx_gallery_companions = ["lightning_job.py"]
# sphinx_gallery_timeout = 900
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "distance", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import logging
import os
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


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

SUPPORTED_RANKS = (2, 4)  # the batch must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# Your own script needs no setup cell and only the ``import`` of this one: Lightning
# makes the process group if there is none.

HERE = Path(__file__).resolve().parent  # or Python would import this lightning.py
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != HERE]
vars(sys).pop("ps1", None)  # or in a notebook, Lightning would refuse existing ranks

import lightning as L

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")  # tips about workers and Slurm
print("Lightning", L.__version__)

# %%
# The reference: one process
# --------------------------
# The model, the text and the loop are those of the DDP tutorial. The order is that of
# Lightning's sampler, which shuffles with its seed plus the epoch. Here the seed is 0.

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


SAMPLES, BATCH, EPOCHS = 256, 32, 2
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


torch.manual_seed(0)
initial = TinyLM().to(device)


def distance(a: nn.Module, b: nn.Module) -> float:
    """The largest difference between two models' weights."""
    gap = parameters_to_vector(a.parameters()) - parameters_to_vector(b.parameters())
    return gap.abs().max().item()


# %%

reference = copy.deepcopy(initial)
optimizer = torch.optim.SGD(reference.parameters(), lr=0.3)
for epoch in range(EPOCHS):
    order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
    for rows in data[order].split(BATCH):
        optimizer.zero_grad()
        loss_on(reference, rows).backward()
        optimizer.step()

before, after = (loss_on(model, data).item() for model in (initial, reference))
print(f"loss on all rows {before:.4f} -> {after:.4f}")
assert after < 0.75 * before, "the model must learn"

# %%
# Hand the loop to the Trainer
# ----------------------------
# A ``LightningModule`` says what a step is, and has no distributed code. This one also
# notes the numbers of the rows that it is given.


class Lesson(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = copy.deepcopy(initial)
        self.seen: list[int] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        numbers, rows = batch
        self.seen += numbers.tolist()
        return loss_on(self.model, rows)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        loss, size = self.training_step(batch), len(batch[0])
        self.log("default", loss, batch_size=size)
        self.log("synced", loss, batch_size=size, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.3)


# %%
# ``devices`` counts the ranks of *one* machine, and times ``num_nodes`` it must be the
# :term:`world size`. The loader has no sampler. Its ``batch_size`` is still per rank,
# and Lightning does not divide it for you.


def make_trainer(epochs: int) -> L.Trainer:
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    return L.Trainer(
        strategy="ddp",
        accelerator=device.type,
        devices=devices,
        num_nodes=world_size // devices,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


L.seed_everything(0, verbose=False)  # the same on all ranks: it seeds the sampler too
dataset = TensorDataset(torch.arange(SAMPLES), data)
lesson, trainer = Lesson(), make_trainer(EPOCHS)
trainer.fit(lesson, DataLoader(dataset, batch_size=BATCH // world_size, shuffle=True))

sampler, gap = trainer.train_dataloader.sampler, distance(lesson.to(device), reference)
print(f"{type(sampler).__name__} at epoch {sampler.epoch}; I saw {lesson.seen[:3]} ...")
print(f"training moved the weights by up to {distance(lesson, initial):.1e}")
print(f"they differ from one process's by   {gap:.1e}")
torch.testing.assert_close(lesson.model.state_dict(), reference.state_dict())
assert len(lesson.seen) == EPOCHS * SAMPLES // world_size

# %%
# Only rounding is left. The ``Trainer`` wrapped the module in DDP, rebuilt the loader
# around a :class:`~torch.utils.data.distributed.DistributedSampler`, and called
# ``set_epoch`` for it.
#
# Metrics: ``sync_dist``
# ----------------------
# The validation loader is split as well. ``validation_step`` logs the same loss twice.
# Only one of the two should be the reference's loss on these 16 rows.

few = TensorDataset(*dataset[:16])
(logged,) = trainer.validate(lesson, DataLoader(few, batch_size=4), verbose=False)
exact = loss_on(reference, data[:16]).item()
print(", ".join(f"{k} {v:.4f}" for k, v in (logged | {"one process": exact}).items()))

torch.testing.assert_close(logged["synced"], exact, rtol=0, atol=1e-4)
assert abs(logged["default"] - exact) > 1e-3

# %%
# By default each rank reports its own share, and your logger gets rank 0's number.
# ``sync_dist=True`` averages over the ranks. That is a :term:`collective`, so never put
# such a ``self.log`` under ``if self.global_rank == 0``.
#
# A mistake: a data set that Lightning cannot split
# -------------------------------------------------
# A sampler deals out indices, and an ``IterableDataset`` has none. Train for one epoch
# on those 16 rows, three times: as an ordinary data set, as a stream, and as a stream
# that takes its own share.


class Stream(IterableDataset):
    def __init__(self, start: int, step: int) -> None:
        self.numbers = range(start, 16, step)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        return (dataset[number] for number in self.numbers)


sources = {
    "ordinary, shuffle=False": few,
    "stream": Stream(0, 1),
    "stream, split by hand": Stream(rank, world_size),
}
seen = {}
for name, source in sources.items():
    trial = Lesson()
    make_trainer(1).fit(trial, DataLoader(source, batch_size=4, shuffle=False))
    seen[name] = trial.seen
    print(f"{name:24}", *trial.seen)

everyone: list = [None] * world_size
dist.all_gather_object(everyone, seen)
ordinary, stream, split = (sorted(n for e in everyone for n in e[s]) for s in sources)
assert ordinary == split == list(range(16)) and stream == sorted(split * world_size)
assert seen["ordinary, shuffle=False"] != sorted(seen["ordinary, shuffle=False"])

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    size = (7, 2 + 0.9 * world_size)
    fig, axes = plt.subplots(3, figsize=size, sharex=True, layout="constrained")
    for ax, name in zip(axes, sources, strict=True):
        for r, theirs in enumerate(everyone):
            for place, number in enumerate(theirs[name], 1):
                ax.barh(r, 0.9, left=number - 0.45, color=COLOURS[r], alpha=0.5)
                ax.text(number, r, place, ha="center", va="center", size=9)
        ax.set_title(name, loc="left", size=10)
        ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
        ax.set(xticks=range(16), xlim=(-0.6, 15.6), ylim=(world_size - 0.5, -0.5))
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
    ax.set_xlabel("row of the data (the number in a box is its turn in the epoch)")
    fig.set_label(
        "Which rank trained on which row. An ordinary data set is shuffled and split. "
        "Of a stream, every rank gets every row. Split by hand, each row has one rank."
    )
    fig.savefig("lightning_rows.png", bbox_inches="tight")

# %%
# On the plain stream every rank does the same work, so more GPUs buy nothing, and
# Lightning says nothing. :doc:`../data/streaming` splits a stream over ranks and
# workers. A split by hand must give every rank the same number of batches, or the job
# :doc:`hangs </errors/uneven_batches>`.
#
# Notice the first case, too: the sampler that Lightning adds shuffles the training data
# *even with* ``shuffle=False``.
#
# Who starts the ranks
# --------------------
# So far ``torchrun`` did. Lightning decides from the environment variables, so run a
# small script with other ones. It asks for two devices, on the CPU.
#
# .. literalinclude:: lightning_job.py
#    :caption: lightning_job.py


# sphinx_gallery_fold = "The helpers that run the script"
def python(variables: dict[str, str]) -> subprocess.Popen:
    """Start the script with these variables, and without those of this launch."""
    launchers = r"(\w+_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_|SLURM_"
    env = {k: v for k, v in os.environ.items() if not re.match(launchers, k)}
    output: dict = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, str(HERE / "lightning_job.py")]
    return subprocess.Popen(command, env=env | variables, text=True, **output)


def report_of(job: subprocess.Popen) -> str:
    output, _ = job.communicate()
    if job.returncode:
        raise RuntimeError(output)
    print(report := "\n".join(sorted(re.findall(r"> ((?:process|rank) .*)", output))))
    return report


# %%
# Start it twice: as plain ``python lightning_job.py``, and as the task of a Slurm job
# that asks for two GPUs and says nothing of tasks, so that it gets one. No Slurm runs
# here, only `its variables <https://slurm.schedmd.com/sbatch.html>`_ are set.

ONE_TASK = {"SLURM_NTASKS": "1", "SLURM_NNODES": "1"}
ONE_TASK |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
if rank == 0:
    plain, under_slurm = python({}), python(ONE_TASK | {"MASTER_PORT": "0"})
    report = report_of(plain)
    first = re.findall(r"rank 0 of 2 is process (\d+)", report)[0]
    assert report.count("before the Trainer") == 2 and f"child of {first}," in report

# %%
# That was the plain one. In ``fit``, the process became rank 0 and started *the whole
# script again* as rank 1. So all that stands before the ``Trainer`` runs on every rank,
# as under ``torchrun``. A download, or a folder named after the time, happens twice.
#
# Under Slurm: one task for each device
# -------------------------------------
# When Lightning finds Slurm's variables it starts nothing, and takes each of ``srun``'s
# tasks for a rank. See what became of the job with one task.

if rank == 0:
    report = report_of(under_slurm)
    assert "rank 0 of 1" in report and "saw 8 of 16" in report
dist.barrier()

# %%
# It succeeds, on one rank and on **half of each epoch's data**: the world size comes
# from Slurm, but the sampler still splits by ``devices``. The fix is
# ``#SBATCH --ntasks-per-node``, with the same number as ``devices``. Let this page's
# ranks play the tasks of such a job.

per_node = int(os.environ["LOCAL_WORLD_SIZE"])
tasks = {"NTASKS": world_size, "NTASKS_PER_NODE": per_node, "PROCID": rank}
tasks |= {"NODEID": rank // per_node, "LOCALID": rank % per_node}
with mock.patch.dict(os.environ, {f"SLURM_{k}": str(v) for k, v in tasks.items()}):
    os.environ.pop("TORCHELASTIC_RUN_ID", None)  # Lightning looks for torchrun first
    trial, job = Lesson(), make_trainer(1)
    job.fit(trial, DataLoader(few, batch_size=4))
    found = type(job.strategy.cluster_environment).__name__
    print(f"{found}: rank {job.global_rank} of {job.world_size} saw", *trial.seen)
    assert found == "SLURMEnvironment" and len(trial.seen) * job.world_size == 16

# %%
# Now every row has a rank. Once that option is given, Lightning also :doc:`stops if it
# differs </errors/lightning_launcher>` from ``devices``. This is the opposite of
# ``torchrun`` under Slurm, which wants :doc:`one task a machine <../launch/slurm>`.
#
# On GPUs and on several machines
# -------------------------------
# The file stays as it is, since it reads ``accelerator``, ``devices`` and ``num_nodes``
# from the launch. A script that does so is also ready for :doc:`rankbyrank check
# <../debugging/check>`, which runs it on two ranks and on one.
#
# Recap
# -----
# - The ``Trainer`` adds DDP, a sampler and ``set_epoch``. The batch size is per rank.
# - It does not split an ``IterableDataset``, and syncs a metric only with
#   ``sync_dist``.
# - Under ``python`` it starts the ranks itself. Under ``torchrun`` or ``srun`` it
#   starts none, so give Slurm as many tasks a node as ``devices``.
#
# **Exercise.** Validate on the first five rows alone. Is the synced loss still that of
# one process? Count the rows that the ranks saw.

# sphinx_gallery_fold = "Answer"
# No. The sampler repeats rows until the ranks' shares are equal, and sync_dist counts
# the repeats. The tutorial on evaluation counts each row once.
lesson.seen.clear()
five = DataLoader(TensorDataset(*dataset[:5]))
(logged,) = trainer.validate(lesson, five, verbose=False)
exact = loss_on(reference, data[:5]).item()
print(f"I saw rows {lesson.seen}; synced {logged['synced']:.4f}, exact {exact:.4f}")
assert len(lesson.seen) * world_size > 5 and abs(logged["synced"] - exact) > 1e-3

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`deepspeed` leaves the loop to you, and takes over the optimizer step.
