"""
Split a long sequence with ring attention
=========================================

Four ranks each hold a quarter of every sequence, pass keys and values around a ring,
and end with the same weights as one process that holds it whole.

You will write causal ring attention, forward and backward, even out its work, and set
Ulysses beside it. Read :doc:`../basics/collectives` and :doc:`../data_parallel/ddp`
first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "text", "distance", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 4 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4)  # Ulysses divides the four heads
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# Only attention needs the other tokens
# -------------------------------------
# When the :term:`activations <activation>` of one sequence do not fit, a smaller batch
# cannot help. :term:`Context parallelism` cuts the sequence itself. Norms and linear
# layers treat each token alone, so they do not notice. Attention does: each query needs
# the keys and values of all earlier tokens, and those are now on other ranks.
#
# A *layout* has one row for each rank: the positions that it holds, in rising order.

BATCH, HEADS, LENGTH, HEAD = 2, 4, 32, 8
in_order = torch.arange(LENGTH).view(world_size, -1)
print(f"my positions: {in_order[rank].tolist()}")

# %%
# So that no rank needs all keys at once, they travel. In each step, a rank passes the
# block that it has to the next rank, and gets another from the rank before.


def pass_on(block: Tensor) -> Tensor:
    if world_size == 1:
        return block
    block = block.contiguous()
    incoming = torch.empty_like(block)
    send = dist.P2POp(dist.isend, block, (rank + 1) % world_size)
    receive = dist.P2POp(dist.irecv, incoming, (rank - 1) % world_size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    return incoming


# %%
# After ``step`` steps it has the keys of rank ``rank - step``. The causal mask compares
# their positions with its own. Queries that come before all those keys, and keys that
# come after all its queries, are left out and cost nothing.


def meet(q: Tensor, k: Tensor, layout: Tensor, step: int) -> tuple[Any, Any, Tensor]:
    """Which queries and keys have anything to do in this step, and their scores."""
    mine, theirs = layout[rank], layout[(rank - step) % world_size]
    rows = slice(int((mine < theirs[0]).sum()), None)
    columns = slice(int((theirs <= mine[-1]).sum()))
    scores = q[:, :, rows].float() @ k[:, :, columns].float().mT * q.size(-1) ** -0.5
    future = theirs[columns] > mine[rows, None]
    return rows, columns, scores.masked_fill(future.to(q.device), -torch.inf)


# %%
# Ring attention, forward and backward
# ------------------------------------
# A softmax divides by a sum over *all* keys, which is not known until the last block.
# So each query keeps the logarithm of its sum so far, ``total``. When a block raises
# it, the output so far shrinks to make room. The result is exact.
#
# Autograd cannot follow a tensor through ``irecv``. Left to it, the gradients of
# borrowed keys would be dropped without an error. So the backward pass goes round the
# ring too. Each block travels with its gradient, every rank adds its part, and one last
# step brings the sum home. The scores are computed again, not stored.


class RingAttention(torch.autograd.Function):
    @staticmethod
    @torch.autocast(device.type, enabled=False)  # these sums need float32
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: Tensor) -> Tensor:
        block, out = torch.stack([k, v]), torch.zeros_like(q, dtype=torch.float32)
        total = torch.full_like(out[..., :1], -torch.inf)
        for step in range(world_size):
            block = pass_on(block) if step else block
            rows, columns, scores = meet(q, block[0], layout, step)
            old = total[:, :, rows]
            new = torch.logaddexp(old, scores.logsumexp(-1, keepdim=True))
            out[:, :, rows] *= (old - new).exp()
            out[:, :, rows] += (scores - new).exp() @ block[1, :, :, columns].float()
            total[:, :, rows] = new
        ctx.save_for_backward(q, k, v, out, total, layout)
        return out.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, total, layout = ctx.saved_tensors
        block, q, d_out = torch.stack([k, v]), q.float(), d_out.float()
        d_q, d_block = torch.zeros_like(q), torch.zeros_like(block, dtype=q.dtype)
        average = (d_out * out).sum(-1, keepdim=True)  # of d_weights, over all keys
        for step in range(world_size):
            block = pass_on(block) if step else block
            rows, columns, scores = meet(q, block[0], layout, step)
            keys, values = block[:, :, :, columns].float()
            weights = (scores - total[:, :, rows]).exp()
            d_weights = d_out[:, :, rows] @ values.mT
            d_scores = weights * (d_weights - average[:, :, rows]) * q.size(-1) ** -0.5
            d_q[:, :, rows] += d_scores @ keys
            d_block[0, :, :, columns] += d_scores.mT @ q[:, :, rows]
            d_block[1, :, :, columns] += weights.mT @ d_out[:, :, rows]
            d_block = pass_on(d_block)
        return d_q, d_block[0], d_block[1], None


def ring(q: Tensor, k: Tensor, v: Tensor, layout: Tensor) -> Tensor:
    """Causal attention. q, k and v have one shape: batch, heads, my tokens, head."""
    return RingAttention.apply(q, k, v, layout)


# %%
# The reference is torch's attention on the whole sequence. Each rank compares its part
# of the output, and of the gradients of the queries, keys and values.

causal = partial(F.scaled_dot_product_attention, is_causal=True)
torch.manual_seed(0)
qkv = torch.randn(3, BATCH, HEADS, LENGTH, HEAD).to(device).requires_grad_()
whole = causal(*qkv)
whole.square().sum().backward()


def compare(attend: Callable, mine: Tensor) -> None:
    part = qkv.detach()[..., mine, :].requires_grad_()
    out = attend(*part)
    out.square().sum().backward()
    torch.testing.assert_close(out, whole[..., mine, :])
    torch.testing.assert_close(part.grad, qkv.grad[..., mine, :], rtol=0, atol=1e-4)
    print(f"gradients differ by {(part.grad - qkv.grad[..., mine, :]).abs().max():.0e}")


compare(partial(ring, layout=in_order), in_order[rank])

# %%
# Why the last rank works hardest
# -------------------------------
# Rank 0's tokens come first, so it can skip every block but its own. The last rank can
# skip none, and the others wait for it in every layer. The *zigzag* layout mends that.
# Cut the sequence into twice as many pieces, and give each rank an early one and the
# matching late one. Only the layout changes.

pieces = torch.arange(LENGTH).view(2 * world_size, -1)
zigzag = torch.cat([pieces[:world_size], pieces[world_size:].flip(0)], dim=1)
print(f"my positions: {zigzag[rank].tolist()}", end="; ")
compare(partial(ring, layout=zigzag), zigzag[rank])

# %%
# Predict the work, in blocks. In order, rank ``r`` computes ``r + 1``. In zigzag, every
# rank computes its own block and half of each other one. Then let torch count the
# arithmetic of the forward pass.

from torch.utils.flop_counter import FlopCounterMode

ONE_BLOCK = 4 * BATCH * HEADS * (LENGTH // world_size) ** 2 * HEAD  # two products
blocks = []
for layout in in_order, zigzag:
    with FlopCounterMode(display=False) as counter:
        q, k, v = qkv.detach()[..., layout[rank], :]
        ring(q, k, v, layout)
    blocks.append(counter.get_total_flops() / ONE_BLOCK)

print(f"blocks computed: {blocks[0]} in order, {blocks[1]} in zigzag")
assert blocks == [rank + 1, 1 + (world_size - 1) / 2]

# %%

# sphinx_gallery_fold = "Plotting code"
counted: list = [None] * world_size
dist.all_gather_object(counted, blocks)
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(1, 2, figsize=(7, 3.6), sharey=True, layout="constrained")
    for i, (title, layout) in enumerate([("In order", in_order), ("Zigzag", zigzag)]):
        for r, at in enumerate(layout):
            label = f"rank {r}: {counted[r][i]:g}"
            axes[i].barh(at, at + 1, height=1, color=COLOURS[r], label=label)
        axes[i].set(title=title, xlabel="key position", ylim=(LENGTH - 0.5, -0.5))
        axes[i].legend(title="blocks computed", frameon=False, loc="upper right")
        axes[i].spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("query position")
    fig.set_label(
        "The causal triangle, with each query's row in its rank's colour. In order, "
        "the last rank has the longest rows. In zigzag, all ranks have the same area."
    )
    fig.savefig("ring_work.png", bbox_inches="tight")

# %%
# The total is the same, but a layer is as slow as its busiest rank. With many ranks,
# zigzag nearly halves that rank's work.
#
# Ulysses: trade tokens for heads
# -------------------------------
# Heads do not need each other. So the other way is an :term:`all-to-all`, after which a
# rank has *all* tokens for *some* heads. It runs ordinary attention, and swaps back.
# The backward pass of this exchange is the same exchange.


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor) -> Tensor:
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous())
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return AllToAll.apply(gradient)


def swap(x: Tensor, cut: int, join: int) -> Tensor:
    if x.size(cut) % world_size:  # the all-to-all would not always notice
        raise ValueError("the number of ranks must divide the number of heads")
    return torch.cat(list(AllToAll.apply(torch.stack(x.chunk(world_size, cut)))), join)


def ulysses(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention, for tokens that are laid out in order."""
    out = causal(*(swap(x, cut=1, join=2) for x in (q, k, v)))
    return swap(out, cut=2, join=1)


compare(ulysses, in_order[rank])

# %%
# Ulysses keeps torch's fast kernel and shares the work evenly, so try it first. Give it
# the tokens in order: in zigzag its mask is wrong, without an error. And the number of
# ranks must divide the number of heads. The ring has no such limit.
#
# As written, both use all ranks of the job, need equal shares, and have no dropout and
# no mask for padding. Both also need as many heads of keys and values as of queries:
# under grouped-query attention, ``repeat_interleave`` them first.
#
# Train a model with them
# -----------------------
# This is a one-block language model with two new arguments: the positions of the tokens
# that it is given, and the attention to use.

VOCAB, WIDTH = 128, HEADS * HEAD


class LongLM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.position = nn.Embedding(LENGTH, WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Callable) -> Tensor:
        x = self.embed(tokens) + self.position(positions)
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        return self.head(x + self.out(attend(q, k, v).transpose(1, 2).flatten(2)))


# %%
# All ranks load the *same* rows, and each takes its own columns. A token's target is
# the next token of the whole row, which may be another rank's. Each rank has as many
# targets as the others, so DDP's average of the gradients is the right one. If your
# loss leaves out a prompt or padding, that no longer holds: :doc:`divide by the global
# count <../data_parallel/batch_size>` of targets.

from torch.nn.parallel import DistributedDataParallel

text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: 80 * (LENGTH + 1)])).view(80, -1).to(device)
initial, everything = LongLM().to(device), torch.arange(LENGTH)


def train(model: nn.Module, attend: Callable, mine: Tensor, at: Tensor) -> Tensor:
    """Train on the columns ``mine``, with ``at`` as their positions."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for rows in data.split(8):
        logits = model(rows[:, mine], at.to(device), attend)
        loss = F.cross_entropy(logits.flatten(0, 1), rows[:, mine + 1].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.detach()


def distance(a: nn.Module, b: nn.Module) -> float:
    """The largest difference between two models' weights."""
    gap = parameters_to_vector(a.parameters()) - parameters_to_vector(b.parameters())
    return gap.abs().max().item()


def trial(name: str, attend: Callable, mine: Tensor, at: Tensor) -> float:
    model = DistributedDataParallel(copy.deepcopy(initial))
    loss = train(model, attend, mine, at) / world_size
    dist.all_reduce(loss)
    print(f"{name}: loss {loss:.2f}, weights off by {distance(model, reference):.0e}")
    return distance(model, reference)


reference = copy.deepcopy(initial)
loss = train(reference, causal, everything, everything)
print(f"one process: loss {loss:.2f}")
assert loss < 0.85 * math.log(VOCAB), "the model must beat a guess"

folded, straight = zigzag[rank], in_order[rank]
assert trial("ring", partial(ring, layout=zigzag), folded, folded) < 1e-5
assert trial("Ulysses", ulysses, straight, straight) < 1e-5

# %%
# Two mistakes that still train
# -----------------------------
# Cut the sequence but leave the model's own attention in place, and each rank sees only
# its own tokens. Or leave its ``arange`` in place, and every rank numbers its tokens
# from 0. Rotary embeddings have the same trap.

assert trial("own tokens only", causal, straight, straight) > 1e-3
assert trial("positions from 0", ulysses, straight, torch.arange(len(straight))) > 1e-3

# %%
# Neither raises an error, and the losses look much as before. Yet both train another
# model, and the first has no long context at all. Only the comparison shows it.
#
# On GPUs: torch's own version
# ----------------------------
# The ring above waits for each transfer, and holds a block's scores in memory. On GPUs,
# :func:`torch.distributed.tensor.experimental.context_parallel` does the same job with
# fused kernels, and overlaps transfers with them. It has no version for the CPU's
# attention kernel, so what follows comes from its source.
#
# .. code-block:: python
#
#     # Not run: it needs the attention kernels of a GPU.
#     buffers = [tokens, targets, positions]
#     with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1, 1, 0]):
#         logits = model(tokens, positions)
#         F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
#
# Inside the block, it replaces ``F.scaled_dot_product_attention``, and cuts each buffer
# in place, in zigzag. Positions that are not among the buffers are the second mistake
# again. By default it all-gathers the keys and values, in place of passing them on.
# Averaging the gradients is still up to DDP or FSDP. Torch calls the API a prototype.
#
# Recap
# -----
# - Each rank takes the same rows and its own columns, with their true positions.
# - The ring moves keys and values, and needs zigzag to share causal work evenly.
# - Ulysses trades tokens for heads, so the ranks must divide the heads.
#
# **Exercise.** The point was memory. With ``torch.autograd.graph.saved_tensors_hooks``,
# count the numbers that the ring keeps for its backward pass. What grows with the
# square of the length?

# sphinx_gallery_fold = "Answer"
# Nothing. For its own tokens, a rank keeps q, k, v, the output and one total for each
# head. Beside them there is only the layout.
kept: list[int] = []
q, k, v = qkv.detach()[..., folded, :].requires_grad_()
with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), id):
    ring(q, k, v, zigzag)
print(f"kept {kept}; the whole sequence's queries alone are {qkv[0].numel()}")
assert sum(kept) == BATCH * HEADS * (LENGTH // world_size) * (4 * HEAD + 1) + LENGTH

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../expert_parallel/moe` uses an all-to-all whose pieces differ in size.
