"""
Compile a distributed model
===========================

Compile each block inside FSDP, or the whole model around DDP, and keep shapes fixed,
because a rank that compiles alone makes all the others wait.

You will count the graphs that :func:`torch.compile` captures under each wrapper, check
the gradients against one process, and catch a recompilation. Read
:doc:`../data_parallel/ddp` and :doc:`../fsdp/fully_shard` first.

**This page does not run inductor,** the default back end, which writes the fast kernels
and takes far longer. So it shows what is compiled and when, and nothing about speed.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import logging
import os
import time
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 2 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4)
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# The reference: one process, not compiled
# ----------------------------------------
# The model is the course's small transformer, with four blocks.

# sphinx_gallery_fold = "TinyLM, its text and its loss"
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


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


# %%

batch = torch.tensor(list(text[: 8 * (CONTEXT + 1)])).view(8, -1)
mine = batch.chunk(world_size)[rank]

torch.manual_seed(0)
initial = TinyLM(depth=4).to(device)
reference = copy.deepcopy(initial)
loss_on(reference, batch).backward()

# %%
# A back end that counts
# ----------------------
# Compiling has two halves. The first, Dynamo, follows your Python code and captures its
# tensor operations as a *graph*. Where it cannot follow, it ends the graph and starts
# another: a *graph break*. The second half, the back end, turns each graph into code,
# and can fuse operations only within one graph.
#
# Any function can be a back end. This one notes each graph's size and runs it as it is.
# In your own job, leave ``backend=`` out.

graphs: list[int] = []


def counting(graph: torch.fx.GraphModule, inputs: list) -> Callable:
    graphs.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
    return graph.forward


def fresh() -> TinyLM:
    """The initial model, and a compiler that has forgotten all graphs."""
    torch.compiler.reset()
    graphs.clear()
    return copy.deepcopy(initial)


# %%
# With FSDP: compile each block
# -----------------------------
# :term:`FSDP` gathers a block's weights in a hook before the block runs, and Dynamo
# stays out of those hooks. So compile what lies between them: each block, before you
# shard it. ``fullgraph=True`` makes a graph break an error. Predict how many graphs
# four blocks give.
#
# A block needs a ``forward`` that you wrote. On a bare ``nn.Sequential`` or
# ``nn.TransformerEncoderLayer``, ``compile()`` captures nothing, and only
# ``fullgraph=True`` says so. Put such a layer inside a class of your own.

from torch.distributed.fsdp import fully_shard

# FSDP warns against changing the logits in place, which nothing does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")

model = fresh()
for block in model.blocks:
    block.compile(backend=counting, fullgraph=True)
    fully_shard(block)
fully_shard(model)
loss_on(model, mine).backward()
print(f"operations in each graph: {graphs}")
assert len(graphs) == 1

# %%
# One. The weights are inputs of the graph, so blocks of the same shape share it, and a
# deeper model takes no longer to compile. Check that the weights are sharded, and that
# the gradients are those of one process.

for name, p in model.named_parameters():
    assert p.to_local().numel() * world_size == p.numel()
    torch.testing.assert_close(p.grad.full_tensor(), reference.get_parameter(name).grad)
print(f"{len(list(model.parameters()))} gradients match, such as that of {name}")

# %%
# ``block.compile()`` works in place, so the parameters keep their names.
# ``torch.compile(module)`` returns a wrapper instead. Try that the other way round:
# shard first, and compile the whole model.

model = fresh()
for block in model.blocks:
    fully_shard(block)
wrapper = torch.compile(fully_shard(model), backend=counting)
loss_on(wrapper, mine).backward()
first_key = next(iter(wrapper.state_dict()))
print(f"operations in each graph: {graphs}; first key: {first_key}")
assert len(graphs) > 1 and first_key.startswith("_orig_mod.")

# %%
# It runs, but the graph breaks at FSDP's hooks, so you still get the block's graph and
# some small ones around it. You have lost the guard of ``fullgraph=True``, and the
# wrapper's keys have a prefix that :doc:`a plain model will not load
# </errors/module_prefix>`.
#
# With DDP: wrap, then compile
# ----------------------------
# DDP sends a :term:`bucket` of gradients while the backward pass goes on. A compiled
# backward pass hands over all its gradients at the end, which would leave nothing to
# overlap with. So under DDP, Dynamo cuts the graph where the buckets end.
#
# The transformer is too small to fill a bucket. Take six layers of 1 MiB each, and
# buckets of 2 MiB. The first bucket always holds 1 MiB, so expect 1 + 2 + 2 + 1.

from torch.nn.parallel import DistributedDataParallel

# Dynamo would remark that it skips the profiler's label for DDP.
logging.getLogger("torch._dynamo.variables").setLevel(logging.ERROR)


class Wide(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(512, 512, False) for _ in range(6)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


plain = Wide().to(device)
wide, x = copy.deepcopy(plain), torch.randn(8, 512).to(device)
plain(x).square().sum(dim=1).mean().backward()

graphs.clear()
ddp = torch.compile(DistributedDataParallel(wide, bucket_cap_mb=2), backend=counting)
ddp(x.chunk(world_size)[rank]).square().sum(dim=1).mean().backward()
print(f"layers in each graph: {graphs}")
assert graphs == [1, 2, 2, 1]
for ours, theirs in zip(wide.parameters(), plain.parameters(), strict=True):
    torch.testing.assert_close(ours.grad, theirs.grad)

# %%
# These cuts are wanted. DDP's all-reduces run between the graphs, as FSDP's collectives
# run between the blocks.
#
# A mistake: a rank that recompiles alone
# ---------------------------------------
# A graph is made for the shapes that it first saw, and each rank compiles for itself.
# Real batches are often padded only to their longest row. Here each rank meets one
# shorter batch, in a different step.

batches = [mine[:, :12] if step == 2 + 2 * rank else mine for step in range(9)]


def train(batches: list, loss_of: Callable = loss_on, **options: Any) -> list[tuple]:
    """For each step: the new graphs, and the times around its two passes."""
    model, steps = fresh(), []
    for block in model.blocks:
        block.compile(backend=counting, **options)
    ddp = DistributedDataParallel(model)
    for rows in batches:
        before, start = len(graphs), time.perf_counter()
        loss = loss_of(ddp, rows)
        middle = time.perf_counter()
        loss.backward()
        steps.append((len(graphs) - before, start, middle, time.perf_counter()))
    return steps


steps = train(batches)
compiled_in = [step for step, (new, *_) in enumerate(steps) if new]
print(f"compiled in steps {compiled_in}")
assert compiled_in == [0, 2 + 2 * rank]

# %%

# sphinx_gallery_fold = "Plotting code"
all_steps: list[Any] = [None] * world_size
dist.all_gather_object(all_steps, steps[1:])
if rank == 0:
    import matplotlib.pyplot as plt
    from matplotlib.patches import Patch

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(7.5, 1.3 + 0.6 * world_size), layout="constrained")
    centred = {"ha": "center", "va": "center"}
    for r, theirs in enumerate(all_steps):
        zero = theirs[0][1]
        for step, (new, start, middle, end) in enumerate(theirs, 1):
            ax.barh(r, middle - start, 0.6, start - zero, color=COLOURS[r])
            ax.barh(r, end - middle, 0.6, middle - zero, color=COLOURS[r], alpha=0.25)
            if new:
                label, box = f"step {step}: compiles", {"fc": "white", "ec": "none"}
                ax.text((start + middle) / 2 - zero, r, label, bbox=box, **centred)
    ax.set_yticks(range(world_size), [f"rank {r}" for r in range(world_size)])
    ax.set(xlabel="seconds since step 0", ylim=(world_size - 0.5, -0.5))
    ax.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color="0.3", label="forward")]
    keys.append(Patch(color="0.3", alpha=0.25, label="backward, and waiting"))
    fig.legend(handles=keys, loc="outside upper center", ncols=2, frameon=False)
    fig.set_label(
        "A timeline of each rank. While one rank compiles in its forward pass, the "
        "others wait in their backward pass, and then the next rank takes its turn."
    )
    fig.savefig("compile_timeline.png", bbox_inches="tight")

# %%
# The result is still right, and there is no warning. But while one rank compiles, the
# others wait in the all-reduce. Step 0 was paid for once, by all ranks at the same
# time. These pauses come one after another, so they add up over the ranks.
#
# The fix: one shape
# ------------------
# Pad every batch to the full context, with targets that do not count. Attention is
# causal, so padding at the end changes nothing before it.


def padded_loss(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = F.pad(rows.to(device), (0, CONTEXT + 1 - rows.size(1)), value=-100)
    logits = model(rows[:, :-1].clamp(min=0))
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


short = mine[:, :12]
torch.testing.assert_close(padded_loss(initial, short), loss_on(initial, short))

compiled_in = [
    step for step, (new, *_) in enumerate(train(batches, padded_loss)) if new
]
print(f"compiled in steps {compiled_in}")
assert compiled_in == [0]

# %%
# To find such a pause in your own job, let it warm up, and then make any further
# compilation an error with :func:`torch.compiler.set_stance`. The rank that meets a new
# shape then says which one. Let the warm-up include an evaluation, because
# ``torch.no_grad()`` needs a graph of its own.

block, said = fresh().blocks[0], ""
block.compile(backend=counting)
block(torch.zeros(4, CONTEXT, WIDTH, device=device))
with torch.compiler.set_stance("fail_on_recompile"):
    try:
        block(torch.zeros(4, 11 if rank == 1 else CONTEXT, WIDTH, device=device))
    except RuntimeError as error:
        said = str(error)
print(said.partition(". ")[0] or "no recompilation")
print(*(line.strip() for line in said.splitlines() if "mismatch" in line), end="")
assert ("Detected recompile" in said) == (rank == 1)

# %%
# On GPUs and on several machines
# -------------------------------
# Graphs, breaks and recompilations are Dynamo's doing, which comes before any back end.
# With inductor each pause is much longer. The ranks that wait count it against the
# collective's timeout, so a long one can end as :doc:`a timeout
# </errors/nccl_watchdog>` on the ranks that did nothing wrong. After too many
# recompilations of one function, Dynamo :doc:`gives up </errors/recompile_limit>`.
#
# :doc:`../recipes/gpt` shows where compiling goes among tensor parallelism, activation
# checkpointing and a pipeline.
#
# Recap
# -----
# - With FSDP, call ``compile()`` on each block and then shard it. Equal blocks share
#   one graph, and the parameters keep their names.
# - With DDP, compile the wrapper, without ``fullgraph=True``. The graph is cut at the
#   buckets, on purpose.
# - Each rank compiles for itself while the others wait, so keep the shapes fixed.
#
# **Exercise.** Padding wastes work on short batches. Pass ``dynamic=True`` instead,
# which ``train`` hands on to ``compile``. In which steps does a rank compile now?

# sphinx_gallery_fold = "Answer"
# Only in the first. The graph takes the sizes as variables, so the shorter batch fits
# it. A back end then knows less about the shapes when it writes its kernels.
steps = train(batches, dynamic=True)
compiled_in = [step for step, (new, *_) in enumerate(steps) if new]
print(f"compiled in steps {compiled_in}")
assert compiled_in == [0]

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../recipes/gpt` puts the whole course into one training script.
