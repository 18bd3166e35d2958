"""
Evaluate exactly when the data does not divide
==============================================

Four ranks score 101 samples and get one process's metrics and predictions, in the same
order, with no sample lost or counted twice.

``DistributedSampler`` repeats samples to make the ranks even, which bends a metric.
Split the test set without it, all-reduce sums and counts, and divide once. Read
:doc:`ddp` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
from collections import Counter
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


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

SUPPORTED_RANKS = (2, 4)  # one rank has nothing to be uneven with
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# A model to evaluate
# -------------------
# The model of :doc:`ddp` has a short run with DDP. The test set has 101 rows: a prime
# number, so that the ranks cannot share it out evenly.

# sphinx_gallery_fold = "The model and data from the DDP tutorial, and its training"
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


TRAIN, TEST = 256, 101
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: (TRAIN + TEST) * (CONTEXT + 1)])).view(-1, CONTEXT + 1)
train_set, test_set = data.split([TRAIN, TEST])


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def step(model: nn.Module, sgd: torch.optim.SGD, rows: torch.Tensor) -> None:
    sgd.zero_grad()
    loss_on(model, rows).backward()
    sgd.step()


torch.manual_seed(0)
initial = TinyLM().to(device)
ddp = DistributedDataParallel(model := copy.deepcopy(initial))
sgd = torch.optim.SGD(ddp.parameters(), lr=0.3)
for rows in train_set.split(32) * 3:
    step(ddp, sgd, rows.chunk(world_size)[rank])

# %%
# The reference: one process
# --------------------------
# ``score`` gives each row its loss and its guess at each next character. First make
# sure that all ranks score the *same* model. DDP keeps the weights equal, but after a
# step each rank has *buffers* of its own, such as BatchNorm's running statistics.


@torch.no_grad()
def score(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    losses = F.cross_entropy(logits.transpose(1, 2), rows[:, 1:], reduction="none")
    return losses.mean(dim=1), logits.argmax(dim=-1)


for buffer in model.buffers():
    dist.broadcast(buffer, src=0)
model.eval()
true_losses, true_guesses = score(test_set)
true_loss = true_losses.mean().item()
true_hits = (true_guesses.cpu() == test_set[:, 1:]).sum().item()
print(f"loss {true_loss:.5f}, {true_hits} of {true_guesses.numel()} characters right")
assert true_loss < 0.8 * loss_on(initial, test_set), "the model must have learnt"

# %%
# A mistake: evaluating as you train
# ----------------------------------
# :class:`~torch.utils.data.distributed.DistributedSampler` *pads* a set that does not
# divide: it starts again from the first sample.

padded = DistributedSampler(test_set, shuffle=False)
print(f"{len(padded)} rows, ending with {list(padded)[-4:]}")

# %%

# sphinx_gallery_fold = "Plotting code"
dealt: list = [None] * world_size
dist.all_gather_object(dealt, list(padded))
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(7, 0.8 + 0.5 * world_size))
    for r, indices in enumerate(dealt):
        twice = [i for i in indices if sum(d.count(i) for d in dealt) > 1]
        for column, i in enumerate([*indices[:4], "...", *indices[-4:]]):
            if i != "...":
                ax.barh(r, 0.92, left=column, color=COLOURS[r], alpha=0.45)
            if i in twice:
                ax.barh(r, 0.92, left=column, fill=False, linewidth=2.5)
            ax.text(column + 0.46, r, i, ha="center", va="center", size=13)
    ax.set(title="Rows that each rank scores; framed rows count twice", xticks=[])
    ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
    ax.set(frame_on=False, xlim=(-0.1, 9), ylim=(world_size - 0.5, -0.5))
    ax.tick_params(length=0)
    fig.set_label(
        "The row numbers that the sampler deals to each rank. Rank 0 ends with row "
        "100. The other ranks end with repeats of the first rows."
    )
    fig.savefig("evaluation_padding.png", bbox_inches="tight")

# %%
# The sampler's ``drop_last=True`` leaves rows out instead. And a mean of the batches'
# means gives a short last batch the weight of a full one. All three look plausible.


def batch_losses(sampler: DistributedSampler) -> list[torch.Tensor]:
    return [score(rows)[0] for rows in DataLoader(test_set, 5, sampler=sampler)]


dropped = DistributedSampler(test_set, shuffle=False, drop_last=True)
wrong = {
    "padded": torch.cat(batch_losses(padded)).mean(),
    "drop_last": torch.cat(batch_losses(dropped)).mean(),
    "mean of means": torch.stack([b.mean() for b in batch_losses(padded)]).mean(),
}
for name, value in wrong.items():
    dist.all_reduce(value.div_(world_size))
    print(f"{name:13} loss {value:.5f}, off by {value - true_loss:+.5f}")
    assert abs(value - true_loss) > 2e-5

counted_twice = true_losses[: -TEST % world_size]  # which explains the first error
predicted = torch.cat([true_losses, counted_twice]).mean()
torch.testing.assert_close(wrong["padded"], predicted, rtol=0, atol=1e-5)

# %%
# Exact metrics: add up, then divide once
# ---------------------------------------
# Evaluation has no gradients to average, so the ranks need not keep in step. A
# ``range`` will do as a sampler. Keep *sums and counts*, in float64 so that large
# counts stay exact, and add them up with one :term:`all-reduce` after the loop.

mine = range(rank, TEST, world_size)
loader = DataLoader(test_set, batch_size=5, sampler=mine)

totals = torch.zeros(3, dtype=torch.float64, device=device)
for rows in loader:
    losses, guesses = score(rows)
    totals[0] += len(rows)
    totals[1] += losses.sum()
    totals[2] += (guesses == rows[:, 1:].to(device)).sum()
print(f"my share: {len(mine)} rows in {len(loader)} batches")

dist.all_reduce(totals)
count, loss_sum, hits = totals.tolist()
print(f"together: {count:.0f} rows, loss {loss_sum / count:.5f}, {hits:.0f} right")

assert (count, hits) == (TEST, true_hits)
torch.testing.assert_close(loss_sum / count, true_loss, rtol=0, atol=1e-5)

# %%
# Rank 0 ran one batch more than the others. That is safe only because ``score`` calls
# ``model``: :doc:`the wrapper can communicate </errors/validation_on_rank_0>`.
#
# Predictions in order
# --------------------
# Some results are not sums, such as a file of predictions. Collect them in one place.
#
# Send each result with its index
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# Choose this for text, and for results of varying length.
# :func:`torch.distributed.all_gather_object` returns them rank by rank, which is not
# the order of the test set, so send each one's row number along.

my_guesses = [guess for rows in loader for guess in score(rows)[1].tolist()]
parts: list = [None] * world_size
dist.all_gather_object(parts, dict(zip(mine, my_guesses, strict=True)))

by_row = {row: guess for part in parts for row, guess in part.items()}
print(f"rows arrive as {list(by_row)[:4]}...")
assert [by_row[row] for row in range(TEST)] == true_guesses.tolist()

# %%
# Pad, gather, and cut
# ~~~~~~~~~~~~~~~~~~~~
# Choose this for large tensors, and under :term:`FSDP`, where all ranks must run the
# same number of batches. With ``shuffle=False``, the figure above reads in order column
# by column, and ends with the repeats. So interleave the results, and cut those off.

guesses = torch.cat([score(b)[1] for b in DataLoader(test_set, 5, sampler=padded)])
gathered = [torch.empty_like(guesses) for _ in range(world_size)]
dist.all_gather(gathered, guesses)
interleaved = torch.stack(gathered, dim=1).flatten(0, 1)
print(f"gathered {len(interleaved)} rows, keeping the first {TEST}")

torch.testing.assert_close(interleaved[:TEST], true_guesses)

# %%
# Training on uneven inputs
# -------------------------
# When each rank :doc:`streams its own files <../data/streaming>`, some run out before
# others. A ``backward()`` that not all join :doc:`hangs </errors/uneven_batches>`.
#
# Stop with the shortest
# ~~~~~~~~~~~~~~~~~~~~~~
# The plainest fix is to ask before each step whether *every* rank still has a batch.

LENGTHS = [7, 4, 6, 4][:world_size]
shares = train_set.chunk(world_size)
streams = [share.split(8)[:n] for share, n in zip(shares, LENGTHS, strict=True)]
batches = streams[rank]

ddp = DistributedDataParallel(copy.deepcopy(initial))
sgd = torch.optim.SGD(ddp.parameters(), lr=0.1)
stream, steps = iter(batches), 0
while True:
    rows = next(stream, None)
    go_on = torch.tensor(int(rows is not None), device=device)
    dist.all_reduce(go_on, op=dist.ReduceOp.MIN)
    if not go_on:
        break
    step(ddp, sgd, rows)
    steps += 1

print(f"used {steps} of my {len(batches)} batches")
assert steps == min(LENGTHS)

# %%
# Use every batch with ``Join``
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# Inside :class:`~torch.distributed.algorithms.Join`, a rank that has run out answers
# the others' all-reduces with zeros. At the end, a rank that finished last sends its
# weights to the rest. The folded cell is the reference for the loop further down.

# sphinx_gallery_fold = "The reference for two uneven epochs"
reference = copy.deepcopy(initial)
sgd = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
for index in list(range(max(LENGTHS))) * 2:
    sgd.zero_grad()
    for theirs in streams:
        if index < len(theirs):
            (loss_on(reference, theirs[index]) / world_size).backward()
    sgd.step()

# %%
# A mistake: ``Join`` leaves the optimizer behind
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# A rank that finished early has missed updates to its optimizer's state, so the next
# epoch goes wrong. Copy *all* of it from a rank that took every step, here rank 0. With
# Adam, the averages are not enough: it also counts steps, in a tensor on the CPU.

for repair in (False, True):
    ddp = DistributedDataParallel(copy.deepcopy(initial))
    sgd = torch.optim.SGD(ddp.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        with Join([ddp]):
            for rows in batches:
                step(ddp, sgd, rows)
        for state in sgd.state.values() if repair else []:
            for value in state.values():
                dist.broadcast(sent := value.to(device), src=0)
                value.copy_(sent)
    pairs = zip(ddp.parameters(), reference.parameters(), strict=True)
    gap = max((p - q).abs().max().item() for p, q in pairs)
    print(f"state copied: {repair!s:5}  weights off by {gap:.1e}")
    assert gap < 1e-5 if repair else gap > 1e-3

# %%
# Without the copy the ranks still agree with *each other*, because ``Join`` overwrites
# their weights. Only the reference shows the damage. ``Join`` also answers only DDP's
# collectives, not yours or FSDP's. So stop with the shortest if you can.
#
# On GPUs and on several machines
# -------------------------------
# The file stays as it is. ``totals`` is made on ``device`` because NCCL :doc:`takes
# only GPU tensors </errors/cpu_tensor_on_nccl>`.
#
# Recap
# -----
# - Split the test set without padding, all-reduce sums and counts, and divide once.
# - For predictions, send the indices along, or pad, interleave and cut.
# - With uneven training data, stop with the shortest rank, or use ``Join`` and look
#   after the optimizer's state.
#
# **Exercise.** You evaluate 1,000 samples on 64 ranks with ``DistributedSampler``. How
# many are counted twice? If the model gets just those wrong, what accuracy do you
# report, and what is the true one?

# sphinx_gallery_fold = "Answer"
# The sampler pads to a multiple of 64. Given a size and a rank, it needs no job.
seen = Counter(i for r in range(64) for i in DistributedSampler(range(1000), 64, r))
extra = sum(times == 2 for times in seen.values())
reported, true = (1000 - extra) / seen.total(), (1000 - extra) / 1000
print(f"{extra} count twice: you report {reported:.1%}, and the truth is {true:.1%}")
assert (extra, seen.total()) == (24, 1024)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`across_ranks` trains with a loss that needs the other ranks' rows.
