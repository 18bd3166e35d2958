"""
Train on several ranks with DDP
===============================

Four ranks each train on a quarter of every batch, and end with the same weights as one
process that sees all of it.

The change to your script comes first. The rest shows why ``DistributedDataParallel``
(DDP) works, proves that it does, and counts what it sends.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "distance", "COLOURS"]

# %%
# The whole change
# ----------------
# This page runs one training loop twice: in one process, and with DDP. Here is the
# difference between the two.
#
# .. literalinclude:: /_includes/ddp.diff
#     :language: diff
#     :class: rbr-companion
#
# Start it with ``torchrun --standalone --nproc-per-node 4 ddp.py``, not ``python``.
# ``--nproc-per-node`` is the number of copies of the script to start on this machine:
# **one for each GPU**. Each copy is a :term:`rank`, and ``world_size`` is their number.
# ``--standalone`` says that there is no other machine.
#
# ``connect()`` picks this rank's GPU, or the CPU if there are too few, and joins the
# other ranks. Copy it from the folded cell; :doc:`../basics/ranks` explains it.

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler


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

SUPPORTED_RANKS = (1, 2, 4, 8)  # the batch must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# A model and some text
# ---------------------
# A small transformer predicts the next character of a text that ships with Python. It
# has no distributed code. Later tutorials split this same model in other ways.

# sphinx_gallery_fold = "The model, its data and its loss"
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
# The reference: one process
# --------------------------
# Each rank first runs the plain loop alone, to have the answer to compare with. It uses
# SGD on purpose: Adam rescales gradients, and would hide a mistake in their size.

model = copy.deepcopy(initial)
sampler = RandomSampler(data, generator=torch.Generator())
loader = DataLoader(data, batch_size=BATCH, sampler=sampler)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
losses = []
for epoch in range(EPOCHS):
    sampler.generator.manual_seed(epoch)
    for rows in loader:
        loss = loss_on(model, rows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

reference, reference_losses = model, losses
assert losses[-1] < 0.75 * losses[0], "the model must learn"

# %%
# Average the gradients by hand
# -----------------------------
# In :term:`data parallelism`, every rank holds the whole model and takes a share of
# each batch. With shares of equal size, the batch's gradient is the mean of the ranks'
# gradients. An :term:`all-reduce` adds them up, and a division makes that the mean.
# Watch a single number: the gradient of the output bias for the letter "e".

E, my_rows = ord("e"), data[:BATCH].chunk(world_size)[rank]
whole, share = copy.deepcopy(initial), copy.deepcopy(initial)
loss_on(whole, data[:BATCH]).backward()
loss_on(share, my_rows).backward()
print(f"mine: {share.head.bias.grad[E]:+.4f}", end="   ")

for ours, theirs in zip(share.parameters(), whole.parameters(), strict=True):
    dist.all_reduce(ours.grad)
    ours.grad /= world_size
    torch.testing.assert_close(ours.grad, theirs.grad)
print(f"averaged: {share.head.bias.grad[E]:+.4f}", end="   ")
print(f"whole batch: {whole.head.bias.grad[E]:+.4f}")

# %%
# Ranks that start from the same weights and apply the same gradients stay the same, so
# weights never need to be sent again. That is the whole algorithm.
#
# Let DDP do it
# -------------
# :class:`~torch.nn.parallel.DistributedDataParallel` does both. When you create it, it
# copies rank 0's weights to all ranks, which shows if each has another seed.

torch.manual_seed(rank)
model = TinyLM().to(device)
before = model.head.weight[E, 0].item()
DistributedDataParallel(model)
after = model.head.weight[E, 0].item()
print(f"one weight: {before:+.4f} before wrapping, {after:+.4f} after")

torch.testing.assert_close(model.state_dict(), initial.state_dict())

# %%
# And it averages the gradients in each ``backward()``, provided that you call the
# wrapper and :doc:`not the model inside it </errors/ranks_drift>`.
#
# DDP does not touch your data.
# :class:`~torch.utils.data.distributed.DistributedSampler` shuffles in the same way on
# all ranks, and deals the rows out like cards. The loader's ``batch_size`` is *per
# rank*, so divide it to keep the reference's batch.

model = copy.deepcopy(initial)
ddp = DistributedDataParallel(model)
sampler = DistributedSampler(data, shuffle=True, seed=0)
loader = DataLoader(data, batch_size=BATCH // world_size, sampler=sampler)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
losses = []
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for rows in loader:
        loss = loss_on(ddp, rows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

# %%
# Check it against one process
# ----------------------------
# The losses differ, because each is that of one rank's rows. Their mean should be the
# reference's loss at every step, and every rank should have the reference's weights.

mine = torch.tensor(losses, device=device)
all_losses = [torch.empty_like(mine) for _ in range(world_size)]
dist.all_gather(all_losses, mine)
mean_losses = torch.stack(all_losses).mean(dim=0).cpu()

torch.testing.assert_close(mean_losses, torch.tensor(reference_losses))
torch.testing.assert_close(model.state_dict(), reference.state_dict())
print(f"training moved the weights by up to {distance(model, initial):.1e}")
print(f"they differ from one process's by   {distance(model, reference):.1e}")

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(7, 3.4))
    for r, curve in enumerate(all_losses):
        ax.plot(curve.cpu(), color=COLOURS[r], linewidth=1, label=f"rank {r}")
    ax.plot(reference_losses, color="black", linewidth=2, label="one process")
    ax.plot(mean_losses, "o", color="black", mfc="white", label="mean of the ranks")
    ax.set(xlabel="step", ylabel="loss")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(ncols=2, frameon=False)
    fig.set_label(
        "Loss by step. Each rank's curve wanders around the one-process curve, "
        "and the mean of the ranks lies exactly on it."
    )
    fig.savefig("ddp_loss.png", bbox_inches="tight")

# %%
# What is left is rounding: the ranks add up the same numbers in another order.
# :doc:`../debugging/check` makes this comparison for a script of your own.
#
# What it costs: buckets and overlap
# ----------------------------------
# The loop by hand made one all-reduce for each parameter, after ``backward()``. DDP
# packs gradients into :term:`buckets <bucket>`, and sends each as soon as it is full.
# A *communication hook* lets you watch, with tiny buckets in place of the usual 25 MiB.
# Expect four bytes for each float32 parameter, whatever the batch size.

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

inner = copy.deepcopy(initial)
watched = DistributedDataParallel(inner, bucket_cap_mb=0.03)
sent: list[tuple[int, int]] = []


def watch(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    ready = sum(p.grad is not None for p in inner.parameters())
    sent.append((bucket.buffer().nbytes, ready))
    return allreduce_hook(None, bucket)


watched.register_comm_hook(None, watch)

for _ in range(2):  # DDP lays its buckets out anew after the first step
    sent.clear()
    watched.zero_grad()
    loss_on(watched, my_rows).backward()

sizes = [4 * p.numel() for p in inner.parameters()]
for size, ready in sent:
    print(f"{size:6,} bytes, sent when {ready} of {len(sizes)} gradients were ready")
counted = sum(size for size, _ in sent)
print(f"predicted {sum(sizes):,} bytes, counted {counted:,}")

assert counted == sum(sizes)
assert 1 < len(sent) < len(sizes), "fewer calls than by hand"
assert sent[0][1] < len(sizes), "the first bucket leaves before backward ends"

# %%
# The first bucket travels while the other gradients are still being computed. Only the
# last has nothing to hide behind.
#
# A mistake: forgetting ``set_epoch``
# -----------------------------------
# Each rank computes the shuffle from the seed and the epoch, but the sampler does not
# count epochs. Unless you tell it, every epoch replays the first, with no warning.

for tell in (False, True):
    sampler, orders = DistributedSampler(data, shuffle=True, seed=0), []
    for epoch in range(EPOCHS):
        if tell:
            sampler.set_epoch(epoch)
        orders.append(tuple(sampler))
    print(f"set_epoch {tell!s:5}: epochs start with", *(order[:2] for order in orders))
    assert len(set(orders)) == (EPOCHS if tell else 1)

# %%
# On GPUs and on several machines
# -------------------------------
# The file stays as it is, and needs no :doc:`device_ids </errors/device_ids>`. Only the
# command changes for :doc:`several machines <../launch/multi_node>`. Every rank holds
# the whole model and optimizer: when those do not fit, go to
# :doc:`../fsdp/fully_shard`.
#
# Recap
# -----
# - DDP copies rank 0's weights once, and averages gradients in every backward pass.
# - Give the loader a ``DistributedSampler``, and call ``set_epoch`` every epoch.
# - ``batch_size`` is per rank. With the same total, you get the same weights as before.
#
# **Exercise.** Make a second loader, and forget to divide its ``batch_size``: pass
# ``BATCH``. How many rows does a step now use, and how many steps does an epoch take?

# sphinx_gallery_fold = "Answer"
# Every rank takes a whole batch, so a step is that many times larger and an epoch that
# many times shorter. That is a different training run from the reference's.
undivided = DataLoader(data, batch_size=BATCH, sampler=sampler)
used = torch.tensor(len(next(iter(undivided))), device=device)
dist.all_reduce(used)
print(f"{used} rows a step and {len(undivided)} steps, not {BATCH} and {len(loader)}")
assert used == BATCH * world_size and len(undivided) * world_size == len(loader)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`safe_code` covers the rest of your script, which now also runs four times.
