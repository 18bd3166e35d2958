"""
Shard the training state with ZeRO
==================================

Stages 1, 2 and 3 of ZeRO divide the optimizer state, then the gradients, then the
weights among four ranks, and all give the result of one process.

You will write the three stages by hand, find them in PyTorch and DeepSpeed, offload to
the CPU, and save a checkpoint that is silently out of date. Read :doc:`accounting` and
:doc:`../data_parallel/ddp` first.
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
from collections.abc import Iterable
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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 4 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4, 8)  # the batch and every weight must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# The reference, and a prediction
# -------------------------------
# Under DDP, every rank keeps the same 16 bytes for each parameter, and makes the same
# update. :term:`ZeRO`, the zero redundancy optimizer, gives each rank one
# :term:`shard` of the parameters to update, and drops what the rank then does not need.

# sphinx_gallery_fold = "The model and data from the DDP tutorial"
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


# %%
# Every run takes two steps, and is judged by its logits on new text. Adam's usual
# ``eps`` would hide a gradient of the wrong size, so this page uses a large one. The
# prediction is in bytes a parameter, for the weights, gradients and optimizer state.

ADAM: dict[str, Any] = {"lr": 0.01, "eps": 0.01}
N, mine = world_size, [b.chunk(world_size)[rank] for b in data.split(BATCH)[:2]]


def train(model: nn.Module, optimizer: Any, batches: Iterable) -> None:
    for rows in batches:
        optimizer.zero_grad()
        loss_on(model, rows).backward()
        optimizer.step()


@torch.no_grad()
def logits(model: nn.Module) -> torch.Tensor:
    return model(data[-2:, :-1].to(device))


torch.manual_seed(0)
initial = TinyLM(depth=1).to(device)
reference = copy.deepcopy(initial)
alone = torch.optim.AdamW(reference.parameters(), **ADAM)
train(reference, alone, data.split(BATCH)[:2])
assert (logits(reference) - logits(initial)).abs().max() > 0.1, "training must matter"

P = sum(p.numel() for p in initial.parameters())
predicted = {1: [4, 4, 8 / N], 2: [4, 4 / N, 8 / N], 3: [4 / N, 4 / N, 8 / N]}
print(*(f"stage {stage}: {sizes}" for stage, sizes in predicted.items()), sep="   ")

# %%
# The three stages by hand
# ------------------------
# An :term:`all-reduce` is a :term:`reduce-scatter` and then an :term:`all-gather`. ZeRO
# puts the update between the two.
#
# 1. **Optimizer state.** A rank gets the mean gradient of its shard, updates the shard,
#    and all-gathers the new weights. Its optimizer knows only the shards.
# 2. **Gradients too.** It frees each whole gradient as soon as that is scattered.
# 3. **Weights too.** It gathers a layer's weights only while the layer runs, once for
#    forward and once more for backward.
#
# This class is for reading. It needs plain layers whose weights all train and divide by
# N, and it is silently wrong with two backward passes in a step. For your own model,
# use PyTorch's versions below.


class ByHand:
    def __init__(self, model: nn.Module, stage: int) -> None:
        self.stage, self.sent, self.shards = stage, 0, {}
        for p in model.parameters():
            shard = p.data.view(N, -1)[rank]
            self.shards[p] = shard.clone() if stage == 3 else shard
            p.register_post_accumulate_grad_hook(self.scatter)
        self.optim = torch.optim.AdamW(self.shards.values(), **ADAM)
        if stage == 3:
            for layer in model.modules():
                self.lend(layer, list(layer.parameters(recurse=False)))

    def scatter(self, p: nn.Parameter) -> None:
        mean = self.shards[p].grad = torch.empty_like(self.shards[p])
        dist.reduce_scatter(mean, list(p.grad.view(N, -1) / N))
        self.sent += p.nbytes
        if self.stage == 1:  # the whole gradient stays, and the shard's is part of it
            self.shards[p].grad = p.grad.view(N, -1)[rank].copy_(mean)
        else:
            p.grad = None
        if self.stage == 3:
            self.free([p])

    def gather(self, weights: Iterable[nn.Parameter]) -> None:
        for p in weights:
            if self.stage == 3:
                p.untyped_storage().resize_(p.nbytes)
            dist.all_gather(list(p.data.view(N, -1)), self.shards[p].clone())
            self.sent += p.nbytes

    def free(self, weights: Iterable[nn.Parameter]) -> None:
        for p in weights:
            p.untyped_storage().resize_(0)  # autograd keeps the tensor, now empty

    def lend(self, layer: nn.Module, weights: list[nn.Parameter]) -> None:
        def after(layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
            self.free(weights)
            if output.requires_grad:
                output.register_hook(lambda gradient: self.gather(weights))

        layer.register_forward_pre_hook(lambda layer, inputs: self.gather(weights))
        layer.register_forward_hook(after)

    def zero_grad(self) -> None:
        self.sent = 0
        for p, shard in self.shards.items():
            p.grad = shard.grad = None

    def step(self) -> None:
        self.optim.step()
        if self.stage < 3:
            self.gather(self.shards)


# %%
# ``held`` counts what a rank stores, for any model and optimizer. It goes by storage,
# so a view or a tied weight counts once. Also count the bytes that go through a
# collective, in units of the model. DDP's all-reduce makes two such trips.

from torch.distributed.tensor import DTensor


def held(model: nn.Module, optimizer: Any) -> list[float]:
    inner = getattr(optimizer, "optim", optimizer)  # a ZeRO optimizer wraps a plain one
    weights = [*model.parameters(), *inner.state]
    state = [t for s in inner.state.values() for t in s.values() if t.dim()]
    sizes = []
    for part in (weights, [p.grad for p in weights if p.grad is not None], state):
        local = (t.to_local() if isinstance(t, DTensor) else t for t in part)
        sizes.append(sum(s.nbytes() for s in {t.untyped_storage() for t in local}))
    return [size / sum(p.numel() for p in model.parameters()) for size in sizes]


counted = {}
for stage in (1, 2, 3):
    model = copy.deepcopy(initial)
    by_hand = ByHand(model, stage)
    train(model, by_hand, mine)
    counted[stage], trips = held(model, by_hand), by_hand.sent / (4 * P)
    print(f"stage {stage}: {counted[stage]} bytes a parameter, {trips} trips a step")
    assert counted[stage] == predicted[stage] and trips == (3 if stage == 3 else 2)
    torch.testing.assert_close(logits(model), logits(reference))

# %%

# sphinx_gallery_fold = "Plotting code"
tables: list[Any] = [None] * N
dist.all_gather_object(tables, counted)
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(3, figsize=(7, 4.2), sharex=True, layout="constrained")
    for stage, ax in enumerate(axes, 1):
        for part, (left, whole) in enumerate([(0, 4), (4.5, 4), (9, 8)]):
            for r, table in enumerate(tables):
                size = table[stage][part]
                ax.barh(r, whole, left=left, color="0.92")
                ax.barh(r, size, left=left + r * size % whole, color=COLOURS[r])
        ax.set_title(f"stage {stage}: {sum(counted[stage]):g} of 16 bytes", loc="left")
        ax.set_yticks(range(N), [f"rank {r}" for r in range(N)])
        ax.set_xticks([2, 6.5, 13], ["weights", "gradients", "optimizer state"])
        ax.tick_params(length=0)
        ax.invert_yaxis()
        ax.spines[:].set_visible(False)
    fig.set_label(
        "What each rank holds. Stage 1 leaves it one slice of the optimizer state, "
        "stage 2 one slice of the gradients too, and stage 3 one slice of everything."
    )
    fig.savefig("zero_stages.png", bbox_inches="tight")

# %%
# Stages 1 and 2 send no more than DDP does. Stage 3 sends half as much again, and it
# alone shrinks without limit as you add ranks. None of them shrinks the activations.
#
# What each stage is called
# -------------------------
# :doc:`DeepSpeed <../frameworks/deepspeed>` takes its keys under ``zero_optimization``.
# PyTorch's last three are ``fully_shard`` and its options.
#
# .. csv-table::
#     :header: DeepSpeed, PyTorch, FSDP1
#
#     ``"stage": 0``, DDP, ``NO_SHARD``
#     ``"stage": 1``, DDP with ``ZeroRedundancyOptimizer``, None
#     ``"stage": 2``, ``reshard_after_forward=False``, ``SHARD_GRAD_OP``
#     ``"stage": 3``, ``fully_shard``, ``FULL_SHARD``
#     ``offload_optimizer`` and ``offload_param``, ``CPUOffloadPolicy``, ``CPUOffload``
#
# Run PyTorch's four. The last is *offload*: the shards live in the machine's memory,
# the optimizer runs on the CPU, and the GPU holds only the weights in use.

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
mesh = init_device_mesh(device.type, (N,))


def fsdp(**options: object) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = copy.deepcopy(initial)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model, torch.optim.AdamW(model.parameters(), foreach=True, **ADAM)


ddp = DistributedDataParallel(copy.deepcopy(initial), gradient_as_bucket_view=True)
zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.AdamW, **ADAM)
jobs = {
    "stage 1": (ddp, zero),
    "stage 2": fsdp(reshard_after_forward=False),
    "stage 3": fsdp(),
    "offload": fsdp(offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda")),
}
for name, (model, optimizer) in jobs.items():
    train(model, optimizer, mine)
    sizes, where = held(model, optimizer), next(model.parameters()).device.type
    print(f"{name}: {[round(size, 1) for size in sizes]} bytes a parameter on {where}")
    assert sum(sizes) < 16 if optimizer is zero else sizes == predicted[3]
    torch.testing.assert_close(logits(model), logits(reference))

# %%
# - ``ZeroRedundancyOptimizer`` deals out whole tensors, so its shares are only about
#   equal. It keeps DDP's all-reduce and then broadcasts the new weights: three trips.
# - FSDP's stage 2 looks like stage 3 between steps. But it gathers once, and holds all
#   weights from forward to backward: :doc:`the FSDP tutorial <../fsdp/fully_shard>`
#   counts that in its exercise.
# - Offload copies every shard to the GPU and its gradient back in each step, so try it
#   last. In a run on the CPU nothing moves, and ``pin_memory`` has to be off. On GPUs,
#   clipping then needs :doc:`a backend for CPU tensors </errors/cpu_tensor_on_nccl>`.
#
# A mistake: a second save without consolidating
# ----------------------------------------------
# To save a ``ZeroRedundancyOptimizer``, all ranks call ``consolidate_state_dict()``,
# which copies their state to rank 0. If you never do, ``state_dict()``
# :doc:`raises an error </errors/not_consolidated>`. If you did once, it does not. Look
# at the step that Adam has noted for each tensor.


def saved_steps() -> list[int]:
    return sorted({int(s["step"]) for s in zero.state_dict()["state"].values()})


zero.consolidate_state_dict()
if rank == 0:
    print("saved after step 2:", saved_steps())
train(ddp, zero, mine)
if rank == 0:
    print("saved after step 4:", saved_steps())
    assert saved_steps()[0] == 2

# %%
# The second checkpoint would pair new weights with old state. (On the CPU, rank 0's own
# part is up to date, because the copy shares its memory.) Consolidate before *every*
# save, and the state is that of one process.

zero.consolidate_state_dict(to=0)
train(reference, alone, data.split(BATCH)[:2])
if rank == 0:
    print("consolidated again:", saved_steps())
    ours, theirs = zero.state_dict()["state"], alone.state_dict()["state"]
    torch.testing.assert_close(ours, theirs, check_device=False)

# %%
# Recap
# -----
# - On N ranks, a parameter takes 8 + 8/N bytes at stage 1, 4 + 12/N at stage 2, and
#   16/N at stage 3. Take the lowest stage that fits.
# - ``ZeroRedundancyOptimizer`` is stage 1, and ``fully_shard`` is stage 2 or 3.
# - Call ``consolidate_state_dict`` on all ranks before every save.
#
# **Exercise.** Tie the head's weight to the embedding's, and train at stage 3 by hand.
# Does it still match one process? What does the tie do to the bytes and the trips?

# sphinx_gallery_fold = "Answer"
# It matches, and the tied weight is stored and scattered once. But both of its layers
# gather it, in forward and in backward, so it makes five trips and not three.
tied = copy.deepcopy(initial)
tied.head.weight = tied.embed.weight
plain, by_hand = copy.deepcopy(tied), ByHand(tied, stage=3)
train(plain, torch.optim.AdamW(plain.parameters(), **ADAM), data.split(BATCH)[:2])
train(tied, by_hand, mine)
print(f"{held(tied, by_hand)} bytes a parameter, {by_hand.sent:,} bytes a step")
assert by_hand.sent == 4 * (3 * (P - 2 * VOCAB * WIDTH) + 5 * VOCAB * WIDTH)
torch.testing.assert_close(logits(tied), logits(plain), rtol=1e-4, atol=1e-4)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../fsdp/fully_shard` takes stage 3 to a real training loop.
