"""
Stream data to ranks, and resume mid-epoch
==========================================

Two ranks with two loader workers each read a folder of files as a stream, train on
every row exactly once, and carry on from the middle of an epoch.

An :class:`~torch.utils.data.IterableDataset` takes no sampler, so splitting it, ending
the epoch together and resuming are all yours to do. Read :doc:`../data_parallel/ddp`
and :doc:`../data_parallel/batch_size` first.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_packages = ["torchdata"]
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "distance", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import io
import itertools
import os
import random
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 2 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4)  # one rank would have nobody to share the files with
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%

# sphinx_gallery_fold = "The model, and nine text files of different sizes"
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


def distance(a: nn.Module, b: nn.Module) -> float:
    """The largest difference between two models' weights."""
    gap = parameters_to_vector(a.parameters()) - parameters_to_vector(b.parameters())
    return gap.abs().max().item()


text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")

folder = tempfile.TemporaryDirectory()
FILES = [Path(folder.name, f"part-{number}.txt") for number in range(9)]
sentences = iter(text.split(b". "))
for file, lines in zip(FILES, (4, 2, 2, 2, 4, 2, 2, 3, 3), strict=True):
    file.write_bytes(b"".join(next(sentences) + b".\n" for _ in range(lines)))

# %%
# Pack documents into rows
# ------------------------
# Each line of a file is a document, and the model wants rows of one length. Giving each
# document rows of its own would fill the last of them with padding. *Packing* joins the
# documents, each with its newline as a separator, and cuts wherever a row is full.
#
# Pack each file on its own. Then the rows do not depend on who reads the file, and a
# row has a name that lasts: its file, and its number in that file.

ROW, PAD = CONTEXT + 1, -100  # padding is no token's id


def pack(file: Path) -> Iterator[torch.Tensor]:
    waiting: list[int] = []
    with file.open("rb") as documents:
        for document in documents:
            waiting += list(document)  # a tokenizer would go here
            while len(waiting) >= ROW:
                yield torch.tensor(waiting[:ROW])
                del waiting[:ROW]
    if waiting:
        yield torch.tensor(waiting + [PAD] * (ROW - len(waiting)))


# The reference: every row by its name, as one process reads them.
ROWS = {(f, n): row for f, file in enumerate(FILES) for n, row in enumerate(pack(file))}
packed, whole = torch.cat(list(ROWS.values())), b"".join(map(Path.read_bytes, FILES))
assert bytes(packed[packed != PAD].tolist()) == whole, "packing loses no token"
unpacked = sum(-len(line) % ROW for line in whole.splitlines(keepends=True))
print(f"{len(ROWS)} rows; padding {(packed == PAD).sum()} tokens, unpacked {unpacked}")

# %%
# Split by rank, then by worker
# -----------------------------
# Every rank has a copy of the dataset, and so does every loader worker of every rank.
# Each copy must pick its own files. All ranks shuffle the list with the same seed, so
# their picks do not overlap.
#
# ``done`` counts the rows handed out from each file. It is the whole position in the
# stream, so it is also the state to save.

from torch.utils.data import IterableDataset, get_worker_info


class Stream(IterableDataset):
    """One epoch of one rank's rows, each with its name. Make a new one each epoch."""

    def __init__(self, epoch: int, rank: int, ranks: int) -> None:
        order = random.Random(epoch).sample(range(len(FILES)), len(FILES))
        self.files, self.done = order[rank::ranks], [0] * len(FILES)

    def my_files(self) -> list[int]:
        worker = get_worker_info()  # None in a loader without workers
        return self.files[worker.id :: worker.num_workers] if worker else self.files

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for f in self.my_files():
            for row in itertools.islice(pack(FILES[f]), self.done[f], None):
                self.done[f] += 1
                yield row, torch.tensor([f, self.done[f] - 1])

    def state_dict(self) -> dict[str, list[int]]:
        return {"done": list(self.done)}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        self.done = list(state["done"])


# %%
# The loader is torchdata's ``StatefulDataLoader``: a ``DataLoader`` that can also save
# its place. To audit an epoch, collect the names of the rows that all ranks were given.

from torchdata.stateful_dataloader import StatefulDataLoader

warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata calls it
BATCH = 8


def load(stream: Stream, workers: int = 2) -> StatefulDataLoader:
    # A worker that is not forked would run this whole file again.
    start = "fork" if workers else None
    return StatefulDataLoader(
        stream, BATCH, num_workers=workers, multiprocessing_context=start
    )


def names_in(batches: Iterable) -> list[tuple[int, int]]:
    return [(f, n) for _, names in batches for f, n in names.tolist()]


def from_all(mine: list) -> list:
    lists: list = [None] * world_size
    dist.all_gather_object(lists, mine)
    return [item for one in lists for item in one]


def audit(label: str, names: list[tuple[int, int]]) -> tuple[int, int]:
    lost, repeated = len(ROWS.keys() - names), len(names) - len(set(names))
    print(f"{label}: {lost} rows lost, {repeated} repeated")
    return lost, repeated


epoch = list(load(Stream(0, rank, world_size)))
print(f"{len(epoch)} batches, from files {sorted({f for f, _ in names_in(epoch)})}")
assert audit("all ranks", from_all(names_in(epoch))) == (0, 0)

# %%
# A mistake: splitting by rank alone
# ----------------------------------
# This dataset is right with ``num_workers=0``. With two workers, both read all of the
# rank's files. Nothing fails: every batch comes twice in a row.


class ByRankAlone(Stream):
    def my_files(self) -> list[int]:
        return self.files


twice = list(load(ByRankAlone(0, rank, world_size)))
assert audit("by rank alone", from_all(names_in(twice))) == (0, len(ROWS))
assert twice[0][0].equal(twice[1][0])

# %%
# Ranks run dry at different times
# --------------------------------
# The ranks got different numbers of batches, because their files differ in size. In a
# plain loop, the rank with more calls ``backward()`` alone, and
# :doc:`hangs there </errors/uneven_batches>`. Stopping at the first empty rank would
# drop the others' remaining rows.
#
# So let a rank that has run dry go on with a row of padding, which has no loss. One
# all-reduce counts the step's targets and rows on all ranks. The first count is the
# right divisor for the loss. When the second is zero, all ranks stop together.

from torch.nn.parallel import DistributedDataParallel


def summed_loss(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    logits = model(rows[:, :-1].clamp(min=0)).flatten(0, 1)
    targets = rows[:, 1:].flatten()
    return F.cross_entropy(logits, targets, ignore_index=PAD, reduction="sum")


torch.manual_seed(0)
model = TinyLM().to(device)
reference, ddp = copy.deepcopy(model), DistributedDataParallel(model)
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
batches, steps = iter(load(Stream(0, rank, world_size))), []
while True:
    rows, names = next(batches, (torch.full((1, ROW), PAD), torch.empty(0, 2)))
    rows = rows.to(device)
    counts = torch.stack([(rows[:, 1:] != PAD).sum(), (rows[:, 0] != PAD).sum()])
    dist.all_reduce(counts)
    targets, rows_left = counts.tolist()
    if rows_left == 0:
        break
    optimizer.zero_grad()
    (summed_loss(ddp, rows) * world_size / max(targets, 1)).backward()
    optimizer.step()
    steps.append(names_in([(rows, names)]))
print(f"{len(steps)} steps, with this many of my rows: {[len(s) for s in steps]}")

# %%
# Check it against one process
# ----------------------------
# One process takes each step's rows of all ranks, by name, as one batch.

by_rank = from_all([steps])
optimizer, losses = torch.optim.SGD(reference.parameters(), lr=0.1), []
for shares in zip(*by_rank, strict=True):
    rows = torch.stack([ROWS[name] for share in shares for name in share]).to(device)
    loss = summed_loss(reference, rows) / (rows[:, 1:] != PAD).sum().clamp(min=1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f};", end=" ")
print(f"the weights differ from one process's by {distance(model, reference):.1e}")
torch.testing.assert_close(model.state_dict(), reference.state_dict())
assert audit("trained on", from_all([name for s in steps for name in s])) == (0, 0)
assert losses[-1] < losses[0] and any([] in own for own in by_rank)

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(7, 0.9 + 0.7 * world_size))
    for r, own in enumerate(by_rank):
        for step, share in enumerate(own):
            ax.bar(step, 0.8, 0.9, r - 0.4, color="none", edgecolor="#777777", lw=0.5)
            height = 0.8 * len(share) / BATCH
            ax.bar(step, height, 0.9, r + 0.4 - height, color=COLOURS[r], alpha=0.6)
            ax.text(step, r, str(len(share)), ha="center", va="center")
    ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
    ax.set(xlabel="step", title="Rows in each step", ylim=(world_size - 0.5, -0.5))
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.spines[["top", "right", "left"]].set_visible(False)
    fig.set_label(
        "The rows that each rank trains on in each step. A rank that has run dry has "
        "none, and still takes part in the steps that remain."
    )
    fig.savefig("stream_steps.png", bbox_inches="tight")

# %%
# Each worker ends on a short batch, and the last steps lack a rank, so they have fewer
# tokens than the rest. The sizes of the files decide how many such steps there are.
#
# Resume in the middle of an epoch
# --------------------------------
# Workers read ahead, so their own position is past what the loop has trained on.
# ``StatefulDataLoader`` keeps the state that each worker had at the last batch that you
# took. Each rank saves its own: in a distributed checkpoint,
# :doc:`under a key with the rank in it </errors/one_copy_of_state>`.


def resumed(state: dict) -> list:
    torch.save(state, file := io.BytesIO())  # stands for the rank's checkpoint
    loader = load(Stream(0, rank, world_size))
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return list(loader)


loader = load(Stream(0, rank, world_size))
batches = iter(loader)
before, state = [next(batches), next(batches)], loader.state_dict()
after = resumed(state)
torch.testing.assert_close(before + after, epoch)
print(f"{len(before)} batches, then {len(after)}: the unbroken epoch's, in its order")

# %%
# A dry rank is a trap. The loader takes a state that was saved after its last batch for
# the end of an epoch, and starts again. If a checkpoint can fall among an epoch's last
# steps, resume from the counts of the next section.

list(batches)
print(
    f"resumed after running dry: {len(again := resumed(loader.state_dict()))} batches"
)
assert len(again) == len(epoch)

# %%
# On another number of ranks
# --------------------------
# That state describes one rank's workers, and knows nothing of the others' files. Play
# a job that stops when its last rank is dry. It comes back with a single rank, which
# loads what rank 0 saved.

before = epoch if rank == world_size - 1 else before
trained = from_all(names_in(before))
loader = load(Stream(0, rank=0, ranks=1))
loader.load_state_dict(from_all([state])[0])
assert audit("from rank 0's state", trained + names_in(loader))[1] > 0

# %%
# It loads without complaint, and repeats rows. A position that fits any number of ranks
# has to describe the data, not the readers. So count in the training loop how many rows
# of each file were used, add up the ranks' counts, and start every stream from those.


def advance(start: list[int], names: list[tuple[int, int]]) -> list[int]:
    """Where all ranks stand, from where this run started and this rank's rows since."""
    used = Counter(f for f, _ in names)
    counts = torch.tensor([used[f] for f in range(len(FILES))], device=device)
    dist.all_reduce(counts)
    return (torch.tensor(start) + counts.cpu()).tolist()


def rest(done: list[int], rank: int, ranks: int) -> list[tuple[int, int]]:
    stream = Stream(0, rank, ranks)
    stream.load_state_dict({"done": done})
    return names_in(load(stream))


done = advance([0] * len(FILES), names_in(before))
print("rows used from each file:", done)
assert audit("from the counts", trained + rest(done, rank=0, ranks=1)) == (0, 0)

more = rest(done, rank, world_size)[:BATCH]  # or resume, take a step, and stop again
done, trained = advance(done, more), trained + from_all(more)
assert audit("resumed twice", trained + rest(done, rank=0, ranks=1)) == (0, 0)

# %%
# No row is lost or repeated. The rest of the epoch comes in other batches than it would
# have, so the weights are no longer those of the unbroken run.
#
# Recap
# -----
# - Split the files by rank and by worker, and audit one epoch by the rows' names.
# - Let an all-reduce decide when the epoch ends, and give a dry rank padding.
# - ``StatefulDataLoader`` resumes exactly, with the same ranks and workers, until a
#   rank is dry. For all other cases, save how far each file has been used.
#
# **Exercise.** Resume from ``done`` on this job's ranks, but with no workers.

# sphinx_gallery_fold = "Answer"
# The counts do not depend on the workers either, and the dry rank stays dry.
stream = Stream(0, rank, world_size)
stream.load_state_dict({"done": done})
assert audit("no workers", trained + from_all(names_in(load(stream, 0)))) == (0, 0)

# %%
# Put your own solution above this last cell, which ends the job.

del loader, batches  # ends their workers
folder.cleanup()
dist.destroy_process_group()

# %%
# Next, :doc:`../launch/torchrun` starts such jobs. :doc:`../operations/checkpoints`
# saves the model and the optimizer beside the loader's state.
