"""
Spread a tensor over ranks with DTensor
=======================================

One small table is laid out over four ranks in each placement of a DTensor, moved from
layout to layout and multiplied, and always stays the table that one process has.

A DTensor is this rank's piece of a tensor, plus a note of how the pieces make up the
whole. Change the note, and it runs the collective for you. FSDP and tensor parallelism
are both built on this. Read :doc:`../basics/collectives` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import logging
import os
import time

import torch
import torch.distributed as dist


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

SUPPORTED_RANKS = (2, 4)  # the table's four rows must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# A piece, and a note of what it is a piece of
# --------------------------------------------
# Give each rank some rows of a table of the numbers 0 to 15. A :term:`DTensor` stores
# two facts with that piece:
#
# - a :term:`device mesh`, which arranges the ranks in a line or a grid, and
# - a :term:`placement` for each dimension of the mesh, which says how the tensor is
#   spread along it. ``Shard(0)`` means "cut along the tensor's dimension 0".

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

table = torch.arange(16.0, device=device).view(4, 4)
my_rows = table.chunk(world_size)[rank]
mesh = init_device_mesh(device.type, (world_size,))
by_rows = DTensor.from_local(my_rows, mesh, [Shard(0)])
print(f"shape {tuple(by_rows.shape)}, of which I hold {by_rows.to_local().tolist()}")

torch.testing.assert_close(by_rows.full_tensor(), table)

# %%
# A DTensor reports the shape of the *whole* tensor. There are two ways back to an
# ordinary one. ``to_local()`` gives this rank's piece, and is free. ``full_tensor()``
# gives the whole, and is a :term:`collective`: call it on every rank, or the job hangs.
#
# The three placements
# --------------------
# ``Shard(dim)``
#     Each rank holds a slice, called a :term:`shard`. The whole is the slices joined.
# ``Replicate()``
#     Each rank holds the whole.
# ``Partial()``
#     Each rank holds a tensor of the full shape, and the whole is their *sum*. It is a
#     result whose all-reduce has not happened yet.
#
# If you start from a whole tensor, :func:`~torch.distributed.tensor.distribute_tensor`
# does the cutting. It sends out rank 0's values. For the partial layout, make up some
# whole numbers that add up to the table.

from torch.distributed.tensor import Partial, Replicate, distribute_tensor

layouts = {
    "Shard(0)": by_rows,
    "Shard(1)": distribute_tensor(table, mesh, [Shard(1)]),
    "Replicate()": distribute_tensor(table, mesh, [Replicate()]),
    "Partial()": DTensor.from_local((table + rank) // world_size, mesh, [Partial()]),
}
for tensor in layouts.values():
    torch.testing.assert_close(tensor.full_tensor(), table)
print(*(f"{k}: {tuple(t.to_local().shape)}" for k, t in layouts.items()), sep="  ")

# %%


# sphinx_gallery_fold = "Plotting code"
def draw(tensors: dict[str, DTensor], file: str, alt: str) -> None:
    """Draw what each rank holds of each tensor. All ranks must call this."""
    held: list[list[torch.Tensor]] = [[] for _ in range(world_size)]
    dist.all_gather_object(held, [t.to_local().cpu() for t in tensors.values()])
    if rank != 0:
        return
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    size = (1.5 + 1.35 * world_size, 0.3 + 1.35 * len(tensors))
    fig, axes = plt.subplots(len(tensors), world_size, figsize=size, squeeze=False)
    for line, name in enumerate(tensors):
        for r, ax in enumerate(axes[line]):
            values = held[r][line].int().flatten().tolist()
            # In a shard of the table, each value is its own position.
            cells = dict(
                zip(range(16) if len(values) == 16 else values, values, strict=True)
            )
            for cell in range(16):
                y, x = divmod(cell, 4)
                fill = (COLOURS[r], 0.45) if cell in cells else ("black", 0.05)
                ax.barh(-y, 0.92, 0.92, x - 0.46, color=fill)
                ax.text(x, -y, cells.get(cell, ""), ha="center", va="center")
            ax.set(xticks=[], yticks=[], frame_on=False, aspect="equal")
            ax.set_title(f"rank {r}" if line == 0 else "", size=11)
        axes[line, 0].set_ylabel(name, rotation=0, ha="right", va="center", size=11)
    fig.subplots_adjust(wspace=0.08, hspace=0.08)
    fig.set_label(alt)
    fig.savefig(file, bbox_inches="tight")


draw(
    layouts,
    "placements.png",
    "What each rank holds of a 4 by 4 table: rows under Shard(0), columns under "
    "Shard(1), everything under Replicate, and a full table of addends under Partial.",
)

# %%
# Each line of the figure is the same table. In the last line, add up the bottom right
# corner over the ranks, and you get 15.
#
# Change the placement
# --------------------
# ``redistribute`` keeps the value and changes the layout. You name the placement, and
# DTensor picks the collective. Predict each from the figure: from shards to copies,
# every rank needs the others' pieces, which is an :term:`all-gather`. From rows to
# columns is an all-to-all, though on the CPU DTensor gathers everything instead.
# :class:`~torch.distributed.tensor.debug.CommDebugMode` counts what really runs.

from torch.distributed.tensor.debug import CommDebugMode


def calls(counter: CommDebugMode) -> str:
    kinds = ["all_gather", "all_reduce", "reduce_scatter", "alltoall"]
    ops = [str(op) for op, n in counter.get_comm_counts().items() for _ in range(n)]
    return ", ".join(next((k for k in kinds if k in op), op) for op in ops) or "nothing"


# DTensor would log a warning about the CPU's all-gather.
logging.getLogger("torch.distributed.tensor._collective_utils").setLevel(logging.ERROR)

moves = [
    ("Shard(0)", "Replicate()", "all_gather"),
    ("Replicate()", "Shard(0)", "nothing"),
    ("Partial()", "Replicate()", "all_reduce"),
    ("Partial()", "Shard(0)", "reduce_scatter"),
    ("Shard(0)", "Shard(1)", "all_gather" if device.type == "cpu" else "alltoall"),
]
for source, goal, predicted in moves:
    with CommDebugMode() as counter:
        moved = layouts[source].redistribute(placements=layouts[goal].placements)
    print(f"{source:11} -> {goal:11}  {calls(counter)}")
    assert calls(counter) == predicted
    torch.testing.assert_close(moved.to_local(), layouts[goal].to_local())

# %%
# These few lines describe most of distributed training. DDP takes gradients from
# ``Partial`` to ``Replicate``. :term:`FSDP` takes weights from ``Shard`` to
# ``Replicate``, and gradients from ``Partial`` to ``Shard``: a :term:`reduce-scatter`,
# which stops halfway through an :term:`all-reduce`.
#
# Compute with DTensors
# ---------------------
# Ordinary operations work on DTensors. Each rank computes on its own pieces, and
# DTensor works out the placement of the result. Multiply the table by itself, with the
# two factors laid out in three ways.

products = [
    ("Shard(0)", "Replicate()", Shard(0)),
    ("Replicate()", "Shard(1)", Shard(1)),
    ("Shard(1)", "Shard(0)", Partial()),
]
for left, right, placement in products:
    with CommDebugMode() as counter:
        product = layouts[left] @ layouts[right]
    print(f"{left:11} @ {right:11} = {product.placements[0]!r:12}  {calls(counter)}")
    assert (product.placements, calls(counter)) == ((placement,), "nothing")
    torch.testing.assert_close(product.full_tensor(), table @ table)

# %%
# None of them sent anything. Some rows of the left factor give those rows of the
# product, and some columns of the right factor give those columns. In the third case
# the cut runs through the dimension that the product sums over, so each rank has some
# of the terms of every entry. That is where partial tensors come from.
#
# When an operation cannot work on the pieces, DTensor redistributes first, without
# telling you. Doubling the terms doubles their sum, but the square of a sum is not the
# sum of the squares.

with CommDebugMode() as doubling:
    doubled = product * 2
with CommDebugMode() as squaring:
    squared = product.square()
print(f"doubling sends {calls(doubling)}; squaring sends {calls(squaring)}")

assert doubling.get_total_counts() == 0 < squaring.get_total_counts()
torch.testing.assert_close(doubled.full_tensor(), 2 * (table @ table))
torch.testing.assert_close(squared.full_tensor(), (table @ table).square())

# %%
# A poor choice of placements costs time and not correctness. But any operation on a
# DTensor may be a collective, so all ranks must run it.
#
# A mesh with two dimensions
# --------------------------
# Arrange the ranks in a grid, and a tensor takes one placement for each of the grid's
# dimensions. The number in ``Shard(...)`` is still a dimension of the *tensor*.
# Indexing the mesh by name gives the line of ranks through this one.

grid = init_device_mesh(device.type, (world_size // 2, 2), mesh_dim_names=("dp", "tp"))
print(f"mesh {grid.mesh.tolist()}:", end=" ")
print(f"my dp ranks {grid['dp'].mesh.tolist()}, my tp ranks {grid['tp'].mesh.tolist()}")

copies = distribute_tensor(table, grid, [Replicate(), Shard(0)])
tiles = distribute_tensor(table, grid, [Shard(0), Shard(1)])

dp, tp = grid.get_coordinate()
torch.testing.assert_close(copies.to_local(), table.chunk(2)[tp])
torch.testing.assert_close(
    tiles.to_local(), table.chunk(grid.size(0))[dp].chunk(2, 1)[tp]
)
draw(
    {"[Replicate(),\nShard(0)]": copies, "[Shard(0),\nShard(1)]": tiles},
    "mesh_2d.png",
    "On a two-dimensional mesh, Replicate with Shard(0) gives each pair of ranks the "
    "top and the bottom half. Shard(0) with Shard(1) gives each rank its own tile.",
)

# %%
# In the first line each pair of ranks shares one copy of the table. That is
# :term:`hybrid sharding`. In the second line each rank has its own tile, as when FSDP
# and tensor parallelism cut the same weight.
#
# When the size does not divide
# -----------------------------
# Shards follow :func:`torch.chunk`: the last ones get what is left, even nothing.
# ``from_local`` sees only one piece, and assumes that all are of that size. So with
# uneven pieces, tell it the whole tensor's ``shape`` and ``stride``.

piece = distribute_tensor(table.flatten()[:5], mesh, [Shard(0)]).to_local()
guessed = DTensor.from_local(piece, mesh, [Shard(0)])
told = DTensor.from_local(piece, mesh, [Shard(0)], shape=torch.Size([5]), stride=(1,))
print(f"I hold {piece.tolist()}; guessed length {len(guessed)}, told {len(told)}")
assert len(guessed) != 5 and told.full_tensor().tolist() == [0, 1, 2, 3, 4]

# %%
# A mistake: a placement that is not true
# ---------------------------------------
# ``from_local`` does not check the values either. A placement is a promise that you
# make. Here each rank draws its own random weights, and calls them replicated.

torch.manual_seed(rank)
weights = torch.randint(10, (4, 4)).to(table)
claimed = DTensor.from_local(weights, mesh, [Replicate()])

result = (by_rows @ claimed).full_tensor()
error = (result - table @ claimed.full_tensor()).abs().max()
print(f"my first row of weights: {weights[0].tolist()}, product off by {error:.0f}")
assert error > 0

# %%
# There is no error message. Each rank multiplied its rows by a different matrix, so the
# result is the product with none of them. ``distribute_tensor`` makes the promise true,
# because it sends rank 0's values to all.

shared = distribute_tensor(weights, mesh, [Replicate()])
first_row = shared.to_local()[0].tolist()
error = ((by_rows @ shared).full_tensor() - table @ shared.full_tensor()).abs().max()
print(f"my first row of weights: {first_row}, product off by {error:.0f}")
assert error == 0

# %%
# For the same reason, DTensor does not guess what an ordinary tensor is, such as a mask
# or a buffer inside a model. Say what it is, with ``from_local``.

try:
    by_rows + table
except RuntimeError as refusal:
    print(str(refusal).split(",")[0])
else:
    raise AssertionError("DTensor should refuse an ordinary tensor")

total = by_rows + DTensor.from_local(table, mesh, [Replicate()])
torch.testing.assert_close(total.full_tensor(), 2 * table)

# %%
# On GPUs and on several machines
# -------------------------------
# The file stays as it is, because the mesh takes its type from ``device``. The *last*
# mesh dimension joins the closest GPUs, as :doc:`../fsdp/process_groups` shows.
#
# Recap
# -----
# - A DTensor is a local piece, a mesh, and one placement for each mesh dimension.
# - ``Shard`` pieces are joined, ``Partial`` pieces are added, and ``Replicate`` pieces
#   are each the whole.
# - ``redistribute`` and ``full_tensor`` are collectives, and other operations may be.
# - ``from_local`` believes you. ``distribute_tensor`` sends rank 0's values.
#
# **Exercise.** What are the placements of ``by_rows.sum(dim=1)``,
# ``by_rows.sum(dim=0)`` and ``by_rows.T``? Which of them communicate?

# sphinx_gallery_fold = "Answer"
# Each rank can add up its own rows. It has only some terms of every column's sum. And a
# transpose turns rows into columns. None communicates: the partial sum is reduced only
# when you need it.
with CommDebugMode() as counter:
    found = [t.placements[0] for t in (by_rows.sum(1), by_rows.sum(0), by_rows.T)]
print(found, "sent", calls(counter))
assert (found, calls(counter)) == ([Shard(0), Partial(), Shard(1)], "nothing")

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`transformer` uses the second and third product above to split the layers
# of a model.
