"""
Shard within a node, replicate across nodes
===========================================

Process groups keep most of FSDP's traffic inside each machine, and the model still ends
with the weights of one process.

Give ``fully_shard`` a mesh of the shape (nodes, ranks per node), and it does this. You
will build the same intra-node and inter-node groups in three ways, train on them with
FSDP2 and FSDP1, and lay out 2 nodes of 8 GPUs. Read :doc:`fully_shard` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import time
import warnings
from collections import Counter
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

SUPPORTED_RANKS = (4, 8)  # two nodes, with at least two ranks each
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# Fast links and slow links
# -------------------------
# A :term:`node` is one machine of a job. Its GPUs reach each other much faster than
# they reach other nodes. Plain FSDP ignores that, so every layer waits for the network.
# Under :term:`hybrid sharding` each node holds one whole copy of the model, *sharded*
# over its ranks. The nodes are *replicas*, and only average their gradients.
#
# What a process group is
# -----------------------
# A :term:`process group` is a list of ranks, with the connections between them. Pass
# one to a collective as ``group=``, and only its members take part. Hybrid sharding
# puts each rank into two:
#
# The intra-node group, or shard group
#     All ranks of my node. Each holds a different shard, and together they hold the
#     whole model.
# The inter-node group, or replicate group
#     The ranks that have my local rank, one from each node. All hold the same shard.
#
# This page pretends that its ranks are on two nodes. ``torchrun`` numbers ranks node by
# node, so write them as a table with one row for each node.

NODES = 2
PER_NODE = world_size // NODES  # in a real job: int(os.environ["LOCAL_WORLD_SIZE"])
node, local_rank = divmod(rank, PER_NODE)
table = torch.arange(world_size).view(NODES, PER_NODE)
rows, columns = table.tolist(), table.T.tolist()
print(f"intra-node groups {rows}\ninter-node groups {columns}")

# %%
# .. _why-every-rank-creates-every-group:
#
# Option 1: make the groups by hand
# ---------------------------------
# :func:`torch.distributed.new_group` makes one group from a list of ranks. **All ranks
# create all groups, in the same order**, and keep the two that they belong to. Members
# find each other by a count of these calls, so a rank that skips one :doc:`hangs the
# job </errors/new_group_differs>`.

members = dist.get_process_group_ranks

intra_groups = [dist.new_group(ranks) for ranks in rows]
inter_groups = [dist.new_group(ranks) for ranks in columns]
intra, inter = intra_groups[node], inter_groups[local_rank]
print(f"intra-node {members(intra)}, inter-node {members(inter)}")

assert (dist.get_rank(intra), dist.get_rank(inter)) == (local_rank, node)

# %%
# A rank has a number of its own in each group, but ``src=`` and ``dst=`` :doc:`always
# mean the global one </errors/rank_not_in_group>`.
#
# To see who talks to whom, let rank 0 contribute 1, rank 1 contribute 10, rank 2
# contribute 100, and so on. Each digit of a sum then says whether that rank took part.

value = torch.tensor(10**rank, device=device)
print(f"mine {value:0{world_size}}", end="   ")

dist.all_reduce(value, group=intra)
print(f"after intra-node {value:0{world_size}}", end="   ")
assert value == sum(10**r for r in range(world_size) if r // PER_NODE == node)

dist.all_reduce(value, group=inter)
print(f"after inter-node {value:0{world_size}}")
assert value == sum(10**r for r in range(world_size))

# %%
# A sum within each node and then across the nodes counts every rank exactly once. This
# is the path that a gradient takes under hybrid sharding.
#
# Option 2: use FSDP's helpers
# ----------------------------
# The first version of FSDP, now called FSDP1, has these two loops built in. The helpers
# are private and may change, but you will meet them in older training code.

from torch.distributed.fsdp._init_utils import (
    _init_inter_node_process_group,
    _init_intra_node_process_group,
)

helper_intra = _init_intra_node_process_group(PER_NODE)
helper_inter = _init_inter_node_process_group(dist.group.WORLD, PER_NODE)
assert (members(helper_intra), members(helper_inter)) == (rows[node], members(inter))

# %%
# Option 3: describe a device mesh
# --------------------------------
# A :term:`device mesh` is the table of ranks as an object. You give
# :func:`~torch.distributed.device_mesh.init_device_mesh` its shape, and it creates the
# groups along each dimension. It fills the table row by row, so neighbouring ranks lie
# along the *last* dimension.

from torch.distributed.device_mesh import init_device_mesh

mesh = init_device_mesh(
    device.type, (NODES, PER_NODE), mesh_dim_names=("replicate", "shard")
)
mesh_intra, mesh_inter = mesh.get_group("shard"), mesh.get_group("replicate")
print(f"intra-node {members(mesh_intra)}, inter-node {members(mesh_inter)}")
assert (members(mesh_intra), members(mesh_inter)) == (rows[node], columns[local_rank])

# %%
# All three give the same groups. **Choose the mesh** for new code, and ``new_group``
# for a group that is no row or column, such as the two ends of a pipeline.
#
# The reference: one process
# --------------------------
# One loop serves every run on this page. The reference takes each batch whole. *Every*
# rank takes another chunk of it: ranks that share a copy of the model do not share
# data.

# sphinx_gallery_fold = "The model, data and loop from the DDP tutorial"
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


def train(model: nn.Module, chunks: int = world_size, mine: int = rank) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    losses = []
    for batch in 3 * data.split(BATCH):  # three epochs
        loss = loss_on(model, batch.chunk(chunks)[mine])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


torch.manual_seed(0)
initial = TinyLM().to(device)
reference = copy.deepcopy(initial)
losses = train(reference, chunks=1, mine=0)
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
assert losses[-1] < 0.75 * losses[0], "the model must learn"

# %%
# Train with ``fully_shard``
# --------------------------
# Give :func:`~torch.distributed.fsdp.fully_shard` a mesh with two dimensions, and it
# replicates over the first and shards over the second. Expect each rank to hold the
# same rows of a weight as its partner in the other node. That takes :doc:`one seed on
# all ranks </errors/replicas_start_apart>`.

from torch.distributed.fsdp import fully_shard

# FSDP warns against changing this model's output in place. This page never does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")

model = copy.deepcopy(initial)
for block in model.blocks:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)

weight = model.head.weight
mine = weight.to_local()
print(f"{weight.placements}: {len(mine)} of {VOCAB} rows, from {mine[0, 0]:+.4f}")
torch.testing.assert_close(mine, initial.head.weight.chunk(PER_NODE)[local_rank])

# %%
# The ranks that printed the same line are the inter-node groups. Train, put the shards
# back together with ``full_tensor()``, and compare.


def check(weights: dict[str, torch.Tensor]) -> None:
    expected = reference.state_dict()
    torch.testing.assert_close(weights, expected)
    gap = max((weights[name] - expected[name]).abs().max() for name in expected)
    print(f"the weights differ from one process's by {gap:.1e}")


train(model)
check({name: p.full_tensor() for name, p in model.named_parameters()})

# %%
# What crosses the network
# ------------------------
# Equal weights do not show that the right links were used. So ``traffic`` runs one
# step, and adds up the size of each collective's whole tensor, by kind and by group.

# sphinx_gallery_fold = "Counting the bytes of each collective"
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

KINDS = {
    "_allgather_base_": "all-gather",
    "allgather_": "all-gather",
    "_reduce_scatter_base_": "reduce-scatter",
    "allreduce_": "all-reduce",
}


def nbytes(value: object) -> int:
    if isinstance(value, list):
        return sum(map(nbytes, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def traffic(model: nn.Module) -> dict[tuple[str, str], int]:
    sizes: Counter[tuple[str, str]] = Counter()

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op.namespace == "c10d":
                group = next(a for a in args if isinstance(a, torch.ScriptObject))
                nodes = {r // PER_NODE for r in members(dist.ProcessGroup.unbox(group))}
                where = "within a node" if len(nodes) == 1 else "across nodes"
                kind = KINDS[op.overloadpacket.__name__]
                sizes[kind, where] += max(map(nbytes, args))
            return op(*args, **(kwargs or {}))

    with Listener():
        loss_on(model, data[:BATCH].chunk(world_size)[rank]).backward()
    for (kind, where), size in sizes.items():
        print(f"{kind:>14} {where:13} {size:8,} bytes")
    return dict(sizes)


# %%
# Predict first. Within a node, FSDP does what it always does. It all-gathers every
# weight for the forward pass, and the blocks' weights again for the backward pass. Then
# it reduce-scatters the gradients. That leaves each rank with the node's gradient for
# its own shard, and only this piece is all-reduced across nodes.

model_bytes = sum(p.nbytes for p in initial.parameters())
block_bytes = sum(p.nbytes for p in initial.blocks.parameters())
predicted = {
    ("all-gather", "within a node"): model_bytes + block_bytes,
    ("reduce-scatter", "within a node"): model_bytes,
    ("all-reduce", "across nodes"): model_bytes // PER_NODE,
}
assert traffic(model) == predicted

# %%
# No weight crosses the network, and the forward pass does not touch it at all. With 8
# GPUs in a node, each all-reduces an eighth of the gradients. The price is memory: a
# rank's shard depends on the size of a node, and more nodes do not make it smaller.
#
# Train with FSDP1's ``HYBRID_SHARD``
# -----------------------------------
# Much existing code uses the wrapper class
# :class:`~torch.distributed.fsdp.FullyShardedDataParallel`. There, hybrid sharding is a
# strategy, and ``process_group`` takes the pair **(shard, replicate)**. That is the
# opposite of a mesh's order.

from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


def train_fsdp1(groups: tuple[dist.ProcessGroup, dist.ProcessGroup]) -> FSDP1:
    wrapped = FSDP1(
        copy.deepcopy(initial),
        process_group=groups,
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        device_id=device,
    )
    train(wrapped)
    with FSDP1.summon_full_params(wrapped):
        check(dict(wrapped.named_parameters()))
    return wrapped


counted = traffic(train_fsdp1((intra, inter)))
assert counted == predicted

# %%
# The same weights, and the same bytes on the same links. FSDP1 also :doc:`takes a mesh
# </errors/hybrid_without_groups>` in place of the pair.
#
# A mistake: the pair in the mesh's order
# ---------------------------------------
# Having just written ``("replicate", "shard")``, it is natural to pass the groups in
# that order too.

swapped = train_fsdp1((inter, intra))
counted = traffic(swapped)
assert counted["all-gather", "across nodes"] == model_bytes + block_bytes

# %%
# There is no error, and the weights are right. But every all-gather and reduce-scatter
# now crosses the network, and the fast links carry only the all-reduce. On a cluster
# the symptom is a job that is slow, and no test of its results can find the cause.
# Check the members of the groups instead. The wrapper's ``process_group`` is the one
# that it shards over, and should lie within one node.

nodes = sorted({r // PER_NODE for r in members(swapped.process_group)})
print(f"shards over {members(swapped.process_group)}, on nodes {nodes}")

dist.destroy_process_group()

# %%
# Two nodes of eight GPUs
# -----------------------
# You can check a cluster's layout without the cluster. With the ``"fake"`` backend from
# torch's test tools, one process claims to be any rank of a job of any size. It moves
# no data, but forms the real groups. Each process now plays 16 ranks in turn.

intra_of, inter_of = {}, {}
for r in range(16):
    dist.init_process_group("fake", rank=r, world_size=16)
    big = init_device_mesh("cpu", (2, 8), mesh_dim_names=("replicate", "shard"))
    intra_of[r] = members(big.get_group("shard"))
    inter_of[r] = members(big.get_group("replicate"))
    assert intra_of[r] == members(_init_intra_node_process_group(8))
    assert inter_of[r] == members(_init_inter_node_process_group(dist.group.WORLD, 8))
    dist.destroy_process_group()

within = [list(group) for group in sorted(set(map(tuple, intra_of.values())))]
across = [list(group) for group in sorted(set(map(tuple, inter_of.values())))]
print("within nodes:", *within, "\nacross nodes:", *across)

assert within == [[0, 1, 2, 3, 4, 5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15]]
assert across == [[0, 8], [1, 9], [2, 10], [3, 11], [4, 12], [5, 13], [6, 14], [7, 15]]

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt
    from matplotlib.patches import Rectangle

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(8, 3.9))
    centred = {"ha": "center", "va": "center"}
    place = {r: (intra_of[r].index(r), 2 * inter_of[r].index(r)) for r in range(16)}
    for r, (x, y) in place.items():
        ax.bar(x, 0.8, 0.84, y - 0.4, color=COLOURS[r % 8], alpha=0.45)
        ax.text(x, y - 0.13, f"rank {r}", size=10, **centred)
        ax.text(x, y + 0.17, f"shard {x}", size=8, **centred)
    for n, group in enumerate(within):
        y = place[group[0]][1]
        ax.add_patch(Rectangle((-0.55, y - 0.53), len(group) + 0.1, 1.06, fill=False))
        ax.text(-0.7, y, f"node {n}", ha="right", va="center", size=11)
        ax.text(3.5, y + (0.8 if n else -0.8), f"intra-node group {group}", **centred)
    for group in across:
        (x, top), (_, bottom) = place[group[0]], place[group[-1]]
        ax.plot([x, x], [top + 0.42, bottom - 0.42], color=COLOURS[x], linewidth=3)
        ax.text(x, 1, str(group), backgroundcolor="white", **centred)
    ax.text(-0.7, 1, "inter-node\ngroups", ha="right", va="center")
    ax.set(xlim=(-1.7, 7.7), ylim=(3.1, -1.1))
    ax.axis("off")
    fig.set_label(
        "Sixteen ranks in two rows. Ranks 0 to 7 are the intra-node group of node 0, "
        "and ranks 8 to 15 that of node 1. Each column is an inter-node group whose "
        "two ranks hold the same shard: 0 and 8, 1 and 9, and so on to 7 and 15."
    )
    fig.savefig("process_groups.png", bbox_inches="tight")

# %%
# Each outlined row is one copy of the model, in eight shards. Each vertical line joins
# the two ranks that hold the same shard.
#
# The mesh's order decides, and its names do not
# ----------------------------------------------
# ``fully_shard`` does not read the names of a mesh's dimensions. Play rank 0 once more,
# and shard a layer of 16 rows over three meshes.

# sphinx_gallery_fold = "Three meshes on the fake backend"
dist.init_process_group("fake", rank=0, world_size=16)
held = []
for sizes in [
    {"replicate": 2, "shard": 8},
    {"apples": 2, "pears": 8},
    {"shard": 8, "replicate": 2},
]:
    big = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    weight = fully_shard(nn.Linear(4, 16), mesh=big).weight
    dim = [placement.is_shard() for placement in weight.placements].index(True)
    held.append(len(weight.to_local()))
    print(f"{sizes}\n    holds {held[-1]} of 16 rows,", end=" ")
    print(f"sharded over {list(sizes)[dim]!r}: {members(big.get_group(dim))}")
dist.destroy_process_group()

assert held == [2, 2, 8]

# %%
# Sensible names in the wrong order gave 2 shards and 8 replicas, and so four times the
# state on each GPU. Always write the shape as **(nodes, ranks per node)**.
#
# On GPUs and on several machines
# -------------------------------
# A mesh knows nothing about machines, and only counts ranks. So take ``PER_NODE`` from
# ``LOCAL_WORLD_SIZE``, which :doc:`../launch/multi_node` shows in a job of two nodes.
# Only GPUs can show one more rule, from the documentation of
# :func:`~torch.distributed.new_group`: with NCCL, all ranks must call their groups in a
# consistent order. :doc:`../scaling/choose` says when hybrid sharding pays, and the
# :doc:`layout explorer </explorers/layout>` draws the groups for other sizes.
#
# Recap
# -----
# - All ranks create all groups, in the same order.
# - Hybrid sharding shards within a node, over a row such as ``[0, 1, ..., 7]``. It
#   replicates across nodes, over a column such as ``[0, 8]``.
# - A mesh is (replicate, shard), whatever its names. FSDP1's pair is (shard,
#   replicate).
# - Groups in the wrong order still give the right weights, so check their members.
#
# **Exercise.** A job has 4 nodes of 8 GPUs. Which groups is rank 19 in, and which shard
# does it hold? Work it out, then ask the fake backend.

# sphinx_gallery_fold = "Answer"
# 19 = 2 x 8 + 3, so it is local rank 3 on node 2, and holds shard 3, counting from 0.
dist.init_process_group("fake", rank=19, world_size=32)
big = init_device_mesh("cpu", (4, 8), mesh_dim_names=("replicate", "shard"))
shards, copies = members(big.get_group("shard")), members(big.get_group("replicate"))
print(f"shards with {shards}\nholds shard {shards.index(19)}, as do all of {copies}")
assert shards == list(range(16, 24)) and copies == [3, 11, 19, 27]
dist.destroy_process_group()

# %%
# Next, :doc:`../pipeline/splitting` cuts the model in another way: between its layers.
