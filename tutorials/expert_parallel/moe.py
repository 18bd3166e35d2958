"""
Spread a mixture of experts over the ranks
==========================================

Four ranks each keep two of a layer's eight experts, send every token to the ranks that
hold its experts, and end with the same weights as one process that holds them all.

You will write an all-to-all with uneven pieces, starve a rank of tokens, and mend two
things that go wrong without an error: the experts' gradients and the balance loss. Read
:doc:`../basics/collectives` and :doc:`../data_parallel/ddp` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
from pydoc_data.topics import topics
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

SUPPORTED_RANKS = (2, 4)  # each needs an equal share of the experts
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%

# sphinx_gallery_fold = "The course's model, its text and its loss"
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


text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: 128 * (CONTEXT + 1)])).view(128, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


# %%
# The layer in one process
# ------------------------
# A mixture-of-experts (MoE) layer has many small networks, the *experts*. A *router*
# scores them for each token, and only the ``top`` best run. So the layer has the
# weights of eight experts, and does the arithmetic of two.
#
# The layer makes one row for each token and choice, and sorts the rows by expert. Each
# expert then takes one slice, and the results go back into the tokens' order.


def run_here(experts: list[nn.Module], rows: Tensor, counts: Tensor) -> Tensor:
    slices = rows.split(counts.tolist())
    return torch.cat([f(part) for f, part in zip(experts, slices, strict=True)])


class MoE(nn.Module):
    def __init__(self, width: int, experts: int, top: int) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(width, experts), nn.ModuleDict()
        for number in range(experts):
            layers = nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
            self.experts[str(number)] = nn.Sequential(*layers)
        self.top, self.run = top, run_here

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        self.scores = self.router(tokens).softmax(-1)
        gates, chosen = self.scores.topk(self.top)
        self.counts = chosen.flatten().bincount(minlength=self.router.out_features)
        order = chosen.flatten().argsort(stable=True)
        rows = tokens[order // self.top]
        rows = self.run(list(self.experts.values()), rows, self.counts)
        outputs = rows[order.argsort()].unflatten(0, chosen.shape)
        return x + (gates[..., None] * outputs).sum(1).view(x.shape)


EXPERTS, BATCH = 8, 16
torch.manual_seed(0)
initial = TinyLM(depth=1)
initial.blocks.add_module("moe", MoE(WIDTH, EXPERTS, top=2))
initial.to(device)

whole = copy.deepcopy(initial)
loss_on(whole, data[:BATCH]).backward()
print(f"rows for each expert: {whole.blocks.moe.counts.tolist()}")

# %%
# An all-to-all with uneven pieces
# --------------------------------
# In :term:`expert parallelism`, each rank has its own share of the batch and its own
# experts, and the rows travel. The router decides how many go where, so
# :func:`~torch.distributed.all_to_all_single` needs two lists: how many rows to send to
# each rank, and how many to expect from each. It passes no gradient, so wrap it. On the
# way back, the lists change places.


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        ctx.way_back = receive, send
        arrived = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), receive, send)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Exchange.apply(gradient, *ctx.way_back), None, None


# %%
# A rank cannot know what to expect until it is told, so a first, even all-to-all
# carries the counts. Try both with small numbers. Each row here is its sender's rank.

send = (torch.arange(world_size, device=device) + 2 * rank) % 3
receive = torch.empty_like(send)
dist.all_to_all_single(receive, send)
rows = torch.full([int(send.sum())], rank, device=device)
arrived = Exchange.apply(rows, send.tolist(), receive.tolist())
print(f"send {send.tolist()}, expect {receive.tolist()}, got {arrived.tolist()}")

# %%
# The ``send`` lists are the rows of a table, and the ``expect`` lists are its columns.
# An output that is sized by any other rule gives :doc:`an error
# </errors/all_to_all_splits>`.
#
# Send the tokens to their experts
# --------------------------------
# Rank 0 keeps the first experts, rank 1 the next, and so on. Rows that are sorted by
# expert are then sorted by rank as well. They arrive sender by sender, so a rank goes
# through its experts once for each sender, and returns the results.


def run_on_owners(experts: list[nn.Module], rows: Tensor, counts: Tensor) -> Tensor:
    incoming = torch.empty_like(counts)
    dist.all_to_all_single(incoming, counts)
    send, receive = (c.view(world_size, -1).sum(1).tolist() for c in (counts, incoming))
    arrived = Exchange.apply(rows, send, receive)
    results = run_here(experts * world_size, arrived, incoming)
    return Exchange.apply(results, receive, send)


def spread(layer: MoE) -> None:
    """Keep only this rank's experts, under the names that they had."""
    each, rest = divmod(len(layer.experts), world_size)
    if rest:
        raise ValueError("the number of ranks must divide the number of experts")
    for name in list(layer.experts):
        if int(name) // each != rank:
            del layer.experts[name]
    layer.run = run_on_owners


model = copy.deepcopy(initial)
spread(model.blocks.moe)
mine = data[:BATCH].chunk(world_size)[rank]
logits = model(mine[:, :-1].to(device))
print(f"I hold experts {list(model.blocks.moe.experts)}")

assert len(model.blocks.moe.experts) == EXPERTS // world_size
torch.testing.assert_close(logits, whole(mine[:, :-1].to(device)))

# %%
# A mistake: leaving the experts' gradients alone
# -----------------------------------------------
# The other parameters are :term:`replicas <replica>`, so average their gradients, as
# DDP would. An expert exists only once, and it seems that there is nothing to do.

loss_on(model, mine).backward()
for name, p in model.named_parameters():
    if "experts" not in name.split("."):
        dist.all_reduce(p.grad)
        p.grad /= world_size

my_expert = next(iter(model.blocks.moe.experts))
for name, factor in ("router", 1), (f"experts.{my_expert}.0", world_size):
    got, true = (m.blocks.moe.get_submodule(name).weight.grad for m in (model, whole))
    print(f"{name}: {got.norm() / true.norm():.2f} times the true gradient")
    torch.testing.assert_close(got, factor * true)

# %%
# The expert's gradient is as many times too large as there are ranks. Each rank's loss
# is a mean over its own share, and the way back has already *added up* what all those
# losses ask of the expert. So it needs no all-reduce, but it still needs the division.
# Adam would hide most of this, until you clip by a norm that the experts now dominate.


def average_gradients(model: nn.Module) -> None:
    """Call this once, after a step's last backward pass.

    The spread experts, and nothing else, must be in a module named exactly "experts".
    """
    for name, p in model.named_parameters():
        if p.grad is not None:
            if "experts" not in name.split("."):
                dist.all_reduce(p.grad)
            p.grad.div_(world_size)


# %%
# Do not hand this job to a plain DDP wrapper. It takes the experts for replicas too,
# and :doc:`overwrites them with rank 0's </errors/experts_overwritten>`. Without DDP,
# nothing makes the replicas start equal, so build the model under one seed on all
# ranks. And a rank's ``state_dict()`` has only its own experts: save every rank's.
#
# A rank that gets no tokens
# --------------------------
# Routers play favourites. Make this one shun the last rank's experts, and compare the
# gradients again.

shunning = copy.deepcopy(initial)
shunning.blocks.moe.router.bias.data[-EXPERTS // world_size :] = -50
starved = copy.deepcopy(shunning)
spread(starved.blocks.moe)
loss_on(shunning, data[:BATCH]).backward()
loss_on(starved, mine).backward()
average_gradients(starved)

load = starved.blocks.moe.counts.view(world_size, -1).sum(1)
dist.all_reduce(load)
print(f"my experts got {load[rank]} rows")

assert load[-1] == 0
for name, p in starved.named_parameters():
    torch.testing.assert_close(p.grad, shunning.get_parameter(name).grad)

# %%

# sphinx_gallery_fold = "Plotting code"
sent: list = [None] * world_size
dist.all_gather_object(sent, [m.blocks.moe.counts.tolist() for m in (model, starved)])
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(1, 2, figsize=(7, 3.3), sharey=True, layout="constrained")
    each = EXPERTS // world_size
    for i, title in enumerate(["A new router", "One that shuns the last rank"]):
        table = torch.tensor(sent)[:, i]
        for r in range(world_size):
            style = {"color": COLOURS[r], "label": f"from rank {r}"}
            axes[i].bar(range(EXPERTS), table[r], bottom=table[:r].sum(0), **style)
        places = [each * r + (each - 1) / 2 for r in range(world_size)]
        axes[i].set_xticks(places, [f"rank {r}" for r in range(world_size)])
        axes[i].set(title=title, xlabel="experts, by the rank that holds them")
        axes[i].spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("rows received")
    entries = axes[0].get_legend_handles_labels()
    fig.legend(*entries, loc="outside upper center", ncols=4, frameon=False)
    fig.set_label(
        "Rows that each expert receives, stacked by sender. The bars are uneven. With "
        "the second router, the last rank's experts get none and the others get more."
    )
    fig.savefig("expert_load.png", bbox_inches="tight")

# %%
# It works because the code has no special case. The last rank runs its experts on zero
# rows, so they stay in autograd's graph, and it joins both exchanges on the way back.
# A shortcut for "no tokens" cuts that graph, and :doc:`the others wait for it
# </errors/all_to_all_hang>`.
#
# Balance over the global batch
# -----------------------------
# The busiest rank sets the pace and the peak memory, so training adds a *balance loss*.
# For each expert, it multiplies its share of the rows by its mean score. It is 1 when
# the load is even, and grows with the favouritism.
#
# A product of means is not the mean of the ranks' products. So add up the counts over
# the ranks. The scores can stay: with equal shares of the batch, averaging the
# gradients takes care of them.


def balance(scores: Tensor, counts: Tensor) -> Tensor:
    return len(counts) * (counts / counts.sum() * scores.mean(0)).sum()


def total(value: Tensor) -> Tensor:
    value = value.detach().clone()
    dist.all_reduce(value)
    return value


loss_on(whole, data[:BATCH])
true = balance(whole.blocks.moe.scores, whole.blocks.moe.counts)
layer = model.blocks.moe
own = total(balance(layer.scores, layer.counts)) / world_size
shared = total(balance(layer.scores, total(layer.counts))) / world_size
print(f"one process {true:.4f}, own counts {own:.4f}, global counts {shared:.4f}")

torch.testing.assert_close(shared, true)
assert abs(own - true) > 1e-4

# %%
# With its own counts, a rank asks that *its few rows* use all experts evenly. That is a
# stricter loss, and it changes with the number of ranks. `Qiu and others
# <https://aclanthology.org/2025.acl-long.249>`__ found that it keeps experts from
# specialising. Under :term:`gradient accumulation`, ``total`` covers only the ranks'
# current microbatches, so the result still depends on how many of those a step has.
#
# Check it against one process
# ----------------------------
# Train both, with the balance loss.

reference, model = copy.deepcopy(initial), copy.deepcopy(initial)
spread(model.blocks.moe)
optimizers = [torch.optim.SGD(m.parameters(), lr=0.3) for m in (reference, model)]
losses = []
for rows in data.split(BATCH):
    reference.zero_grad()
    loss, layer = loss_on(reference, rows), reference.blocks.moe
    (loss + 0.1 * balance(layer.scores, layer.counts)).backward()
    losses.append(loss.item())

    model.zero_grad()
    loss, layer = loss_on(model, rows.chunk(world_size)[rank]), model.blocks.moe
    counts = total(layer.counts)
    (loss + 0.1 * balance(layer.scores, counts)).backward()
    average_gradients(model)
    for optimizer in optimizers:
        optimizer.step()

weights = reference.state_dict()
gap = max((p - weights[name]).abs().max() for name, p in model.named_parameters())
print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}; my weights differ by {gap:.0e}")
assert losses[-1] < 0.95 * losses[0], "the model must learn"
assert gap < 1e-5

# %%
# On GPUs and on several machines
# -------------------------------
# Each MoE layer makes four exchanges of rows in a step, two forward and two back, and
# each carries ``top`` rows for every token. The next layer waits for them, so this
# scheme needs fast links. And ``tolist()`` makes the CPU wait for a GPU's counts.
#
# This page spreads the experts over the whole job, drops no token however full an
# expert is, and builds all experts on each rank before it deletes most. A job with more
# ranks than experts needs copies of each, and a :doc:`group of ranks
# <../fsdp/process_groups>` that averages those.
#
# Recap
# -----
# - Exchange the counts, then the rows, then the results. Run experts on zero rows too.
# - Divide the experts' gradients by the number of ranks, and do not all-reduce them.
# - Compute the balance loss from the counts of all ranks.
#
# **Exercise.** ``clip_grad_norm_`` would see only this rank's experts, so each rank
# would scale the replicas by another factor. Compute the norm of the whole gradient.

# sphinx_gallery_fold = "Answer"
# Add the experts' squares over the ranks, and count the replicas' once. To clip, pass
# the result to torch.nn.utils.clip_grads_with_norm_.
squares = {name: p.grad.square().sum() for name, p in model.named_parameters()}
of_experts = sum(s for name, s in squares.items() if "experts" in name.split("."))
of_replicas = sum(s for name, s in squares.items() if "experts" not in name.split("."))
norm = (total(of_experts) + of_replicas).sqrt()
print(f"my own norm {(of_experts + of_replicas) ** 0.5:.5f}, the whole {norm:.5f}")
true = nn.utils.get_total_norm([p.grad for p in reference.parameters()])
torch.testing.assert_close(norm, true)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../debugging/check` makes this comparison for a script of your own.
