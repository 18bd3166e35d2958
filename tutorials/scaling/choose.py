"""
Choose how to split a model
===========================

One short formula predicts the memory and the traffic of each kind of parallelism, to
the byte on four ranks, and then sizes up models of 70 billion parameters.

Take the simplest layout in which your job fits. The table below leads you there. The
rest of the page is the evidence: one model in six layouts, with a count of what each
rank holds and sends.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "loss_fn", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import math
import os
import time
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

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

SUPPORTED_RANKS = (4,)  # two layouts are 2 x 2, and the model has four heads
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# How to choose
# -------------
# First :doc:`find out what fills the memory <../memory/accounting>`: the model's
# *state*, at 16 bytes for each parameter, or its :term:`activations <activation>`. Then
# go down the table, take each row that applies, and stop when the job fits.
#
# .. list-table::
#     :header-rows: 1
#
#     * - If
#       - Use
#     * - Everything fits on one GPU
#       - :doc:`DDP <../data_parallel/ddp>`
#     * - The activations do not fit
#       - :doc:`bfloat16 <../memory/mixed_precision>`, :doc:`accumulation
#         <../data_parallel/batch_size>` and :doc:`activation checkpointing
#         <../memory/activation_checkpointing>`
#     * - The state does not fit, and you only fine-tune
#       - :doc:`LoRA <../recipes/fine_tune>`, which trains few parameters
#     * - The state fits on one node
#       - :doc:`FSDP <../fsdp/fully_shard>`, which is :doc:`ZeRO stage 3
#         <../memory/zero>`; on several nodes, :doc:`hybrid sharding
#         <../fsdp/process_groups>`
#     * - The state needs several nodes
#       - FSDP over all ranks
#     * - One sequence is too long for a GPU
#       - Add :doc:`context parallelism <../context_parallel/ring_attention>`
#     * - One layer is too wide, or there are more GPUs than sequences
#       - Add :doc:`tensor parallelism <../tensor_parallel/transformer>` within a node
#     * - Most parameters are in experts
#       - Add :doc:`expert parallelism <../expert_parallel/moe>`
#     * - The network between nodes is the limit
#       - Add :doc:`pipeline stages <../pipeline/splitting>` across nodes
#
# The :doc:`planner </explorers/memory>` lists the layouts that fit your model and your
# GPUs. Confirm one with a :doc:`dry run <dry_run>` on your laptop, start your script
# from :doc:`../recipes/gpt`, and :doc:`measure its speed <throughput>` on the cluster.
#
# The reference: one process
# --------------------------
# Every layout computes the same thing, the gradient of one batch, so the choice is only
# about cost. The model has four blocks here, one for each pipeline stage.

# sphinx_gallery_fold = "The model, a batch and its gradient"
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


SAMPLES, BATCH = 256, 32
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


torch.manual_seed(0)
initial, batch = TinyLM(depth=4).to(device), data[:BATCH].to(device)
reference = copy.deepcopy(initial)
loss_on(reference, batch).backward()

# %%
# Predict the costs
# -----------------
# A *layout* is four numbers whose product is the number of ranks: how many replicas,
# how many FSDP shards, how many ranks split each layer, and how many pipeline stages.
# A model's *shape* gives its parameters, which fall into three kinds.


class Layout(NamedTuple):
    replicas: int = 1
    shards: int = 1
    tensor: int = 1
    stages: int = 1


class Shape(NamedTuple):
    width: int
    depth: int
    vocab: int
    context: int

    def parameters(self) -> tuple[int, int, int]:
        w = self.width
        split = self.depth * (12 * w * w + 7 * w)  # what tensor parallelism divides
        unsplit = self.depth * 6 * w  # the blocks' norms and output biases
        outer = (2 * self.vocab + self.context + 2) * w + self.vocab  # not in a block
        return split, unsplit, outer


tiny = Shape(WIDTH, 4, VOCAB, CONTEXT)
print("split, unsplit and outer parameters:", tiny.parameters())
assert sum(tiny.parameters()) == sum(p.numel() for p in initial.parameters())

# %%
# **Memory.** A parameter's *state* is 16 bytes: its weight, its gradient and Adam's two
# averages. Shards, tensor parallelism and stages all divide it. Replicas do not.
#
# **Traffic.** In a ring of n ranks, an all-gather or a reduce-scatter makes each rank
# send (n - 1) / n of the tensor, and an all-reduce twice that.
# :doc:`../basics/collectives` counts this. In each step:
#
# - Replicas all-reduce the gradients that they hold.
# - Shards all-gather their weights, all-gather the blocks' weights again, and
#   reduce-scatter the gradients.
# - Tensor parallelism all-reduces an :term:`activation` four times in each block: twice
#   forward and twice backward.
# - Stages send an activation forward and its gradient back, over each of n - 1 cuts.
#   The mean over n ranks happens to have the ring's factor too.


def ring(n: int) -> float:
    return (n - 1) / n


def predict(shape: Shape, layout: Layout, tokens: int, size: int = 4) -> list[float]:
    """Bytes held and sent by the mean rank, if a number travels as `size` bytes."""
    split, unsplit, outer = shape.parameters()
    blocks = (split / layout.tensor + unsplit) / layout.stages
    mine = blocks + outer / layout.stages
    activation = shape.width * tokens / (layout.replicas * layout.shards)
    sent = (
        2 * ring(layout.replicas) * mine / layout.shards
        + ring(layout.shards) * (mine + blocks + mine)
        + 2 * ring(layout.tensor) * 4 * shape.depth / layout.stages * activation
        + 2 * ring(layout.stages) * activation
    )
    return [16 * mine / layout.shards, size * sent]


# %%
# The first two terms send *parameters*, whatever the batch. The last two send
# *activations*, and grow with the tokens in a step.
#
# Count them
# ----------
# ``measure`` runs one step of a layout, checks every gradient against the reference,
# and adds up the tensors that the rank then holds. It notes each call that the rank
# really makes, and converts that by the ring rule: these are not bytes seen on a wire.

# sphinx_gallery_fold = "Measuring a layout"
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, self.sent = layout, 0.0

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and we hear what it calls
        name = op.overloadpacket.__name__
        if op.namespace == "_c10d_functional" and name == "all_reduce":  # DTensor's
            self.sent += 2 * ring(self.layout.tensor) * args[0].nbytes
        elif op.namespace == "c10d" and name == "send":
            self.sent += args[0][0].nbytes
        elif op.namespace == "c10d" and name == "allreduce_":
            n = dist.ProcessGroup.unbox(args[1]).size()
            self.sent += 2 * ring(n) * args[0][0].nbytes
        elif op.namespace == "c10d" and name != "recv_":
            assert name in ("_allgather_base_", "_reduce_scatter_base_"), name
            n = dist.ProcessGroup.unbox(args[2]).size()
            self.sent += ring(n) * max(args[0].nbytes, args[1].nbytes)
        return op(*args, **(kwargs or {}))


results: dict[str, tuple[list[float], torch.Tensor]] = {}


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def measure(name: str, layout: Layout, model: nn.Module, run: Callable) -> None:
    # DDP and pipelines send extra messages in their first steps, to set themselves up.
    for _ in range({"DDP": 2, "pipeline": 1}.get(name, 0)):
        run()
        model.zero_grad()
    with Traffic(layout) as traffic:
        run()

    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for key, p in model.named_parameters():
        grad = reference.get_parameter(key).grad
        if isinstance(p, DTensor):  # cut the reference's gradient in the same way
            grad = distribute_tensor(
                grad, p.device_mesh, p.placements, src_data_rank=None
            )
        torch.testing.assert_close(local(p.grad), local(grad))
    optimizer.step()
    held = sum(
        local(t).nbytes
        for p, state in optimizer.state.items()
        for t in (p, p.grad, state["exp_avg"], state["exp_avg_sq"])
    )
    print(f"{name:13} holds {held:7,} bytes and sends {traffic.sent:9,.0f}")

    mine = torch.tensor([held, traffic.sent], dtype=torch.float64, device=device)
    counts = [torch.empty_like(mine) for _ in range(world_size)]
    dist.all_gather(counts, mine)
    results[name] = predict(tiny, layout, BATCH * CONTEXT), torch.stack(counts).cpu()


# %%
# **Split the batch.** Under DDP, FSDP and hybrid sharding, each rank takes a quarter of
# the rows. Expect FSDP to hold a quarter of what DDP holds, and hybrid sharding half.

# sphinx_gallery_fold = "DDP, FSDP and hybrid sharding"
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

# FSDP warns against changing this model's output in place. This page never does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")

line = init_device_mesh(device.type, (4,))
square = init_device_mesh(device.type, (2, 2), mesh_dim_names=("across", "within"))


def shard(model: TinyLM, mesh: DeviceMesh) -> TinyLM:
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def backward(model: nn.Module, rows: torch.Tensor) -> Callable:
    return lambda: loss_on(model, rows).backward()


quarter = batch.chunk(4)[rank]
ddp = DistributedDataParallel(copy.deepcopy(initial), gradient_as_bucket_view=True)
measure("DDP", Layout(replicas=4), ddp.module, backward(ddp, quarter))
model = shard(copy.deepcopy(initial), line)
measure("FSDP", Layout(shards=4), model, backward(model, quarter))
model = shard(copy.deepcopy(initial), square)
measure("hybrid", Layout(replicas=2, shards=2), model, backward(model, quarter))

# %%
# **Split each layer,** alone and then with FSDP across the groups. No weight travels
# under tensor parallelism, but this batch's activations are larger than these layers.

# sphinx_gallery_fold = "Tensor parallelism, alone and with FSDP"
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    parallelize_module,
)


def split_layers(model: TinyLM, mesh: DeviceMesh) -> TinyLM:
    as_dtensor = PrepareModuleOutput(
        output_layouts=Replicate(),
        desired_output_layouts=Replicate(),
        use_local_output=False,
    )
    plan = {"norm1": as_dtensor}  # so that q, k and v share one backward all-reduce
    plan |= {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
    return model


model = split_layers(copy.deepcopy(initial), line)
measure("tensor", Layout(tensor=4), model, backward(model, batch))
model = shard(split_layers(copy.deepcopy(initial), square["within"]), square["across"])
half = batch.chunk(2)[square.get_local_rank("across")]
measure("tensor + FSDP", Layout(shards=2, tensor=2), model, backward(model, half))

# %%
# **Split between layers.** Each rank keeps one block. The first also has the
# embeddings and the last has the head, so this time the ranks differ.

# sphinx_gallery_fold = "A pipeline"
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

first, last = rank == 0, rank == world_size - 1


class Stage(nn.Module):
    def __init__(self, model: TinyLM) -> None:
        super().__init__()
        self.blocks = nn.ModuleDict({str(rank): model.blocks[rank]})
        if first:
            self.embed, self.position = model.embed, model.position
        if last:
            self.norm, self.head = model.norm, model.head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.blocks[str(rank)](self.embed(x) + self.position.weight if first else x)
        return self.head(self.norm(x)) if last else x


def loss_fn(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


stage = Stage(copy.deepcopy(initial))
schedule = Schedule1F1B(PipelineStage(stage, rank, 4, device), 4, loss_fn)
inputs = [batch[:, :-1].contiguous()] if first else []
targets = batch[:, 1:].contiguous() if last else None
measure(
    "pipeline", Layout(stages=4), stage, lambda: schedule.step(*inputs, target=targets)
)

# %%
# All six gave the gradient of one process. Now put the mean of the ranks beside the
# formula. They should agree to the byte.

print(f"{'':13}{'held':>12}{'predicted':>11}{'sent':>14}{'predicted':>11}")
for name, (predicted, counts) in results.items():
    held, sent = counts.mean(dim=0).tolist()
    print(f"{name:13}{held:12,.0f}{predicted[0]:11,.0f}", end="")
    print(f"{sent:14,.0f}{predicted[1]:11,.0f}")
    assert [held, sent] == predicted, name

dist.destroy_process_group()

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(1, 2, figsize=(7.5, 3.8), sharey=True)
    for column, label in enumerate(["kB held", "kB sent in a step"]):
        ax = axes[column]
        for y, (predicted, counts) in enumerate(results.values()):
            ys = [y + 0.19 * (r - 1.5) for r in range(4)]
            bars = ax.barh(ys, counts[:, column] / 1000, 0.17, color=COLOURS[:4])
            mark = ax.vlines(predicted[column] / 1000, y - 0.45, y + 0.45, "black")
        ax.set(xlabel=label, yticks=range(len(results)), yticklabels=list(results))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    labels = [*(f"rank {r}" for r in range(4)), "predicted mean"]
    fig.legend([*bars, mark], labels, loc="upper center", ncols=5, frameon=False)
    fig.set_label(
        "Bytes held and sent by each rank in six layouts, with the predicted mean. "
        "DDP holds the most. Tensor parallelism sends the most and the pipeline the "
        "least. Only the pipeline's ranks differ from each other."
    )
    fig.savefig("layouts_counted.png", bbox_inches="tight")

# %%
# FSDP buys its memory with more traffic than DDP. Tensor parallelism sends the most,
# and holds more than FSDP, because this plan leaves the embeddings and the head whole.
# The pipeline sends the least by far. Its cost is not in this figure: ranks sit idle in
# the :term:`bubble`.
#
# Calculate for large models
# --------------------------
# **From here on, nothing is measured.** This is the same formula for wider and deeper
# models of the same design, with 4,096 tokens for each GPU in a step, and bfloat16 for
# all that is sent.

MODELS = {
    "1B": Shape(width=2048, depth=16, vocab=50_000, context=4096),
    "8B": Shape(width=4096, depth=38, vocab=50_000, context=4096),
    "70B": Shape(width=8192, depth=86, vocab=50_000, context=4096),
}
layouts = {
    "DDP on 8": Layout(replicas=8),
    "FSDP on 8": Layout(shards=8),
    "FSDP on 512": Layout(shards=512),
    "hybrid on 512": Layout(replicas=64, shards=8),
    "tensor + FSDP on 512": Layout(shards=64, tensor=8),
}
print(f"{'GB held / sent':20}", *(f"{size:>14}" for size in MODELS))
fits = {}
for name, layout in layouts.items():
    tokens = 4096 * math.prod(layout)
    costs = [predict(shape, layout, tokens, size=2) for shape in MODELS.values()]
    print(f"{name:20}", *(f"{a / 1e9:6.1f} / {b / 1e9:5.1f}" for a, b in costs))
    fits[name] = [held < 80e9 for held, _ in costs]
assert [sum(row) for row in fits.values()] == [1, 2, 3, 2, 3]

# %%
# On GPUs of 80 GB, the 8B model's state is too large for DDP, and the 70B model's has
# to be sharded over several nodes. More GPUs shrink what FSDP holds, and not what it
# sends. So each GPU needs enough tokens of its own to compute on in the meantime.
#
# What the formula leaves out
# ---------------------------
# - **Activations in memory**, and the blocks that FSDP has gathered. :doc:`dry_run`
#   counts both.
# - **Time.** DDP and FSDP send while they compute, and tensor parallelism waits for
#   each all-reduce. See :doc:`throughput` and :doc:`/concepts/communication`.
# - **Which link.** Hybrid sharding sends about as much as FSDP, but only its all-reduce
#   has to wait for the network between nodes.
# - **Context and expert parallelism**, which send activations too.
#
# Recap
# -----
# - All layouts give the same gradient. They differ in what a rank holds and sends.
# - DDP and FSDP send parameters. Tensor and pipeline parallelism send activations.
# - Work out the state first, at 16 bytes for each parameter, and take the simplest
#   layout in which it fits with room to spare.
#
# **Exercise.** Double ``BATCH``, and run the page again. Which of the counted numbers
# change?

# sphinx_gallery_fold = "Answer"
# No layout holds more. Only activations grow with the batch, so a layout sends more as
# far as it sends those. The formula follows, and the page's checks still pass.
# Replace: BATCH = 256, 32
# With:    BATCH = 256, 64
layouts_by_name = {
    "DDP": Layout(replicas=4),
    "FSDP": Layout(shards=4),
    "hybrid": Layout(replicas=2, shards=2),
    "tensor + FSDP": Layout(shards=2, tensor=2),
    "tensor": Layout(tensor=4),
    "pipeline": Layout(stages=4),
}
growth = []
for name, layout in layouts_by_name.items():
    held, sent = predict(tiny, layout, 2 * BATCH * CONTEXT)
    growth.append(sent / results[name][0][1])
    print(f"{name:13} holds the same, and sends {growth[-1]:.2f} times as much")
    assert held == results[name][0][0]
assert growth[:3] == [1, 1, 1] and 1 < growth[3] < 2 and growth[4:] == [2, 2]

# %%
# Next, :doc:`three_d` trains with pipeline stages, FSDP and tensor parallelism at once.
