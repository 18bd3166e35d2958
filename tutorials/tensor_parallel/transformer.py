"""
Split a transformer's layers with tensor parallelism
====================================================

Four ranks each hold a quarter of every large matrix in a transformer's blocks, and
train to the same weights as one process.

Give ``parallelize_module`` a plan that splits the first layer of each pair by columns
and the second by rows, and give all ranks the *same* batch. You will see why that
works, count its collectives, and then split the activations and the loss too. Read
:doc:`dtensor` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "GPT", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pydoc_data.topics import topics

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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 4 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4)  # the four attention heads must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# The reference: one process
# --------------------------
# The model is that of :doc:`../fsdp/fully_shard`, with its head tied to its embedding.
# Each block has an attention part with the layers ``q``, ``k``, ``v`` and ``out``, and
# a feed-forward part with ``up`` and ``down``. A LayerNorm opens each part.

# sphinx_gallery_fold = "The model and data from the FSDP tutorial"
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


SAMPLES, BATCH = 192, 32
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


# %%
# One loop serves the whole page. It turns ``foreach`` off, because that fast path
# cannot update DTensors and ordinary parameters in one call.


def train(model: nn.Module, clip: Callable) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    losses = []
    for rows in data.split(BATCH):
        optimizer.zero_grad()
        loss = loss_on(model, rows)
        loss.backward()
        clip(list(model.parameters()), max_norm=0.5)
        optimizer.step()
        losses.append(loss.item())
    return losses


DEPTH = 2
torch.manual_seed(0)
initial = GPT(DEPTH).to(device)
reference = copy.deepcopy(initial)
reference_losses = train(reference, nn.utils.clip_grad_norm_)
print(f"loss {reference_losses[0]:.3f} -> {reference_losses[-1]:.3f}")
assert reference_losses[-1] < 0.9 * reference_losses[0], "the model must learn"

# %%
# Split two layers by hand
# ------------------------
# In :term:`tensor parallelism`, all ranks work on the same batch, and each computes a
# part of a layer. Take the feed-forward part, ``down(gelu(up(x)))``.
#
# Give each rank some of the *outputs* of ``up``. In ``x @ W`` these are columns of
# ``W``: a **column split**. (``nn.Linear`` stores ``W`` transposed, so the code cuts
# dimension 0.) Then give it the matching *inputs* of ``down``: a **row split**. The
# result has only some terms of each sum, and one :term:`all-reduce` completes it.

up, down = copy.deepcopy(initial.blocks[0].up), copy.deepcopy(initial.blocks[0].down)
x = torch.randn(2, CONTEXT, WIDTH).to(device).requires_grad_()
expected = down(F.gelu(up(x)))


def my_share(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.detach().chunk(world_size, dim)[rank].requires_grad_()


my_x, my_up = x.detach().requires_grad_(), my_share(up.weight, 0)
hidden = F.gelu(F.linear(my_x, my_up, my_share(up.bias, 0)))
my_down = my_share(down.weight, 1)
partial = F.linear(hidden, my_down)
output = partial.detach().clone()
dist.all_reduce(output)
output += down.bias.detach()  # after the sum, or it would count once for each rank

print(f"one number: my part {partial[0, 0, 0]:+.4f},", end=" ")
print(f"sum with bias {output[0, 0, 0]:+.4f}, one process {expected[0, 0, 0]:+.4f}")
torch.testing.assert_close(output, expected)

# %%
# Two layers took one collective, and no rank ever held all hidden features. The
# backward pass is the mirror image. Each rank gets the finished gradients of its own
# weights, but only a part of the gradient of ``x``, which all ranks used.

upstream = torch.randn(expected.shape).to(device)  # stands for the later layers
expected.backward(upstream)
partial.backward(upstream)
torch.testing.assert_close(my_up.grad, my_share(up.weight.grad, 0))
torch.testing.assert_close(my_down.grad, my_share(down.weight.grad, 1))

print(f"gradient of x: my part {my_x.grad[0, 0, 0]:+.4f},", end=" ")
dist.all_reduce(my_x.grad)
print(f"sum {my_x.grad[0, 0, 0]:+.4f}, one process {x.grad[0, 0, 0]:+.4f}")
torch.testing.assert_close(my_x.grad, x.grad)

# %%
# Attention splits in the same way. A column split of ``q``, ``k`` and ``v`` gives each
# rank whole heads, which do not depend on each other, and ``out`` is the row split.
#
# Let ``parallelize_module`` do it
# --------------------------------
# :func:`~torch.distributed.tensor.parallel.parallelize_module` takes a *plan*: a
# dictionary from module paths to styles, in which ``*`` matches any name. It turns
# those modules' parameters into DTensors, and adds the collectives for both passes.

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)

mesh = init_device_mesh(device.type, (world_size,))
columns = {f"blocks.*.{name}": ColwiseParallel() for name in ["q", "k", "v", "up"]}
rows = {f"blocks.*.{name}": RowwiseParallel() for name in ["out", "down"]}
model = parallelize_module(copy.deepcopy(initial), mesh, columns | rows)

LAYERS = ["q", "k", "v", "out", "up", "down"]
weights = {name: model.blocks[0].get_submodule(name).weight for name in LAYERS}
for name, weight in weights.items():
    shape, mine = tuple(weight.shape), tuple(weight.to_local().shape)
    print(f"{name:4} {weight.placements[0]!r}: I hold {mine} of {shape}")
    assert weight.to_local().numel() * world_size == weight.numel()

# %%

# sphinx_gallery_fold = "Plotting code"
owners = {  # each rank fills its shard with its own number
    name: DTensor.from_local(
        torch.full_like(weight.to_local(), rank), mesh, weight.placements
    ).full_tensor()
    for name, weight in weights.items()
}
if rank == 0:
    import matplotlib.pyplot as plt
    from matplotlib.colors import ListedColormap

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(8, 4.2))
    style = {"cmap": ListedColormap(COLOURS), "vmin": 0, "vmax": 8, "alpha": 0.45}
    corners = [(0, 0), (0, 48), (0, 96), (52, 48), (108, 48), (256, 0)]
    for (name, owner), (left, top) in zip(owners.items(), corners, strict=True):
        matrix = owner.T.cpu()  # as in x @ W
        height, width = matrix.shape
        ax.imshow(matrix, extent=(left, left + width, top + height, top), **style)
        ax.text(left + width / 2, top - 3, name, ha="center", size=12)
        for r in range(world_size):
            down_by, right_by = (matrix == r).nonzero().float().mean(dim=0) + 0.5
            label = r if width == height else f"rank {r}"
            ax.text(left + right_by, top + down_by, label, ha="center", va="center")
    for start, end in [(35, 49), (239, 253)]:
        ax.annotate("", (end, 64), (start, 64), arrowprops={"arrowstyle": "->"})
    ax.text(42, 142, "attention", ha="center", size=12, weight="bold")
    ax.text(198, 142, "feed-forward", ha="center", size=12, weight="bold")
    ax.set(xlim=(-2, 290), ylim=(146, -12))
    ax.axis("off")
    fig.set_label(
        "The six weight matrices of a block, coloured by the rank that holds each "
        "part. q, k, v and up are cut into columns; out and down are cut into rows."
    )
    fig.savefig("tensor_parallel.png", bbox_inches="tight")

# %%
# The figure draws each matrix as the ``W`` of ``x @ W``. What a rank's columns produce
# is what its rows consume, so nothing is sent along the arrows.
#
# There, your ``forward`` sees ordinary tensors with this rank's features only. So let
# it work out the number of heads, as ``Block`` does with ``unflatten(-1, (-1, HEAD))``.
# And keep ``q``, ``k`` and ``v`` as three layers. Many GPTs fuse them into one, whose
# column split gives rank 0 only queries, and ``chunk(3)`` does not notice.

fused = nn.Linear(WIDTH, 3 * WIDTH).to(device)
_, keys, _ = fused(x).chunk(3, dim=-1)
_, my_keys, _ = parallelize_module(fused, mesh, ColwiseParallel())(x).chunk(3, dim=-1)
gap = (my_keys - my_share(keys, -1)).abs().max()
print(f"from a fused layer, my keys have the right shape and are off by {gap:.1f}")
assert gap > 0.1

# %%
# Check it against one process
# ----------------------------
# All ranks compute the same loss, so there is nothing to average. Only the clipping
# changes: ``clip_grad_norm_`` cannot mix DTensors with ordinary tensors, so take one
# norm for each kind.


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def clip(parameters: list[nn.Parameter], max_norm: float) -> None:
    split = [p for p in parameters if isinstance(p, DTensor)]
    for p in split:  # finish any pending sum: torch 2.11 clips a partial one wrongly
        p.grad = p.grad.redistribute(placements=p.placements)
    kinds = [split, [p for p in parameters if not isinstance(p, DTensor)]]
    norms = [whole(nn.utils.get_total_norm(p.grad for p in kind)) for kind in kinds]
    for kind in kinds:
        nn.utils.clip_grads_with_norm_(kind, max_norm, torch.hypot(*norms))


def check(model: nn.Module, losses: list[float]) -> None:
    state = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(state, reference.state_dict())
    torch.testing.assert_close(losses, reference_losses, rtol=0, atol=1e-5)
    gap = max((state[n] - p).abs().max() for n, p in reference.named_parameters())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, weights differ by {gap:.1e}")


check(model, train(model, clip))

# %%
# What it costs
# -------------
# Predict first. In the forward pass each row split ends in an all-reduce: two for each
# block. In the backward pass each column split all-reduces the gradient of its input:
# four for each block. Each of them moves a whole :term:`activation`.

# sphinx_gallery_fold = "Counting the collectives of each pass"
from torch.distributed.tensor.debug import CommDebugMode

warnings.filterwarnings("ignore", "Full backward hook")  # from CommDebugMode's hooks


def count(model: nn.Module, forward: dict[str, int], backward: dict[str, int]) -> None:
    """Count the collectives of each pass, and compare them with a prediction."""
    with CommDebugMode() as going:
        loss = loss_on(model, data[:BATCH])
    with CommDebugMode() as returning:
        loss.backward()
    for name, mode, predicted in [
        ("forward", going, forward),
        ("backward", returning, backward),
    ]:
        counted: Counter[str] = Counter()
        for op, calls in mode.get_comm_counts().items():
            counted["_".join(op.__name__.split("_")[:2])] += calls
        for kind, calls in predicted.items():
            print(f"{name:8} {kind:14} predicted {calls}, counted {counted[kind]}")
        assert counted == Counter(predicted), counted


# %%

count(model, forward={"all_reduce": 2 * DEPTH}, backward={"all_reduce": 4 * DEPTH})

# %%
# Backward there are four and not two, because ``q``, ``k`` and ``v`` do not know that
# they share an input. The next plan mends that on the way.
#
# Sequence parallelism
# --------------------
# Outside the split layers, every rank still repeats the same norms and additions on
# full activations. These treat each position on its own, so in :term:`sequence
# parallelism` each rank keeps only some *positions* there: ``Shard(1)``.
#
# Each all-reduce falls into its two halves. A row split ends in a
# :term:`reduce-scatter`, and after the next norm an :term:`all-gather` brings all
# positions back. It hands on a DTensor, so that autograd adds up the gradients from
# ``q``, ``k`` and ``v`` first, and reduces them once.

from torch.distributed.tensor.parallel import (
    PrepareModuleInput,
    PrepareModuleOutput,
    SequenceParallel,
)

NORMS = ["blocks.*.norm1", "blocks.*.norm2", "norm"]
keep_my_positions = PrepareModuleInput(
    input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
)
gather_positions = PrepareModuleOutput(
    output_layouts=Shard(1), desired_output_layouts=Replicate(), use_local_output=False
)
plan = {
    "blocks.0": keep_my_positions,  # not "blocks": a ModuleList is never called
    **{path: SequenceParallel() for path in NORMS},
    **columns,
    **{path: RowwiseParallel(output_layouts=Shard(1)) for path in rows},
}
lean = parallelize_module(copy.deepcopy(initial), mesh, plan)
lean = parallelize_module(lean, mesh, dict.fromkeys(NORMS, gather_positions))

# %%
# Loss parallelism
# ----------------
# With a real vocabulary, the logits are the largest activation of all. A column split
# of the head gives each rank those of some tokens. Inside
# :func:`~torch.distributed.tensor.parallel.loss_parallel`, ``cross_entropy`` and its
# backward pass work on these shards without gathering them.
#
# Splitting a layer gives it a new parameter, which **unties** the head with no warning.
# So cut the embedding along the vocabulary too, and tie the two again.

from torch.distributed.tensor.parallel import loss_parallel

parallelize_module(lean, mesh, {"head": ColwiseParallel(use_local_output=False)})
print("tied after splitting the head:", lean.head.weight is lean.embed.weight)
parallelize_module(lean, mesh, {"embed": RowwiseParallel(input_layouts=Replicate())})
lean.head.weight = lean.embed.weight
with loss_parallel():
    check(lean, train(lean, clip))

# %%
# The weights match again. Here are the shapes that a rank holds, under the first plan
# and then under this one.


# sphinx_gallery_fold = "Noting the shapes"
def local_shapes(model: nn.Module) -> tuple[torch.Size, torch.Size]:
    shapes = []
    with model.blocks[0].register_forward_hook(lambda _, x, y: shapes.append(y.shape)):
        logits = model(data[:BATCH, :-1].to(device))
    logits = logits.to_local() if isinstance(logits, DTensor) else logits
    print(f"between blocks {tuple(shapes[0])}, logits {tuple(logits.shape)}")
    return shapes[0], logits.shape


for before, after in zip(local_shapes(model), local_shapes(lean), strict=True):
    assert before.numel() == after.numel() * world_size

# %%
# Predict the collectives again. Forward, there is an all-gather after each norm and a
# reduce-scatter after each row split. The embedding adds one all-reduce, and the loss
# three small ones. Backward, each all-gather becomes a reduce-scatter and the reverse,
# and one more all-gather undoes ``keep_my_positions``.

norms, row_splits = 2 * DEPTH + 1, 2 * DEPTH
lean.zero_grad()
with loss_parallel():
    count(
        lean,
        forward={"all_gather": norms, "reduce_scatter": row_splits, "all_reduce": 4},
        backward={"all_gather": row_splits + 1, "reduce_scatter": norms},
    )
print(f"a norm's gradient is {lean.norm.weight.grad.placements[0]!r}")
assert lean.norm.weight.grad.placements[0].is_partial()

# %%
# There are more calls, but most are half an all-reduce. The last line shows a small
# debt: each rank's norms saw only its own positions, so their gradients are partial.
# DTensor reduces them when they are used.
#
# A mistake: different rows on each rank
# --------------------------------------
# Under DDP each rank loads its own rows and draws its own dropout masks. Here the
# all-reduce would then add up parts that belong to *different* inputs. Put dropout
# after the embedding, and compare the first plan with the reference, which by now has
# the same weights.


@torch.no_grad()
def output_of(model: nn.Module, start: int, seed: int) -> torch.Tensor:
    torch.manual_seed(seed)
    with model.embed.register_forward_hook(lambda _, x, y: F.dropout(y, 0.1)):
        return model(data[start : start + BATCH, :-1].to(device))


cases = {"own rows": (rank * BATCH, 0), "own seed": (0, rank), "all alike": (0, 0)}
for name, case in cases.items():
    gap = (output_of(model, *case) - output_of(reference, *case)).abs().max()
    print(f"{name:9}: logits off by {gap:.1e}")
    assert (gap < 1e-4) == (name == "all alike")

# %%
# The shapes fit, so nothing complains. Under this plan, all ranks of a group need the
# same rows and the same seed.
#
# On GPUs and on several machines
# -------------------------------
# The file stays as it is. These collectives come several times in every block, and the
# next layer waits for each. So keep a group within one machine, where :doc:`the links
# are fastest </concepts/communication>`. :doc:`../scaling/three_d` adds FSDP across
# machines.
#
# Recap
# -----
# - Pair a column split with a row split. The pair needs one all-reduce in each pass.
# - Sequence parallelism shards the activations between the pairs, and loss parallelism
#   the logits. Tie a split head again.
# - All ranks of the group take the same batch.
#
# **Exercise.** Turn the feed-forward pair around: a row split of ``up``, then a column
# split of ``down``. Which collectives does its forward pass need?

# sphinx_gallery_fold = "Answer"
# Two. up now gives partial sums, and the GELU of a sum is not the sum of the GELUs, so
# it takes an all-reduce, of a tensor four times as wide as before. Then down leaves
# each rank some of the output features, and an all-gather joins them. This is why the
# column split comes first.
backwards = {
    "0": RowwiseParallel(input_layouts=Replicate()),
    "2": ColwiseParallel(output_layouts=Replicate()),
}
pair = parallelize_module(nn.Sequential(up, nn.GELU(), down), mesh, backwards)
with torch.no_grad(), CommDebugMode() as mode:
    torch.testing.assert_close(pair(x), expected)
made = [op.__name__ for op in mode.get_comm_counts()]
print(made)
assert mode.get_total_counts() == 2 and "reduce" in made[0] and "gather" in made[1]

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../context_parallel/ring_attention` splits the positions inside attention
# too.
