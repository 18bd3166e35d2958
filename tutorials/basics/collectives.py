"""
Exchange tensors with collectives
=================================

Four ranks try each way of exchanging tensors, with a picture of who holds what before
and after, and then build an all-reduce from sends and receives.

Read :doc:`ranks` first: it explains the setup cell. This table says which call to use.

================== ================== ===================== =====================
You want           On one rank        On every rank         A piece on each
================== ================== ===================== =====================
One rank's tensor  ``send``, ``recv`` ``broadcast``         ``scatter``
All ranks' tensors ``gather``         ``all_gather``        ``all_to_all_single``
Their sum          ``reduce``         ``all_reduce``        ``reduce_scatter``
================== ================== ===================== =====================
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_thumbnail_number = 4
# sphinx_gallery_shared = ["connect", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import os
import time
from typing import TypeAlias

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

SUPPORTED_RANKS = (2, 3, 4, 8)  # a ring needs at least two
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# Numbers that show where they came from
# --------------------------------------
# Each rank owns one row of a square table: 21 starts on rank 2, at position 1. One
# process can index the whole table, and so check what each :term:`collective` does.

positions = torch.arange(world_size, device=device)
table = 10 * positions[:, None] + positions
mine = table[rank].clone()
print(mine.tolist())

# %%
# ``check(name, before, after, expected)`` prints what this rank put in and got out, and
# asserts the result. ``draw`` pictures it. ``None`` stands for "nothing on this rank".

# sphinx_gallery_fold = "Checking and plotting code"
Held: TypeAlias = torch.Tensor | None
records: dict[str, list[list[int]]] = {}


def check(name: str, before: Held, after: Held, expected: Held) -> None:
    records[name] = [[] if t is None else t.flatten().tolist() for t in (before, after)]
    went_in, came_out = (str(values or "nothing") for values in records[name])
    print(f"{name:<14} {went_in:>16} -> {came_out}")
    torch.testing.assert_close(after, expected)


def draw(*names: str, alt: str) -> None:
    everyone: list = [None] * world_size
    dist.all_gather_object(everyone, records)
    if rank != 0:
        return
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    size = (7, len(names) * (0.55 + 0.33 * world_size))
    fig, axes = plt.subplots(len(names), 2, figsize=size, layout="constrained")
    for name, pair in zip(names, axes.reshape(-1, 2), strict=True):
        for when, ax in enumerate(pair):
            is_sum = when == 1 and "reduce" in name
            for r, held in enumerate(everyone):
                for column, value in enumerate(held[name][when]):
                    colour = "#BBBBBB" if is_sum else COLOURS[value // 10]
                    ax.barh(r, 0.92, left=column, color=colour, alpha=0.45)
                    ax.text(column + 0.46, r, value, ha="center", va="center", size=12)
            ax.set(title=f"{['Before', 'After'][when]} {name}", frame_on=False)
            ax.set(xticks=[], xlim=(0, world_size), ylim=(world_size - 0.5, -0.5))
            ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
            ax.tick_params(length=0)
    fig.set_label(alt)
    fig.savefig(f"{names[0]}.png", bbox_inches="tight")


# %%
# From one rank to all: broadcast and scatter
# -------------------------------------------
# :func:`~torch.distributed.broadcast` copies the tensor of one rank, ``src``, to all
# the others. They make the *same* call, with a tensor to be overwritten: collectives do
# not allocate their results. :func:`~torch.distributed.scatter` deals out a list.

copy = mine.clone() if rank == 0 else torch.empty_like(mine)
dist.broadcast(copy, src=0)
check("broadcast", mine if rank == 0 else None, copy, expected=table[0])

piece = torch.empty_like(mine[:1])
dist.scatter(piece, list(mine.split(1)) if rank == 0 else None, src=0)
check("scatter", mine if rank == 0 else None, piece, expected=table[0, [rank]])

draw("broadcast", "scatter", alt="Broadcast copies rank 0's row. Scatter deals it out.")

# %%
# A box has the colour of the rank that its number came from. Sums will be grey.
#
# Collecting: gather and all-gather
# ---------------------------------
# :func:`~torch.distributed.gather` is scatter in reverse: the rank ``dst`` receives a
# piece from each. With :func:`~torch.distributed.all_gather`, every rank does.

first = mine[:1]
pieces = [torch.empty_like(first) for _ in range(world_size)]
dist.gather(first, pieces if rank == 0 else None, dst=0)
got, wanted = (torch.cat(pieces), table[:, 0]) if rank == 0 else (None, None)
check("gather", first, got, expected=wanted)

pieces = [torch.empty_like(first) for _ in range(world_size)]
dist.all_gather(pieces, first)
check("all_gather", first, torch.cat(pieces), expected=table[:, 0])

draw("gather", "all_gather", alt="Gather fills rank 0. All-gather fills every rank.")

# %%
# Adding up: reduce, all-reduce and reduce-scatter
# ------------------------------------------------
# All three add up each column. :func:`~torch.distributed.reduce` gives the sums to one
# rank and :func:`~torch.distributed.all_reduce` to all, and both overwrite their
# argument. :func:`~torch.distributed.reduce_scatter` gives each rank one piece.

column_sums = table.sum(dim=0)

total = mine.clone()
dist.reduce(total, dst=0)  # elsewhere, total may be left with a partial sum
got, wanted = (total, column_sums) if rank == 0 else (None, None)
check("reduce", mine, got, expected=wanted)

total = mine.clone()
dist.all_reduce(total)
check("all_reduce", mine, total, expected=column_sums)

my_sum = torch.empty_like(first)
dist.reduce_scatter(my_sum, list(mine.split(1)))
check("reduce_scatter", mine, my_sum, expected=column_sums[[rank]])

alt = "The column sums end on rank 0, on every rank, or one to a rank."
draw("reduce", "all_reduce", "reduce_scatter", alt=alt)

# %%
# Imagine an :term:`all-gather` after the last picture, and you get the one above it.
# **An all-reduce is a reduce-scatter followed by an all-gather.** The ring further down
# is built on that, and so is :term:`FSDP`.
#
# From all to all
# ---------------
# In :func:`~torch.distributed.all_to_all_single`, every rank scatters at once, which
# transposes the table. :doc:`../expert_parallel/moe` sends tokens to experts this way.

column = torch.empty_like(mine)
dist.all_to_all_single(column, mine)
check("all_to_all", mine, column, expected=table[:, rank])

draw("all_to_all", alt="Each rank starts with a row of the table, and gets a column.")

# %%
# Between two ranks: send and recv
# --------------------------------
# :func:`~torch.distributed.send` and :func:`~torch.distributed.recv` are
# :term:`point-to-point` calls: only the two ranks concerned make them.

last = world_size - 1
if rank == 0:
    dist.send(mine, dst=last)
    check("send and recv", mine, None, expected=None)
elif rank == last:
    letter = torch.empty_like(mine)
    dist.recv(letter, src=0)
    check("send and recv", None, letter, expected=table[0])
else:
    check("send and recv", None, None, expected=None)

draw("send and recv", alt="Rank 0's row reaches the last rank, and no other.")

# %%
# Waiting for each other: barrier
# -------------------------------
# No rank leaves a :term:`barrier` until all have entered it, so the earliest waits the
# longest. It is for what happens *outside* PyTorch, such as a file that one rank writes
# and :doc:`the others read <../data_parallel/safe_code>`.

began = time.perf_counter()
dist.barrier()  # start together
time.sleep(0.1 * rank)
arrived = time.perf_counter()
dist.barrier()
print(f"waited {time.perf_counter() - arrived:.1f} s")

assert time.perf_counter() - began >= 0.1 * (world_size - 1), "none left early"

# %%
# Do other work meanwhile
# -----------------------
# With ``async_op=True``, a collective returns a handle at once, and goes on in the
# background. This is how DDP sends gradients while it computes the next ones.

total = mine.clone()
work = dist.all_reduce(total, async_op=True)
squares = mine**2  # any work that does not touch total
work.wait()
print(f"computed {squares.tolist()} while adding up {total.tolist()}")

torch.testing.assert_close(total, column_sums)

# %%
# A mistake: reading before ``wait()``
# ------------------------------------
# Until ``wait()`` returns, the tensor belongs to the backend. Reading it early raises
# no error, and often even gives the right answer. To make it go wrong every time, a
# second :term:`process group` holds the other ranks back until rank 0 has looked.

gate = dist.new_group(backend="gloo")
total = mine.clone()
if rank != 0:
    dist.barrier(group=gate)
work = dist.all_reduce(total, async_op=True)
if rank == 0:
    too_early = total.tolist()
    dist.barrier(group=gate)
work.wait()

if rank == 0:
    print(f"before wait(): {too_early}, after: {total.tolist()}")
    assert too_early != column_sums.tolist()
torch.testing.assert_close(total, column_sums)

# %%
# Build an all-reduce from a ring
# -------------------------------
# The obvious all-reduce sends everything through rank 0, whose load grows with every
# rank. In a *ring*, each rank only sends to the next. If all called ``send`` first,
# they :doc:`could all wait forever </errors/both_receive>`, so
# :func:`~torch.distributed.batch_isend_irecv` starts the send and the receive together.

sent: list[int] = []


def pass_on(outgoing: torch.Tensor) -> torch.Tensor:
    """Send a tensor to the next rank, and return the one from the rank before."""
    incoming = torch.empty_like(outgoing)
    send = dist.P2POp(dist.isend, outgoing, (rank + 1) % world_size)
    receive = dist.P2POp(dist.irecv, incoming, (rank - 1) % world_size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    sent.append(outgoing.nbytes)
    return incoming


# %%
# The first half is a :term:`reduce-scatter`. In each step a rank passes on one chunk,
# and *adds* the one that arrives to its own. It passes that sum on in the next step.

snapshots = [mine.tolist()]  # for the figure


def ring_reduce_scatter(tensor: torch.Tensor) -> None:
    chunks = tensor.chunk(world_size)  # views: changing one changes the tensor
    for step in range(1, world_size):
        incoming = pass_on(chunks[(rank - step) % world_size])
        chunks[(rank - step - 1) % world_size].add_(incoming)
        snapshots.append(tensor.tolist())


ring = mine.clone()
ring_reduce_scatter(ring)
print(f"{ring.tolist()}: position {rank} is finished")

torch.testing.assert_close(ring[rank], column_sums[rank])

# %%

# sphinx_gallery_fold = "Plotting code"
history: list = [None] * world_size
dist.all_gather_object(history, snapshots)
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    size = (0.45 * world_size**2, 0.8 + 0.4 * world_size)
    fig, axes = plt.subplots(1, world_size, figsize=size, sharey=True)
    for step, ax in enumerate(axes):
        for r, states in enumerate(history):
            for c, value in enumerate(states[step]):
                colour = COLOURS[c] if c == (r - step - 1) % world_size else "#DDDDDD"
                ax.barh(r, 0.92, left=c, color=colour, alpha=0.45)
                ax.text(c + 0.46, r, value, ha="center", va="center", size=11)
        ax.set(title=f"Step {step}" if step else "Start", xticks=[], frame_on=False)
        ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
        ax.tick_params(length=0)
    axes[0].invert_yaxis()
    fig.set_label(
        "The table after each step of the ring. In each column a running sum moves one "
        "rank down at every step, until the column sums lie on the diagonal."
    )
    fig.savefig("ring.png", bbox_inches="tight")

# %%
# Follow a colour: a running sum moves down a rank at each step, and grows by the number
# that it lands on. The second half is an all-gather. The finished chunks go round once
# more, and now *replace* what they find.


def ring_all_gather(tensor: torch.Tensor) -> None:
    chunks = tensor.chunk(world_size)
    for step in range(world_size - 1):
        incoming = pass_on(chunks[(rank - step) % world_size])
        chunks[(rank - step - 1) % world_size].copy_(incoming)


ring_all_gather(ring)
print(ring.tolist())

torch.testing.assert_close(ring, column_sums)

# %%
# What it costs
# -------------
# Predict first. With N ranks, each half takes N - 1 steps, and each step sends one Nth
# of the tensor. So every rank sends **2 (N - 1) / N times the tensor's size**. Count it
# on a larger tensor of random numbers, and check the sum against one process.

torch.manual_seed(0)
gradients = torch.randn(world_size, 1200).to(device)  # one row for each rank
ring = gradients[rank].clone()
sent.clear()
ring_reduce_scatter(ring)
ring_all_gather(ring)

predicted = 2 * (world_size - 1) * ring.nbytes // world_size
print(f"a tensor of {ring.nbytes:,} bytes took {len(sent)} sends")
print(f"predicted {predicted:,} bytes, counted {sum(sent):,}")

torch.testing.assert_close(ring, gradients.sum(dim=0))
assert (len(sent), sum(sent)) == (2 * (world_size - 1), predicted)

# %%
# However many ranks there are, none sends more than twice the tensor. The number of
# *steps* does grow. :doc:`/concepts/communication` turns both into seconds.
#
# On GPUs and on several machines
# -------------------------------
# The file stays as it is. NCCL :doc:`takes only GPU tensors
# </errors/cpu_tensor_on_nccl>` and its calls return once they are queued, so they are
# harder to time: :doc:`../scaling/throughput` has a benchmark.
#
# Recap
# -----
# - Every rank calls a collective, also those that only give or only receive.
# - After ``async_op=True``, leave the tensor alone until ``wait()``.
# - A ring all-reduce sends less than twice the tensor from each rank.
#
# **Exercise.** Write an all-reduce of ``gradients[rank]`` in which rank 0 collects all
# the tensors and sends each rank the sum. How much does the busiest rank send, against
# the ring's?

# sphinx_gallery_fold = "Answer"
# Rank 0 sends a whole tensor to each other rank. In the ring, no rank sends even two.
total, mine_sent = gradients[rank].clone(), 0
dist.reduce(total, dst=0)  # every other rank's tensor comes in
if rank == 0:
    for other in range(1, world_size):
        dist.send(total, dst=other)
        mine_sent += total.nbytes
    print(f"rank 0 sent {mine_sent:,} bytes, and in the ring {predicted:,}")
    assert 2 * mine_sent == world_size * predicted
else:
    dist.recv(total, src=0)
torch.testing.assert_close(total, gradients.sum(dim=0))

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../data_parallel/ddp` puts the all-reduce to work on gradients.
