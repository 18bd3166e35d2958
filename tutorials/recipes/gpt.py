"""
Take a GPT from one GPU to many
===============================

One training script runs under DDP, FSDP2, hybrid sharding, tensor and pipeline
parallelism, and ends with the weights of the one-GPU script that it grew from.

``train.py`` is yours to keep. It has tied weights, dropout, decay groups, accumulation
over uneven rows, clipping, a schedule, bfloat16, evaluation, and checkpoints that
resume on any number of ranks. This page shows each change that it needed, and runs it.
Read :doc:`../data_parallel/ddp` and :doc:`../fsdp/fully_shard` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_timeout = 400
# sphinx_gallery_companions = ["train.py", "parallel.py", "model.py", "corpus.py", "one_gpu.py"]
# sphinx_gallery_shared = ["connect", "COLOURS"]

# %%
# Use it
# ------
# The download holds this page's own script, ``gpt.py``, and five files.
#
# =============== ======================================================================
# ``train.py``    The flags, the loop and the checkpoints.
# ``parallel.py`` All that spreads the model over the ranks, applied from outside.
# ``model.py``    A plain GPT that predicts the next byte.
# ``corpus.py``   Cuts any text file into rows, paragraph by paragraph.
# ``one_gpu.py``  The starting point, and the answer to compare with.
# =============== ======================================================================
#
# .. code-block:: bash
#
#     # Not run: book.txt stands for your text. The cells below call the same code.
#     torchrun --standalone --nproc-per-node 4 train.py \
#         --text book.txt --checkpoints runs/book --fsdp 4 --bf16
#
# Three flags choose the layout: ``--fsdp``, ``--tp`` and ``--pp``. Each is a number of
# ranks, and the ranks that they leave over become :term:`replicas <replica>`. So on
# four ranks no flag gives DDP, ``--fsdp 4`` gives :term:`FSDP`, and ``--fsdp 2`` gives
# :term:`hybrid sharding`. Add ``--bf16``, ``--recompute`` or ``--compile`` to any of
# them. :doc:`../scaling/choose` helps you to pick, and ``--help`` lists the rest.

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import contextlib
import difflib
import io
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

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

SUPPORTED_RANKS = (4,)  # for the layouts of this page; train.py takes any number
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# The script for one GPU
# ----------------------
# This is its loop. The rows, the learning rate and the dropout seed all follow from the
# step's number, so a checkpoint needs no state for any of them.
#
# .. literalinclude:: one_gpu.py
#     :pyobject: train
#
# Each rank runs it alone, on a tiny model, to have the answer. Dropout is off for the
# comparison, because ranks draw other masks than one process does.

import one_gpu
import parallel
import train

SMALL = """--layers 2 --width 32 --context 32 --dropout 0 --steps 4 --warmup 2 --lr 0.01
--batch-size 8 --microbatch-size 2 --log-every 1 --eval-rows 11"""


def run(script: Any, flags: str = "", *more: str, show: bool = False) -> Any:
    with contextlib.redirect_stdout(io.StringIO()) as log:
        result = script.train(
            script.parse([*f"{SMALL} {flags}".split(), *more]), device
        )
    print(log.getvalue() if show and rank == 0 else "", end="")
    return result


reference, expected = run(one_gpu, show=True)
assert expected["loss"][4] < 0.9 * expected["loss"][1], "the model must learn"
assert max(expected["norm"].values()) > 1, "the clipping must have work to do"

# %%
# Four changes
# ------------
# ``changes`` compares a function of ``one_gpu.py`` with the same one in ``train.py``.
# Lines with ``-`` go, and lines with ``+`` come.

# sphinx_gallery_fold = "Comparing the two files"
import ast


def lines_of(file: str, function: str) -> list[str]:
    source = Path(__file__).with_name(file).read_text()
    (node,) = [n for n in ast.parse(source).body if vars(n).get("name") == function]
    return source.splitlines()[node.lineno - 1 : node.end_lineno]


def changes(*functions: str, context: int = 99) -> None:
    for name in functions if rank == 0 else ():
        old, new = lines_of("one_gpu.py", name), lines_of("train.py", name)
        _, _, _, *lines = difflib.unified_diff(old, new, n=context, lineterm="")
        print(*("     ..." if line[0] == "@" else line for line in lines), "", sep="\n")


# %%
# 1. Split the model before it has memory
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# The model is built on the :term:`meta device`, and ``to_empty`` allocates only what is
# left of it on this rank. A ``Layout`` holds the :term:`device mesh` and this rank's
# place in it.

changes("build")
changes("make_optimizer", context=4)

# %%
# Three habits of ``model.py`` let this work in every layout. Keep them in your model.
#
# - **Each tensor's first value comes from its name.** A rank draws one whole tensor at
#   a time and keeps its part, so all layouts start from the same weights. The loop
#   visits every parameter and buffer, since ``to_empty`` leaves them all unset.
# - **The tied weight has one name.** The output layer is
#   ``F.linear(x, self.embed.weight)``, so there is no second parameter to come untied.
# - **The blocks are in a** ``ModuleDict``. A :term:`stage` deletes the others' blocks,
#   and its own keep the names that a checkpoint knows them by.
#
# ``split`` applies the techniques in five steps.
#
# .. literalinclude:: parallel.py
#     :pyobject: split
#
# The order runs from the inside of a block outwards. Cutting the stage comes first, so
# that the rest touches only this rank's blocks. :term:`Tensor parallelism <tensor
# parallelism>` changes what a layer computes, so its collectives are part of what
# :term:`activation checkpointing` repeats. The compiler sees both, but for the one case
# in the comment. FSDP shards the pieces that tensor parallelism made, and gathers them
# *around* the block, outside :doc:`the compiled graph <../scaling/compile>`. The
# optimizer comes last, because steps 2 and 5 and ``to_empty`` replace the parameters.
# With ``--tp`` those lie on two meshes, and a group holds only those of one.
#
# 2. Share out the rows, and divide by all tokens
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# ``--batch-size`` is the :term:`global batch`, whatever the number of ranks. Rows
# differ in length, so each :term:`microbatch` adds its *summed* loss, divided by the
# tokens of the whole step, as :doc:`../data_parallel/batch_size` explains.

changes("batch_loss")

# %%
# Where the rows do not divide evenly, ``share`` fills up with empty ones, which add
# nothing to the sum. So every rank makes the same number of passes, and any number of
# ranks works. Evaluation calls the same function, and counts each row once.
#
# In a pipeline, the first stage needs the tied weight for the tokens, and the last for
# the logits. Each keeps a copy, and the two add their gradients after every step.
#
# .. literalinclude:: parallel.py
#     :pyobject: Pipeline.run
#     :dedent: 4
#
# 3. Seed the dropout, and clip by the whole norm
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~

changes("train", context=3)

# %%
# No rank has the whole gradient, and some pieces of it are on several: on the replicas,
# on tensor-parallel ranks for the layers that are not split, and on both ends of a
# pipeline. ``clip`` divides each piece's squared norm by its number of copies. Then one
# all-reduce gives the total in any layout.
#
# .. literalinclude:: parallel.py
#     :pyobject: clip
#
# 4. Save by name
# ~~~~~~~~~~~~~~~
# A distributed :term:`checkpoint` stores each tensor under its name, whichever ranks
# hold it. ``BY_NAME`` does the same for the optimizer's groups, which differ between
# layouts. :doc:`../operations/checkpoints` has the details.

changes("save", "resume")

# %%
# Check every layout
# ------------------
# Now run ``train.py`` with different flags. Each step's loss and gradient norm, each
# validation loss, and the final weights should be the reference's. The norm matters:
# AdamW and clipping would both hide a gradient of the wrong size.

from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.tensor import DTensor

# Or it would remark that full_tensor() takes a collective for each mesh dimension.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def compare(label: str, model: Any, history: dict) -> int:
    for name, values in history.items():
        wanted = {step: expected[name][step] for step in values}
        torch.testing.assert_close(values, wanted, rtol=1e-4, atol=0)
    held, gap = 0, 0.0
    for name, weight in get_model_state_dict(model).items():
        split = isinstance(weight, DTensor)
        held += (weight.to_local() if split else weight).numel()
        whole = weight.full_tensor() if split else weight
        gap = max(gap, torch.dist(whole, reference.get_parameter(name)).item())
    print(f"{label:16} holds {held:6,} parameters, {gap:.0e} from one_gpu.py's")
    assert gap < 5e-4
    return held


# %%

LAYOUTS = ["", "--fsdp 4", "--fsdp 2", "--fsdp 2 --tp 2", "--fsdp 2 --pp 2"]
held, histories = {}, {}
for flags in LAYOUTS:
    model, histories[flags] = run(train, flags)
    held[flags] = compare(flags or "no flags", model, histories[flags])

total = sum(p.numel() for p in reference.parameters())
assert total == held[""] == 2 * held["--fsdp 2"] == 4 * held["--fsdp 4"]
assert max(held["--fsdp 2 --tp 2"], held["--fsdp 2 --pp 2"]) < total / 3

# %%

# sphinx_gallery_fold = "Plotting code"
all_held: list[Any] = [None] * world_size
dist.all_gather_object(all_held, held)
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, (left, right) = plt.subplots(1, 2, figsize=(8.5, 3.8), layout="constrained")
    labels = [flags or "no flags (DDP)" for flags in LAYOUTS]
    for r, counts in enumerate(all_held):
        places = [i + 0.2 * r - 0.3 for i in range(len(LAYOUTS))]
        shares = [100 * counts[flags] / total for flags in LAYOUTS]
        left.barh(places, shares, 0.18, color=COLOURS[r], label=f"rank {r}")
    left.set_yticks(range(len(LAYOUTS)), labels)
    left.set(xlabel="% of the weights that a rank stores", title="Different shares")
    left.invert_yaxis()
    left.legend(frameon=False, loc="lower right")
    steps = list(expected["loss"])
    right.plot(steps, expected["loss"].values(), color="0.6", label="one_gpu.py")
    for flags, label, marker in zip(LAYOUTS, labels, "osD+x", strict=True):
        losses = histories[flags]["loss"].values()
        right.plot(steps, losses, f"k{marker}", ms=9, mew=0.7, mfc="none", label=label)
    right.set(xlabel="step", xticks=steps, ylabel="loss", title="The same training")
    right.legend(frameon=False)
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
    fig.set_label(
        "Left: the share of the weights on each rank, from all of them under DDP to a "
        "quarter under FSDP. Right: the losses of five layouts lie on the reference's."
    )
    fig.savefig("gpt_layouts.png", bbox_inches="tight")

# %%
# What differs is rounding. The last two layouts store more than a quarter. Tensor
# parallelism leaves the embeddings and the norms whole, and both ends of the pipeline
# hold the tied weight.
#
# A mistake: a dropout seed for each rank
# ---------------------------------------
# Ranks with different rows should draw different masks, so scripts often add the rank
# to the seed. But the ranks of a tensor-parallel group compute the *same* rows, and
# each holds its own copy of the layers that are not split. Turn dropout on, seed by
# rank, and compare the copies of the last norm.


def copies_and_seeds() -> tuple[float, list]:
    model, _ = run(train, "--fsdp 2 --tp 2 --dropout 0.1 --steps 1 --eval-rows 1")
    mine = get_model_state_dict(model)["norm.weight"].full_tensor()
    first = mine.clone()
    dist.broadcast(first, src=0)
    apart, seed = torch.dist(mine, first).item(), torch.initial_seed()
    print(f"my seed ends in {seed % 1000}; my copy is {apart:.0e} from rank 0's")
    everyone: list[Any] = [None] * world_size
    dist.all_gather_object(everyone, (apart, seed))
    return max(apart for apart, _ in everyone), [seed for _, seed in everyone]


with mock.patch.object(parallel.Layout, "seed_offset", return_value=rank):
    apart, seeds = copies_and_seeds()
assert apart > 1e-4

# %%
# There is no error, and after one step there are two models. Ranks ``[0, 1]`` and
# ``[2, 3]`` are the tensor-parallel groups. The script's own ``seed_offset`` gives each
# group one seed.

apart, seeds = copies_and_seeds()
assert apart < 1e-6 and seeds[0] == seeds[1] != seeds[2] == seeds[3]

# %%
# Resume on another number of ranks
# ---------------------------------
# Train as a pipeline of two sharded stages, with checkpoints. Then delete the file that
# marks the last one as whole, as if the job had died while it saved.

scratch = tempfile.TemporaryDirectory(dir=Path.cwd()) if rank == 0 else None
shared = [scratch.name if scratch else ""]
dist.broadcast_object_list(shared)
folder = Path(shared[0])

flags = "--fsdp 2 --pp 2 --recompute --save-every 2"
model, history = run(train, flags, "--checkpoints", str(folder))
compare("--fsdp 2 --pp 2", model, history)
if rank == 0:
    (folder / "step-4" / ".metadata").unlink()
dist.barrier()
backend, (store, _, _) = dist.get_backend(), next(dist.rendezvous("env://"))
dist.destroy_process_group()

# %%
# Only three ranks come back. They form a new job, with FSDP and no pipeline. Three
# divides neither the batch nor the weights.

if rank < 3:
    store = dist.PrefixStore("three ranks", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=3)
    model, history = run(train, "--fsdp 3", "--checkpoints", str(folder), show=True)
    compare("--fsdp 3", model, history)
    assert list(history["loss"]) == [3, 4]
    dist.barrier()
    dist.destroy_process_group()
if scratch:
    scratch.cleanup()

# %%
# The script passed over the broken checkpoint, and ends where ``one_gpu.py`` did.
#
# Make it yours
# -------------
# ``parallel.py`` knows this model by its names. List each layer to split in ``PLAN``: a
# gated MLP's ``gate`` goes with ``up``. Step 1 of ``split`` names the layers outside
# the blocks, and ``Pipeline.run`` and ``clip`` take ``embed`` to be tied. Give each
# buffer a rule in ``GPT.initial``.
#
# Put in your model and your data, and then have :doc:`../debugging/check` compare a
# small version with one process. One rank cannot have a layout, so ``--reference``
# gives it the same flags without ``--fsdp``, ``--tp`` and ``--pp``.
#
# .. code-block:: bash
#
#     # Not run: it takes too long for this page. The project's tests run it.
#     rankbyrank check train.py --ranks 4 --reference "--width 32" \
#         -- --width 32 --pp 2 --tp 2
#
# The same tests cover ``--bf16``, ``--compile aot_eager``, four stages, and eight ranks
# with all three flags. Know the script's limits:
#
# - **None of this has run on a GPU,** nor with inductor, the back end that a bare
#   ``--compile`` takes. The speeds above say nothing about GPUs. Without a working GPU
#   for each rank the script runs on the CPU, and its first line says so.
# - **With** ``--bf16`` **layouts agree only roughly.** DDP uses autocast, and FSDP
#   gathers the weights in bfloat16: see :doc:`../memory/mixed_precision`.
# - **Attention has no dropout.** With one seed in a tensor-parallel group, heads on
#   different ranks would draw the same masks.
# - **A weight that all heads share goes wrong with** ``--tp``, with no error. A norm on
#   ``q`` or ``k`` gets only the gradient of this rank's heads. Before ``clip``,
#   all-reduce its ``grad.to_local()`` over ``layout.mesh.get_group("tp")``.
# - **The output layer is not split.** For a large vocabulary, see
#   :doc:`../tensor_parallel/transformer`.
# - **Every rank reads the whole text,** and every checkpoint is kept, in a folder that
#   all machines must share. For more data, see :doc:`../data/streaming`.
#
# Recap
# -----
# - Build on the meta device, then stage, split, recompute, compile and shard.
# - Let names decide the first weights and the checkpoint, and the step decide the rest.
# - Divide by the tokens of the whole step, and count each piece of the gradient once.
#
# **Exercise.** You start 32 ranks with ``--pp 2 --tp 2 --fsdp 4 --batch-size 100``. How
# many replicas are there, how many microbatches of 4 rows does a rank run, and how many
# rows of a step are empty?

# sphinx_gallery_fold = "Answer"
# Stages and tensor-parallel ranks share their rows, so the batch is split 8 ways: 2
# replicas of 4 shards. 12.5 rows each round up to 4 microbatches, or 128 rows in all.
# A batch of 96 or 128 would waste nothing. The fake backend lays out any job.
dist.init_process_group("fake", rank=0, world_size=32)
args = train.parse("--pp 2 --tp 2 --fsdp 4 --batch-size 100".split())
layout = parallel.Layout(args, torch.device("cpu"))
print(layout)
assert (layout.dp, layout.microbatches, layout.empty_rows) == (8, 4, 28)
dist.destroy_process_group()

# %%
# Next, :doc:`fine_tune` starts from a pretrained model.
