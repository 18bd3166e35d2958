"""
Run one script on four ranks
============================

Four copies of this file start, find each other, and add up their numbers to get the
answer that one process gets.

You will learn what a rank, a local rank, the world size and a backend are, what each
line of the setup cell does, and how to make your first collective call. You need to
know some PyTorch, and nothing about distributed computing. No GPU is needed.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "COLOURS"]

# %%
# One file, several processes
# ---------------------------
# Distributed PyTorch has no main program that hands out work. A *launcher*, usually
# ``torchrun``, starts your file several times. Each copy is an ordinary Python
# *process* with its own memory and its own variables, and each runs every line, from
# top to bottom.
#
# The copies differ in one way only: the launcher gives each its own environment
# variables. Under every cell on this site you see what each process printed.

import os

for name in ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"]:
    print(f"{name}={os.environ.get(name)}", end="  ")
print()

# %%
# One cell ran, and it printed four different lines.
#
# ``RANK``
#     The number of this process, from 0 up. A process is called a :term:`rank` after
#     it: "rank 2" is the process with ``RANK=2``.
# ``WORLD_SIZE``
#     How many ranks the job has, over all machines: its :term:`world size`.
# ``LOCAL_RANK``
#     The number of this process *on its own machine*. The :term:`local rank` picks the
#     GPU. On one machine it equals the rank. On two machines with four GPUs each, rank
#     5 has local rank 1.
# ``MASTER_ADDR``
#     With ``MASTER_PORT``, the address at which the ranks meet.
#
# The setup cell
# --------------
# So far the processes know their numbers, but not each other. This cell connects them.
# It opens every tutorial that runs on several ranks, folded away after this one. You
# can copy it into your own scripts, with the ``import os`` from above.

import atexit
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

# %%
# Under plain ``python`` there is no ``RANK``, so the script stops and prints the right
# command. Under a launcher, ``connect`` does three things.
#
# 1. **It tries this rank's GPU.** The :term:`backend` is the library that moves tensors
#    between ranks. NCCL moves GPU tensors, and needs a working GPU for each rank;
#    ``LOCAL_WORLD_SIZE`` is the number of ranks on this machine.
# 2. **It compares notes,** through the :term:`store` at ``MASTER_ADDR``. If any rank
#    has a problem, as on a laptop, a Mac or a machine with one card, all of them use
#    the CPU and the gloo backend.
# 3. **It joins the other ranks.** :func:`torch.distributed.init_process_group` waits
#    until all of them have arrived. They then form the default :term:`process group`.
#
# The precision line is there for this site's checks. It turns off TF32, a faster and
# coarser way to multiply that :func:`torch.set_float32_matmul_precision` describes.
# The pause at exit is explained at the end of this page.
#
# From here on the code says ``device`` and never "cuda" or "cpu", which is why the same
# file runs on both.

assert (dist.get_rank(), dist.get_world_size()) == (rank, world_size)
print(f"{world_size} ranks on {device.type}, connected by {dist.get_backend()}")

# %%
# All ranks printed the same text, so the site shows it once, labelled with all of
# them. In a terminal you see it once for each rank, in no fixed order.
#
# Give each rank a share of the work
# ----------------------------------
# The task is to add up the rows of a table. First comes the answer from one process,
# with no distributed code. Every tutorial has such a *reference*, and has to match it.
#
# Each rank makes the same table, because each uses the same seed.

torch.manual_seed(0)
table = torch.randint(1, 10, (2 * world_size, 3)).to(device)
reference = table.sum(dim=0)
print("one process:", reference.tolist())

# %%
# Now each rank adds up only two rows. The code is the same everywhere, but ``rank``
# differs, so the rows do too. Nearly all distributed code divides its work this way.

my_rows = table[2 * rank : 2 * rank + 2]
partial = my_rows.sum(dim=0)
print(f"rows {my_rows.tolist()} add up to {partial.tolist()}")

# %%
# No rank has the answer yet, and none can read another's ``partial``. They have to
# communicate.
#
# Your first all-reduce
# ---------------------
# A :term:`collective` is a call that all ranks of a group make together. The most
# common one is :func:`torch.distributed.all_reduce`. It adds up a tensor across the
# ranks, element by element, and writes the sum into that same tensor on every rank.

total = partial.clone()
dist.all_reduce(total)
print(f"before {partial.tolist()}, after {total.tolist()}")

torch.testing.assert_close(total, reference)

# %%
# Every rank started with different numbers, and ends with the reference. The last line
# checks that on every rank: if it failed on any, this page would not have been built.
#
# To draw what happened, rank 0 needs everyone's values. A second collective,
# :func:`torch.distributed.all_gather`, gives each rank a copy of every rank's tensor.

mine = torch.stack([partial, total])
everyone = [torch.empty_like(mine) for _ in range(world_size)]
dist.all_gather(everyone, mine)

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(1, 2, figsize=(7, 0.8 + 0.5 * world_size), sharey=True)
    for when, (ax, title) in enumerate(zip(axes, ["Before", "After"], strict=True)):
        for r, values in enumerate(everyone):
            for column, value in enumerate(values[when].tolist()):
                ax.barh(r, 0.92, left=column, color=COLOURS[r % 8], alpha=0.45)
                ax.text(column + 0.46, r, value, ha="center", va="center", size=13)
        ax.set(title=f"{title} all_reduce", xticks=[], frame_on=False)
        ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
        ax.tick_params(length=0)
    axes[0].invert_yaxis()
    fig.set_label(
        "Each rank's three numbers before and after the all-reduce. They differ "
        "before; afterwards every rank holds the sum of each column."
    )
    fig.savefig("all_reduce.png", bbox_inches="tight")

# %%
# Add up a column on the left, and you get the number that fills that column on the
# right. Data parallel training is this picture with gradients in the boxes.
#
# A mistake: using the return value
# ---------------------------------
# Most PyTorch functions return their result. ``all_reduce`` changes its argument and
# returns ``None``. So code that passes a temporary tensor throws the sum away, and
# nothing complains.

loss = partial[0].float()
returned = dist.all_reduce(loss / world_size)  # the sum lands in a temporary
print(f"returned {returned}, and loss is still {loss.item():.2f}")

# %%
# Each rank still has its own number, and would log it as "the mean loss". Keep a name
# for the tensor that you pass in.

mean_loss = loss / world_size
dist.all_reduce(mean_loss)
print(f"mean over ranks: {mean_loss.item():.2f}")

torch.testing.assert_close(mean_loss, reference[0] / world_size)

# %%
# The rule: every rank makes every call
# -------------------------------------
# A collective waits for all ranks. If you put one under ``if rank == 0:``, rank 0
# waits for partners that never come, and :doc:`the job hangs </errors/gloo_timeout>`.
# Notice how the figure was made: *all* ranks gathered, and only rank 0 drew.
#
# All ranks must make the same collective calls, in the same order, with tensors of the
# same shape and dtype. Most hangs come from breaking this rule, and
# :doc:`../debugging/flight_recorder` shows how to find the rank that did.
#
# On GPUs and on several machines
# -------------------------------
# The file stays as it is. With a GPU for each rank the setup cell picks NCCL, and the
# tensors live on the GPUs.
#
# On several machines, you start ``torchrun`` once on each. ``RANK`` then runs across
# all of them, while ``LOCAL_RANK`` starts again from 0 on each. See
# :doc:`../launch/multi_node`.
#
# Recap
# -----
# - A launcher starts one file many times. Each process is a rank, and runs every line.
# - ``rank`` chooses the data, and the local rank chooses the GPU.
# - Ranks share nothing except through collectives, which all of them must call.
# - ``all_reduce`` works in place, and leaves the same sum on every rank.
#
# **Exercise.** Find the largest number in each column of ``table``, with each rank
# looking only at ``my_rows``.

# sphinx_gallery_fold = "Answer"
# Each rank finds the largest of its own. An all-reduce can take the maximum, too.
largest = my_rows.max(dim=0).values
dist.all_reduce(largest, op=dist.ReduceOp.MAX)
print("largest:", largest.tolist())
torch.testing.assert_close(largest, table.max(dim=0).values)

# %%
# Leave cleanly
# -------------
# End every script with :func:`torch.distributed.destroy_process_group`. Without it a
# process can exit while the backend's threads are still at work, and a job that did
# everything right then :doc:`aborts </errors/abort_at_exit>`, in some runs only.
# While a model still holds the group, even that call does not wait for gloo's threads.
# So ``connect`` also has Python pause for a moment before it exits.

dist.destroy_process_group()

# %%
# Next, :doc:`collectives` shows the other ways in which ranks exchange tensors. If you
# want to train right away, go to :doc:`../data_parallel/ddp`.
