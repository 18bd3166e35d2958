"""
Get the batch size and the loss right
=====================================

Four ranks divide a batch, accumulate it in pieces and pad its rows to different
lengths, and still end with the weights of one process.

The :term:`global batch` is ``batch_size`` x ranks x accumulation steps: keep it, and
you keep the run. If rows have padding, also divide the summed loss by the *global*
number of targets, as the last loop does. Read
:doc:`ddp` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "distance"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
from contextlib import nullcontext
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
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
# ``batch_size`` is per rank
# --------------------------
# Suppose that you add DDP and a sampler to a script with ``batch_size=8``. Each rank
# has its own loader, so each loads 8 rows. Count the rows behind one optimizer step.

loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
rows_in_step = torch.tensor(len(next(iter(loader))), device=device)
dist.all_reduce(rows_in_step)
print(f"one process: 8 rows a step, {SAMPLES // 8} steps an epoch")
print(f"with DDP:   {rows_in_step} rows a step, {len(loader)} steps an epoch")

assert rows_in_step == 8 * world_size

# %%
# If you come from ``DataParallel``
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# The older :class:`torch.nn.DataParallel` needs GPUs, so it is not run here. By its
# documentation it *splits* each batch among them: with four, the same setting means 2
# rows on each, where DDP has 8. That documentation recommends DDP even on one machine.
#
# The global batch and the learning rate
# --------------------------------------
# You can move a run to several ranks in three ways: change nothing, divide
# ``batch_size`` by the number of ranks, or multiply the learning rate by it.


def train(net: nn.Module, batch_size: int, lr: float, ranks: int) -> list[float]:
    optimizer = torch.optim.SGD(net.parameters(), lr=lr)
    curve = []
    for part in data.split(64) * 2:  # two epochs
        for batch in part.split(batch_size * ranks):
            optimizer.zero_grad()
            loss_on(net, batch.chunk(ranks)[rank % ranks]).backward()
            optimizer.step()
        with torch.no_grad():
            curve.append(loss_on(net, data[::8].clone()).item())
    return curve


def wrapped() -> DistributedDataParallel:
    return DistributedDataParallel(copy.deepcopy(initial))


LR = 0.04
reference = copy.deepcopy(initial)
curves = {"one process": train(reference, batch_size=8, lr=LR, ranks=1)}
choices = {
    "change nothing": (8, LR),
    "divide batch_size": (8 // world_size, LR),
    "multiply lr": (8, LR * world_size),
}
gaps = {}
for name, (batch_size, lr) in choices.items():
    ddp = wrapped()
    curves[name] = train(ddp, batch_size, lr, ranks=world_size)
    gaps[name] = distance(ddp, reference)
    print(f"{name:<17}  loss {curves[name][-1]:.3f}, weights off by {gaps[name]:.1e}")

assert gaps["divide batch_size"] < 1e-5 < gaps["multiply lr"] < gaps["change nothing"]

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    fig, ax = plt.subplots(figsize=(7, 3.4))
    styles: dict[str, dict] = {  # no colours: on this site a colour means a rank
        "one process": {"color": "black", "linewidth": 2},
        "change nothing": {"color": "#666666", "linestyle": ":", "marker": "s"},
        "divide batch_size": {"color": "k", "ls": "", "marker": "o", "mfc": "white"},
        "multiply lr": {"color": "#666666", "linestyle": "--", "marker": "^"},
    }
    for name, curve in curves.items():
        seen = range(64, 64 * len(curve) + 1, 64)
        ax.plot(seen, curve, label=name, **styles[name])
    ax.set(xlabel="rows seen, by all ranks together", ylabel="loss", xticks=seen)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    fig.set_label(
        "Loss by rows seen. Dividing the batch size lies exactly on the one-process "
        "curve, multiplying the learning rate lies close to it, and changing nothing "
        "falls behind."
    )
    fig.savefig("batch_size.png", bbox_inches="tight")

# %%
# - **Changing nothing** falls behind. DDP *averages* gradients, so a step goes no
#   further than before, and there are fewer steps.
# - **Dividing the batch size** is the same run, up to rounding. Check your port so.
# - **Multiplying the learning rate**, the *linear scaling rule*, comes close with this
#   model and SGD. But it is a new run, and proves nothing about yours.
#
# Accumulate gradients
# --------------------
# If your GPUs cannot hold the global batch, run it in pieces before one step, since
# ``backward()`` *adds* to the gradients. That is :term:`gradient accumulation`. Only
# the last piece needs an all-reduce, so run the others inside
# :meth:`~torch.nn.parallel.DistributedDataParallel.no_sync`. A hook counts the calls.

whole = copy.deepcopy(initial)
loss_on(whole, data[:BATCH]).backward()
pieces = data[:BATCH].chunk(world_size)[rank].chunk(4)
calls: list[int] = []


def count(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    calls.append(bucket.index())
    return allreduce_hook(None, bucket)


def finish(ddp: DistributedDataParallel) -> None:
    """Run the last piece, and compare with the whole batch in one process."""
    (loss_on(ddp, pieces[-1]) / len(pieces)).backward()
    for ours, theirs in zip(ddp.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    print(f"the right gradient, from {len(pieces)} pieces; all-reduces: {len(calls)}")


ddp = wrapped()
ddp.register_comm_hook(None, count)
for rows in pieces[:-1]:
    with ddp.no_sync():
        (loss_on(ddp, rows) / len(pieces)).backward()
finish(ddp)
assert len(calls) == 1

# %%
# A mistake: ``no_sync`` around backward alone
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# DDP decides whether to send during the *forward* pass. Leave that outside, and the
# gradient is still right, so no test notices that the whole saving is gone.

ddp.zero_grad()
calls.clear()
for rows in pieces[:-1]:
    loss = loss_on(ddp, rows) / len(pieces)
    with ddp.no_sync():
        loss.backward()
finish(ddp)
assert len(calls) == len(pieces)

# %%
# Weight the loss by tokens
# -------------------------
# So far every piece had the same number of targets, so the mean of their means was the
# mean of the batch. Real rows differ in length, and end in padding that the loss
# ignores. The reference divides each batch's summed loss by its number of targets.

PAD = 0
torch.manual_seed(0)
lengths = torch.randint(2, CONTEXT + 2, (SAMPLES, 1))
padded = data.masked_fill(torch.arange(CONTEXT + 1) >= lengths, PAD).to(device)


def targets_in(rows: torch.Tensor) -> torch.Tensor:
    return (rows[:, 1:] != PAD).sum()


def summed_loss(net: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    logits, targets = net(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()
    return F.cross_entropy(logits, targets, ignore_index=PAD, reduction="sum")


batches = padded.split(BATCH) * EPOCHS
reference = copy.deepcopy(initial)
optimizer = torch.optim.SGD(reference.parameters(), lr=0.3)
losses = []
for batch in batches:
    loss = summed_loss(reference, batch) / targets_in(batch)
    optimizer.zero_grad()
    loss.backward()
    clip_grad_norm_(reference.parameters(), 1.0)
    optimizer.step()
    losses.append(loss.item())

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < 0.75 * losses[0], "the model must learn"

# %%
# A mistake: the mean on each rank
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# Under DDP each rank divides by its own count, as ``cross_entropy`` does by default.
# That gives every *rank* the same weight, so a token counts for more where there are
# few.

ddp = wrapped()
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.3)
for batch in batches:
    rows = batch.chunk(world_size)[rank]
    optimizer.zero_grad()
    (summed_loss(ddp, rows) / targets_in(rows)).backward()
    clip_grad_norm_(ddp.parameters(), 1.0)
    optimizer.step()

print(f"I had {targets_in(rows)} of the last batch's {targets_in(batch)} targets")
print(f"the weights differ from one process's by {distance(ddp, reference):.1e}")
assert distance(ddp, reference) > 1e-3

# %%
# The fix: divide by the global count
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# Count the targets over all pieces and all ranks first, and divide each summed loss by
# that. DDP will divide by the number of ranks once more, so multiply by ``world_size``.
# Clip after the last piece, when all ranks have the same gradient. Copy this loop.

ddp = wrapped()
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.3)
for batch in batches:
    share = batch.chunk(world_size)[rank]
    tokens = targets_in(share)
    dist.all_reduce(tokens)
    optimizer.zero_grad()
    pieces = share.chunk(2)
    for number, rows in enumerate(pieces, start=1):
        with nullcontext() if number == len(pieces) else ddp.no_sync():
            (summed_loss(ddp, rows) * world_size / tokens).backward()
    clip_grad_norm_(ddp.parameters(), 1.0)
    optimizer.step()

print(f"the weights differ from one process's by {distance(ddp, reference):.1e}")
torch.testing.assert_close(ddp.module.state_dict(), reference.state_dict())

# %%
# On GPUs and on several machines
# -------------------------------
# The file stays as it is. When the number of GPUs changes, change ``batch_size`` or the
# number of pieces so that the global batch stays, as the exercise does.
#
# Recap
# -----
# - ``batch_size`` is per rank. Change the global batch, and you have another run.
# - Put forward *and* backward inside ``no_sync``, for all pieces but the last.
# - When the number of targets varies, sum the loss, divide by the global count, and
#   multiply by the number of ranks.
#
# **Exercise.** A recipe uses 64 GPUs with ``batch_size=8`` and no accumulation. Each of
# your ranks has room for 16 rows. How do you get the recipe's gradient, and what
# happens to the learning rate?

# sphinx_gallery_fold = "Answer"
# Accumulate up to the recipe's global batch. The learning rate then stays.
recipe = torch.randint(VOCAB, (64 * 8, CONTEXT + 1), generator=torch.manual_seed(0))
whole, ddp = copy.deepcopy(initial), wrapped()
loss_on(whole, recipe).backward()

pieces = recipe.chunk(world_size)[rank].split(16)
for number, rows in enumerate(pieces, start=1):
    with nullcontext() if number == len(pieces) else ddp.no_sync():
        (loss_on(ddp, rows) / len(pieces)).backward()
print(f"{world_size} ranks x 16 rows x {len(pieces)} pieces = {len(recipe)} rows")
for ours, theirs in zip(ddp.parameters(), whole.parameters(), strict=True):
    torch.testing.assert_close(ours.grad, theirs.grad)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`evaluation` applies the same care to metrics.
