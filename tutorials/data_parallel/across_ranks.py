"""
Use the whole batch: contrastive losses, BatchNorm and an EMA
=============================================================

Four ranks train with a loss and a layer that need each other's samples, keep a moving
average of the weights, and match one process under both DDP and FSDP2.

You will write an all-gather that passes gradients, and see that without it the loss is
right and the gradient is wrong. Read :doc:`ddp` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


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
# A loss in which samples meet
# ----------------------------
# DDP's average is right when each sample's loss depends on that sample alone. A
# *contrastive* loss is different. A sample is a pair, such as a query and its document.
# Two towers turn them into vectors, and each query must pick its own document from all
# those in the batch. Here a document is a noisy copy of its query.

BATCH, STEPS = 32, 8
torch.manual_seed(0)
data = torch.randn(STEPS, BATCH, 1, 16) + 0.3 * torch.randn(STEPS, BATCH, 2, 16)
data = data.to(device)
my_data = data.chunk(world_size, dim=1)[rank]


class Towers(nn.Module):
    def __init__(self, norm: type[nn.Module]) -> None:
        super().__init__()
        torch.manual_seed(0)  # so that all models on this page start alike
        self.query, self.document = (
            nn.Sequential(nn.Linear(16, 32), norm(32), nn.GELU(), nn.Linear(32, 8))
            for _ in range(2)
        )

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        queries, documents = self.query(pairs[:, 0]), self.document(pairs[:, 1])
        return F.normalize(queries), F.normalize(documents)


def contrastive(queries: Tensor, documents: Tensor, first: int = 0) -> Tensor:
    """Query i belongs with document first + i."""
    labels = first + torch.arange(len(queries), device=queries.device)
    return F.cross_entropy(queries @ documents.T / 0.2, labels)


def gradient_of(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters()])


reference = Towers(nn.Identity).to(device)
true_loss = contrastive(*reference(data[0]))
true_loss.backward()
print(f"one process: loss {true_loss:.4f}")

# %%
# A mistake: gathering without gradients
# --------------------------------------
# Under DDP, unchanged, a query picks from its own rank's documents only. That is an
# easier task, with another loss. ``trial`` takes one backward pass, and compares.

from torch.nn.parallel import DistributedDataParallel

gradients: dict[str, Tensor] = {}


def trial(name: str, loss_fn: Callable, norm: type[nn.Module] = nn.Identity) -> tuple:
    """The mean of the ranks' losses, and the relative error of the gradient."""
    model = DistributedDataParallel(Towers(norm).to(device))
    loss = loss_fn(*model(my_data[0]))
    loss.backward()
    mean = loss.detach() / world_size
    dist.all_reduce(mean)
    gradients[name], true = gradient_of(model), gradient_of(reference)
    error = (gradients[name] - true).norm() / true.norm()
    print(f"{name}: loss {mean:.4f}, gradient off by {error:.1e}")
    return mean, error


loss, error = trial("own documents", contrastive)
assert loss < true_loss and error > 0.1

# %%
# So :term:`all-gather` the documents. The copies that
# :func:`~torch.distributed.all_gather` returns have no history, and a well-known trick
# puts this rank's own tensor back in its slot. The labels move along by the documents
# of the ranks before.


def gather_plainly(x: Tensor) -> Tensor:
    parts = [x.new_empty(x.shape) for _ in range(world_size)]
    dist.all_gather(parts, x.detach().contiguous())
    parts[rank] = x
    return torch.cat(parts)


def almost(queries: Tensor, documents: Tensor) -> Tensor:
    return contrastive(queries, gather_plainly(documents), rank * len(documents))


loss, error = trial("plain gather", almost)
torch.testing.assert_close(loss, true_loss)
assert error > 0.05

# %%
# The loss is now exactly that of one process, and the gradient is still wrong. A
# document should be pushed away from the other ranks' queries too. Those ranks hold
# only copies of it, so their part of its gradient is lost. Nothing warns of it.
#
# A gather that passes gradients
# ------------------------------
# Every rank has a gradient for every document. The owner needs the sum of those for its
# own, and that is a :term:`reduce-scatter`: the backward pass of an all-gather.


class Gather(torch.autograd.Function):
    """Join the ranks' tensors along dimension 0. All must have the same shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return gather_plainly(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        parts = list(gradient.contiguous().chunk(world_size))
        mine = torch.empty_like(parts[rank])
        dist.reduce_scatter(mine, parts)
        return mine


def across_ranks(queries: Tensor, documents: Tensor) -> Tensor:
    return contrastive(queries, Gather.apply(documents), rank * len(documents))


loss, error = trial("gather with gradients", across_ranks)
torch.testing.assert_close(loss, true_loss)
assert error < 1e-5

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(
        1, 3, figsize=(7, 2.8), sharex=True, sharey=True, layout="constrained"
    )
    for ax, (name, gradient) in zip(axes, gradients.items(), strict=False):
        ax.axline((0, 0), slope=1, color="black", linewidth=0.6)
        ax.scatter(gradient_of(reference).cpu(), gradient.cpu(), s=4, color=COLOURS[0])
        ax.set(title=name, xlabel="one process's gradient")
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("rank 0's gradient")
    fig.set_label(
        "Each weight's gradient under DDP against that of one process. The points lie "
        "on the diagonal only for the gather that passes gradients."
    )
    fig.savefig("gathered_gradients.png", bbox_inches="tight")

# %%
# ``torch.distributed.nn.functional.all_gather`` does the same. Torch 2.13 deprecates it
# in favour of a private module, which is why this page has its own.
#
# The ranks' batches must be equal in size, as ``DistributedSampler`` makes them. And
# :term:`gradient accumulation` cannot stand in for ranks here: documents of different
# microbatches never meet.
#
# Statistics of the batch
# -----------------------
# BatchNorm mixes samples too: it subtracts the batch's mean and divides by its standard
# deviation. On a rank, "the batch" is that rank's share.

reference = Towers(nn.BatchNorm1d).to(device)
true_loss = contrastive(*reference(data[0]))
true_loss.backward()
print(f"one process: loss {true_loss:.4f}")

loss, error = trial("BatchNorm on each rank", across_ranks, nn.BatchNorm1d)
assert error > 0.05

# %%
# With a large share on each rank, people accept that. Otherwise, take each mean over
# all ranks. Gradients flow through a mean, so use ``Gather`` again, on one row from
# each rank. The same function serves any other mean over the batch.


def batch_mean(x: Tensor) -> Tensor:
    return Gather.apply(x.float().mean(0, keepdim=True)).mean(0)


class SharedBatchNorm(nn.BatchNorm1d):
    """BatchNorm over all ranks. It needs the default options, and equal shares."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        if x.ndim != 2:
            raise ValueError("the input must have the shape (batch, features)")
        mean = batch_mean(x)
        variance, count = batch_mean((x - mean).square()), len(x) * world_size
        with torch.no_grad():  # what evaluation will use
            unbiased = variance * count / (count - 1)
            self.running_mean.add_(mean - self.running_mean, alpha=self.momentum)
            self.running_var.add_(unbiased - self.running_var, alpha=self.momentum)
            self.num_batches_tracked.add_(1)
        normal = (x - mean) * (variance + self.eps).rsqrt()
        return (normal * self.weight + self.bias).to(x.dtype)


loss, error = trial("BatchNorm over all ranks", across_ranks, SharedBatchNorm)
torch.testing.assert_close(loss, true_loss)
assert error < 1e-5

# %%
# On GPUs, use :class:`torch.nn.SyncBatchNorm`, which also takes images and uneven
# shares. It :doc:`does not run on the CPU </errors/sync_batchnorm>`. Either way, every
# such layer now waits for all ranks in both passes. LayerNorm needs none of this.
#
# An EMA of the weights
# ---------------------
# An exponential moving average (EMA) is a second copy of the model that trails the
# first, and is often the one that gets evaluated. It looks like another job for a
# collective, but needs none: each weight's average depends on that weight alone.
#
# :class:`~torch.optim.swa_utils.AveragedModel` makes the copy. It averages each
# parameter once, even a tied one, and copies buffers such as BatchNorm's. Here is the
# reference, one process on the CPU, which evaluates the average after each step.

from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


def with_average(model: nn.Module) -> tuple[nn.Module, AveragedModel]:
    return model, AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8)).eval()


def train(model: nn.Module, ema: Any, batches: Tensor, loss_fn: Callable) -> Tensor:
    optimizer, scores = torch.optim.SGD(model.parameters(), lr=0.1), []
    for pairs in batches:
        optimizer.zero_grad()
        loss_fn(*model(pairs)).backward()
        optimizer.step()
        ema.update_parameters(model)
        with torch.no_grad():
            scores.append(contrastive(*ema(data[0].to(pairs.device))))
    print(f"the average's loss: {scores[0]:.4f} -> {scores[-1]:.4f}")
    return torch.stack(scores)


reference, true_ema = with_average(Towers(nn.BatchNorm1d))
true_scores = train(reference, true_ema, data.cpu(), contrastive)
assert true_scores[-1] < 0.9 * true_scores[0], "the model must learn"

# %%
# Under DDP
# ~~~~~~~~~
# Copy the plain model, not the wrapper. All ranks have the same weights after each
# step, so all get the same average.

model, ema = with_average(Towers(SharedBatchNorm).to(device))
scores = train(DistributedDataParallel(model), ema, my_data, across_ranks)

close = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}
torch.testing.assert_close(scores, true_scores, **close)
torch.testing.assert_close(ema.state_dict(), true_ema.state_dict(), **close)

# %%
# Under FSDP2
# ~~~~~~~~~~~
# :doc:`FSDP2 <../fsdp/fully_shard>` leaves each rank a :term:`shard` of every weight. A
# sharded model :doc:`cannot be copied </errors/fsdp2_root>`, so make the average
# first, and shard both in the same way. Each rank then averages its own shards.
#
# By default, the outermost module keeps its gathered weights after a forward pass,
# until the backward pass. An evaluation has none, and the next update would :doc:`mix
# whole tensors with shards </errors/mixed_dtensor>`. So ask it to reshard.

from torch.distributed.fsdp import fully_shard

mesh = dist.init_device_mesh(device.type, (world_size,))
model, ema = with_average(Towers(SharedBatchNorm).to(device))
for each in model, ema.module:
    fully_shard(each, mesh=mesh, reshard_after_forward=True)
scores = train(model, ema, my_data, across_ranks)

torch.testing.assert_close(scores, true_scores, **close)
for ours, theirs in zip(ema.parameters(), true_ema.parameters(), strict=True):
    assert ours.to_local().numel() * world_size == theirs.numel()
    torch.testing.assert_close(ours.full_tensor(), theirs, **close)

# %%
# Evaluating a sharded average gathers its weights, so all ranks must do it together.
#
# The average has the model's dtype. That has to be float32, as it is under :doc:`mixed
# precision <../memory/mixed_precision>`. In bfloat16, a step of a thousandth of the way
# can round to no step at all.

average = torch.ones(2, device=device)
coarse = average.bfloat16()
for _ in range(100):
    average.lerp_(torch.full_like(average, 2), 0.001)
    coarse.lerp_(torch.full_like(coarse, 2), 0.001)
print(f"from 1 towards 2: float32 is at {average[0]:.3f}, bfloat16 at {coarse[0]:.3f}")
assert average[0] > 1.09 and coarse[0] == 1

# %%
# Recap
# -----
# - Where samples meet, in a loss or in a layer, gather them with gradients.
# - A loss that matches one process does not prove the gradient. Compare that too.
# - An EMA needs no collective. Copy the model before you wrap or shard it.
#
# **Exercise.** Some code uses ``gather_plainly`` for the queries *and* the documents,
# so that every rank computes the loss of the whole batch. What is wrong with the
# gradient then, and what mends it?

# sphinx_gallery_fold = "Answer"
# Only its size. Each rank has the complete gradient of its own samples, so the ranks'
# gradients should be added, and DDP averages them. Multiply by the world size. (That
# would be too much for a weight that comes after the gather, such as a temperature.)
reference = Towers(nn.Identity).to(device)
contrastive(*reference(data[0])).backward()


def all_pairs(queries: Tensor, documents: Tensor) -> Tensor:
    return contrastive(gather_plainly(queries), gather_plainly(documents))


trial("all pairs", all_pairs)
torch.testing.assert_close(gradients["all pairs"] * world_size, gradient_of(reference))

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../data/streaming` feeds the ranks from data that has no index.
