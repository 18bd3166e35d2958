"""
Tell whether a job is fast
==========================

The FLOPs of a token follow from the model's shape, and they turn tokens a second into a
share of what the hardware can do.

You will count FLOPs, work out MFU, measure bus bandwidth with a benchmark for your own
cluster, and find the batch at which communication hides behind compute. Read
:doc:`/concepts/communication` first. The times on this page are those of the machine
that ran it: **a CPU's times say nothing about a GPU's**.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_companions = ["bus_bandwidth.py"]
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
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

SUPPORTED_RANKS = (2, 4, 8)  # the batch must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# FLOPs a token
# -------------
# In a matrix product, each weight does one multiplication and one addition for each
# token: 2 floating-point operations, or FLOPs. Backward does two such products, for the
# gradients of the input and of the weight. That makes **6 FLOPs for each weight**.
#
# Attention has two products with no weights, in which a token meets every position of
# its row. By the same count they add 12 FLOPs for each layer, unit of width and
# position. By convention, the half that a causal mask skips counts too.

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
# Predict, and then let ``FlopCounterMode`` count. It does not know the CPU's attention
# kernel, so ask for the plain version, which it counts alike on every device.

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def predict(weights: int, depth: int, width: int, context: int) -> int:
    return 6 * weights + 12 * depth * width * context


def count(get_loss: Callable[[], torch.Tensor]) -> int:
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        get_loss().backward()
    return counter.get_total_flops()


torch.manual_seed(0)
initial, batch = TinyLM().to(device), data[:BATCH]
weights = sum(m.weight.numel() for m in initial.modules() if isinstance(m, nn.Linear))
per_token = predict(weights, len(initial.blocks), WIDTH, CONTEXT)

reference = copy.deepcopy(initial)
alone = count(lambda: loss_on(reference, batch))
print(f"predicted {per_token:,} FLOPs a token, counted {alone // (BATCH * CONTEXT):,}")
assert alone == per_token * BATCH * CONTEXT

# %%
# More ranks divide this work, and add none. Under DDP their counts should add up to
# that of one process, for the same gradient.

from torch.nn.parallel import DistributedDataParallel

ddp = DistributedDataParallel(copy.deepcopy(initial))
rows = batch.chunk(world_size)[rank]
total = torch.tensor(mine := count(lambda: loss_on(ddp, rows)), device=device)
dist.all_reduce(total)
print(f"I did {mine:,} of {total:,} FLOPs")

assert total == alone
for ours, theirs in zip(ddp.parameters(), reference.parameters(), strict=True):
    torch.testing.assert_close(ours.grad, theirs.grad)

# %%
# A mistake: subtracting a tied embedding
# ---------------------------------------
# An embedding is a look-up and does no arithmetic, so people take 6 times the
# parameters *without* it. If the head is tied to the embedding, that drops the head
# too, which may be the largest product of all.
#
# For your own model, count. On the :term:`meta device` that takes no memory and does no
# arithmetic, whatever the size. Here is another design, with a real vocabulary.

with torch.device("meta"):
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in "ab"]
    own = nn.Sequential(nn.Embedding(50_000, 768), *layers, nn.Linear(768, 50_000))
    own[-1].weight = own[0].weight
    tokens = torch.zeros(1, 1024, dtype=torch.long)

if rank == 0:
    counted = count(lambda: own(tokens).sum()) // tokens.numel()
    everything = sum(p.numel() for p in own.parameters())
    right = predict(everything, 2, 768, 1024)
    wrong = predict(everything - own[0].weight.numel(), 2, 768, 1024)
    print(f"counted {counted:,} FLOPs a token")
    print(f"formula {right:,} with the tied weight, and {wrong:,} without")
    assert math.isclose(right, counted, rel_tol=0.01) and wrong < counted / 2

# %%
# From tokens a second to MFU
# ---------------------------
# Model FLOPs utilisation (:term:`MFU`) is the FLOPs a token, times the tokens that *one
# GPU* trains on in a second, over that GPU's peak. Take the peak for your dtype, and
# without sparsity: `NVIDIA lists <https://www.nvidia.com/en-us/data-center/h100/>`_ an
# H100 SXM at 1,979 TFLOPS in bfloat16 *with* sparsity, and the dense peak is half that.
#
# Try it on a published run. `torchtitan reports
# <https://github.com/pytorch/torchtitan/blob/041336434916bdc0f88c1f89fda176fd3c2092e4/docs/performance.md>`_
# 2,973 tokens a second on each of 64 A100s, and an MFU of 58.2%, for Llama 3 8B. Its
# rows have 8,192 tokens.

PEAK = {"A100": 312e12, "H100 SXM": 989e12}  # NVIDIA's figures for dense bfloat16
LLAMA, EMBEDDING = 8_030_000_000, 128_256 * 4096  # its head is not tied

strict, loose = (
    predict(size, depth=32, width=4096, context=8192) * 2973 / PEAK["A100"]
    for size in (LLAMA - EMBEDDING, LLAMA)
)
print(f"MFU {strict:.1%}, or {loose:.1%} if the embedding counts as arithmetic")
assert round(100 * loose, 1) == 58.2

# %%
# The second figure is the published one. Conventions differ by a few points, so compare
# two MFUs only if they were counted alike. This is a tuned job, and still far from
# 100%: norms, the optimizer and waiting for the network all take time and count for
# nothing.
#
# For your own job you need the time of a step. ``timed``, from this page's companion,
# leaves out the first calls, waits for the GPU, and reports the slowest rank. This
# machine has no entry in ``PEAK``, so let a large matrix product stand in for its peak.

sys.path.insert(0, str(Path(__file__).parent))
from bus_bandwidth import benchmark, line, timed

optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)


def step() -> None:
    optimizer.zero_grad()
    loss_on(ddp, rows).backward()
    optimizer.step()


side = 384 if device.type != "cuda" else 8192
square = torch.randn(side, side, device=device)
peak = 2 * side**3 / timed(lambda: square @ square, device, repeats=5)
seconds = timed(step, device, repeats=5)
rate = len(rows) * CONTEXT / seconds
print(f"{rate:,.0f} tokens a second for each rank: MFU {per_token * rate / peak:.1%}")

# %%
# A model this small spends its time in Python and in waiting. If your own figure is
# low, first find out what the links can do.
#
# Measure bus bandwidth
# ---------------------
# A tensor's size over the time of its collective falls as you add ranks, even on the
# same links. :term:`Bus bandwidth <bus bandwidth>` counts the bytes that each rank must
# *send* instead, so you can set it beside the speed of a link. The shares below are
# those of NVIDIA's `nccl-tests
# <https://github.com/NVIDIA/nccl-tests/blob/master/doc/PERFORMANCE.md>`_, which prints
# the same quantity as ``busbw``.
#
# .. literalinclude:: bus_bandwidth.py
#     :pyobject: benchmark
#
# Check the shares against a ring, in which a rank passes on one piece in each of N - 1
# steps, and goes round twice for an all-reduce.

table = [benchmark(2**power, device, repeats=3) for power in (14, 18, 22)]
if rank == 0:
    print(*(line(results) for results in table), sep="\n")

for results in table:
    for result, trips in zip(results, (2, 1, 1), strict=True):
        in_a_ring = trips * (world_size - 1) * (result.size // world_size)
        assert math.isclose(result.bus_bandwidth * result.seconds, in_a_ring)

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    fig, ax = plt.subplots(figsize=(7, 3.2))
    for column, style in zip(
        zip(*table, strict=True), ["o-", "s--", "^:"], strict=True
    ):
        names, sizes, _, speeds = zip(*column, strict=True)
        ax.loglog(sizes, [s / 1e9 for s in speeds], style, color="0.2", label=names[0])
    ax.set_xticks(sizes, [f"{size // 2**10:,} KiB" for size in sizes])
    ax.set(ylabel="bus bandwidth in GB/s", xlabel="size of the tensor")
    ax.set_title(f"{world_size} ranks on {device.type}, in this run only")
    ax.yaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    fig.set_label(
        "Bus bandwidth of all-reduce, all-gather and reduce-scatter in this run, "
        "against the size of the tensor, on logarithmic axes."
    )
    fig.savefig("bus_bandwidth.png", bbox_inches="tight")

# %%
# A small tensor measures latency, so read the bandwidth at sizes where the curve has
# levelled off. Run alone on GPUs, the file goes up to 1 GiB. Start it on one node, and
# then on :doc:`several <../launch/multi_node>`, in place of your training script.
#
# .. code-block:: bash
#
#     # Not run: it needs your GPUs.
#     torchrun --standalone --nproc-per-node gpu bus_bandwidth.py
#
# Compare the last line with :doc:`the speed of your links </concepts/communication>`.
# If it is a small part of that, the fault is in the network or in NCCL's choice of it,
# and no change to the model will mend it.
#
# When communication hides
# ------------------------
# DDP sends gradients while backward runs. For each parameter, backward does 4 FLOPs a
# token, and a rank sends about 8 bytes: a float32 gradient, round the ring twice. The
# transfer can hide if it takes less time than the arithmetic. Both grow with the
# parameters, so the model's size cancels, and what is left is **a number of tokens for
# each GPU**.
#
# FSDP's backward sends 6 bytes, with bfloat16 weights and float32 gradients. These
# lines are calculated, for an H100 at an assumed 40% of its peak, with attention and
# latency left out. Put in your own two numbers.


def tokens_to_hide(sent: int, flops: float, bus_bandwidth: float) -> float:
    return (sent / bus_bandwidth) / (4 / flops)


LINKS = {"NVLink": 450e9, "InfiniBand, one adapter": 50e9, "10 Gbit Ethernet": 1.25e9}
for name, speed in LINKS.items():
    needs = (tokens_to_hide(sent, 0.4 * PEAK["H100 SXM"], speed) for sent in (8, 6))
    print("{:23}  DDP {:7,.0f} tokens   FSDP {:7,.0f} tokens".format(name, *needs))

# %%
# One row of 4,096 tokens is enough inside a node, and not over the other two links.
#
# To see what did not hide in a real step, time it again under ``no_sync``, which sends
# nothing. If the transfer hides, the two times agree. If not, they differ by about the
# time of an all-reduce of the gradients. Do this last, since the replicas drift apart.

gradients = sum(p.nbytes for p in ddp.parameters())
transfer = benchmark(gradients, device, repeats=5)[0].seconds
with ddp.no_sync():
    silent = timed(step, device, repeats=5)
print(f"a step takes {1000 * seconds:.1f} ms, and {1000 * silent:.1f} ms", end=" ")
print(f"under no_sync; its all-reduce alone takes {1000 * transfer:.1f} ms")

# %%
# This model has one :term:`bucket`, which leaves when backward ends, so nothing can
# hide, and on shared CPU cores the times are noisy too. Where your difference is large,
# send less often with :doc:`accumulation <../data_parallel/batch_size>`, or look for a
# :doc:`straggler <../operations/profiling>`.
#
# Recap
# -----
# - A token costs 6 FLOPs for each weight of a matrix product, plus attention.
# - MFU is that, times one GPU's tokens a second, over its dense peak.
# - Measure bus bandwidth on large tensors. With the GPU's speed, it sets the tokens
#   that each GPU needs for communication to hide.
#
# **Exercise.** Count the FLOPs with :doc:`each block checkpointed
# <../memory/activation_checkpointing>`. If you took that count for your MFU, by how
# much would you flatter the job?

# sphinx_gallery_fold = "Answer"
# By the share of work that is done twice. MFU counts only what the model needs, so
# count with checkpointing off. The larger figure is called hardware FLOPs utilisation.
from functools import partial

from torch.utils.checkpoint import checkpoint

for block in reference.blocks:
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)
extra = count(lambda: loss_on(reference, batch)) / alone - 1
print(f"{extra:.0%} more FLOPs for the same tokens")
assert 0.1 < extra < 1 / 3

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`compile` speeds up the part of a step that is not matrix products.
