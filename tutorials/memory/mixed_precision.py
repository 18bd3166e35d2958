"""
Train in 16 bits, and know what is close enough
===============================================

Computing in bfloat16 saves up to half of the activations and changes only the rounding,
which one extra run lets you tell from a bug.

You will use autocast and FSDP's policy, choose the dtype of the reduction, scale a
float16 loss, and judge a resumed run. Read :doc:`accounting` first. The page also uses
:doc:`../fsdp/fully_shard`.
"""

# sphinx_gallery_ranks = 2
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
    raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 2 {__file__!r}")
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = connect()

SUPPORTED_RANKS = (2, 4)  # the batch must divide evenly
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# What 16 bits lose
# -----------------
# bfloat16 has the range of float32, and only two to three decimal digits. float16 has
# one more digit, and a narrow range. Try a small update, a tiny gradient and a large
# number in each.

for dtype in (torch.float32, torch.bfloat16, torch.float16):
    a, b, c = torch.tensor([1.002, 1e-8, 1e5]).to(dtype).tolist()
    print(f"{dtype!s:14}  1.002 is {a:.4f}   1e-8 is {b:.1e}   1e5 is {c:.0f}")

# %%
# A bfloat16 weight would lose that update altogether. So :term:`mixed precision`
# computes in 16 bits, and keeps the weights that the optimizer updates in float32.
#
# Two ways to compute in bfloat16
# -------------------------------
# The reference is one process in float32. The model's head is tied to its embedding.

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
# ``one_pass`` works for any model. It adds up what autograd saves for backward, and
# ``gap`` gives a difference as a share of the reference's length.

torch.manual_seed(0)
initial, rows = TinyLM(depth=1).to(device), data[:BATCH].chunk(world_size)[rank]
initial.head.weight = nn.init.normal_(initial.embed.weight, std=0.1)

from torch.distributed.tensor import DTensor


def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    whole = (t.full_tensor() if isinstance(t, DTensor) else t for t in tensors)
    return torch.cat([t.detach().flatten() for t in whole])


def gap(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return ((ours - theirs).norm() / theirs.norm()).item()


def one_pass(model: nn.Module, rows: torch.Tensor, autocast: bool = False) -> tuple:
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        torch.autocast(device.type, torch.bfloat16, enabled=autocast),
    ):
        loss = loss_on(model, rows)
    loss.backward()  # outside autocast
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    return sum(saved.values()), flat(gradients)


_, exact = one_pass(copy.deepcopy(initial), data[:BATCH])
in_float32, _ = one_pass(copy.deepcopy(initial), rows)

# %%
# **With DDP, use** :class:`torch.autocast`, around the forward pass and the loss. It
# runs matrix products in bfloat16 and the loss in float32. Gradients are float32, and
# are sent so.
#
# **With FSDP, give it a** :class:`~torch.distributed.fsdp.MixedPrecisionPolicy`. It
# casts the weights before it gathers them, which halves the all-gathers, and the whole
# model then runs in bfloat16. Have the outermost call return float32, for the loss.
#
# Predict somewhat over half the bytes, since the loss stays float32, and a gradient
# that is off by no more than about bfloat16's step of 1 in 128.

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
mesh = init_device_mesh(device.type, (world_size,))


def sharded(dtype: torch.dtype = torch.bfloat16, mesh: DeviceMesh = mesh) -> TinyLM:
    model = copy.deepcopy(initial)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    outer = MixedPrecisionPolicy(dtype, torch.float32, output_dtype=torch.float32)
    return fully_shard(model, mesh=mesh, mp_policy=outer)


ddp = DistributedDataParallel(copy.deepcopy(initial))
ways = {"policy": one_pass(sharded(), rows)}
if device.type in ("cpu", "cuda"):  # not every kind of device has autocast
    ways["autocast"] = one_pass(ddp, rows, autocast=True)
for name, (size, gradient) in ways.items():
    print(f"{name:8}: {size / in_float32:.0%} of float32's bytes,", end=" ")
    print(f"gradient in {gradient.dtype} and {gap(gradient, exact):.2%} off")
    assert 0.5 < size / in_float32 < 0.9 and gap(gradient, exact) < 2 / 128

# %%
# Autocast saves less, because the sums between the blocks stay in float32. Neither way
# shrinks the 16 bytes of each parameter. A policy does not cast your buffers, which can
# end in :doc:`an error about dtypes </errors/matmul_dtypes>`. It does cast every float
# argument of a sharded module, and bfloat16 rounds a position of 257 to 256. To keep
# such an argument exact, give that module's policy ``cast_forward_inputs=False``.
#
# Reduce in float32
# -----------------
# If you leave ``reduce_dtype`` out, FSDP adds up the ranks' gradients in bfloat16 too.
# Give a weight the gradient 256 on rank 0, and 1 on each other rank.

means = {}
for reduce_dtype in (None, torch.float32):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    layer = fully_shard(nn.Linear(1, world_size), mesh=mesh, mp_policy=policy)
    layer(torch.tensor([[1.0 if rank else 256.0]], device=device)).sum().backward()
    means[reduce_dtype] = layer.weight.grad.to_local().item()
    print(f"reduce_dtype={reduce_dtype}: mean gradient {means[reduce_dtype]}")

assert means[torch.float32] == (256 + world_size - 1) / world_size != means[None]

# %%
# In bfloat16, 256 + 1 is 256. The more ranks, the more such additions. float32 avoids
# them, and doubles the bytes of the reduce-scatter.
#
# float16 needs a loss scaler
# ---------------------------
# GPUs from before the A100, such as the V100 and the T4, have fast float16 and no fast
# bfloat16. In float16, tiny gradients become zero. Divide the loss by 10,000, as a mean
# over that many times more tokens would.
#
# :class:`torch.amp.GradScaler` multiplies the loss by a large number, and divides the
# float32 gradients by it again. It works with FSDP's shards as it is.

for enabled in (False, True):
    model = sharded(torch.float16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device.type, enabled=enabled)
    scaler.scale(loss_on(model, rows) / 10_000).backward()
    scaler.unscale_(optimizer)  # before you clip or log the gradients
    error = gap(10_000 * flat(p.grad for p in model.parameters()), exact)
    scaler.step(optimizer)
    scaler.update()
    print(f"scale {scaler.get_scale():6.0f}: the gradient is {error:.2%} off")
    assert error < 0.01 if enabled else error > 0.1

# %%
# Too large a scale overflows, and then the scaler skips the step and halves the scale.
# All ranks must decide alike. Plant an infinity in rank 1's shard alone.

optimizer.zero_grad()
before = flat(model.parameters())
scaler.scale(loss_on(model, rows) / 10_000).backward()
if rank == 1:
    model.head.bias.grad.to_local()[0] = torch.inf
scaler.step(optimizer)
scaler.update()
skipped = torch.equal(flat(model.parameters()), before)
print(f"skipped: {skipped}, scale {scaler.get_scale():.0f}")
assert skipped and scaler.get_scale() == 2**15

# %%
# A yardstick for "close enough"
# ------------------------------
# In float32, two right runs agree to many digits. In bfloat16 they do not, and no fixed
# tolerance tells rounding from a bug. So **measure the rounding**: take the same steps
# in a way that has to be right and rounds differently. Here, deal the same rows to the
# ranks in another order. Compare how far the weights *moved*, since most of a weight is
# its starting value.
#
# The job to judge is a resume. Train four steps, save, and train four more.

from torch.distributed.checkpoint import state_dict as dcp

FULL = dcp.StateDictOptions(full_state_dict=True)
batches, start = data.split(BATCH), flat(initial.parameters())


def train(model: nn.Module, optimizer: Any, shares: Iterable) -> torch.Tensor:
    for share in shares:
        loss_on(model, share).backward()
        optimizer.step()
        optimizer.zero_grad()
    return flat(model.parameters()) - start


def job(mesh: DeviceMesh = mesh) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = sharded(mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=True)


first, mine = job(), [batch.chunk(world_size)[rank] for batch in batches]
train(*first, mine[:4])
checkpoint = copy.deepcopy(dcp.get_state_dict(*first, options=FULL))
unbroken = train(*first, mine[4:])

# %%
# Resume three times: on the same ranks, on one process, and with a common mistake,
# which is to load the weights and drop the optimizer's state.


def resume(mesh: DeviceMesh, shares: Iterable, with_state: bool = True) -> torch.Tensor:
    (model, optimizer), (weights, state) = job(mesh), copy.deepcopy(checkpoint)
    dcp.set_model_state_dict(model, weights, options=FULL)
    if with_state:
        dcp.set_optimizer_state_dict(model, optimizer, state, options=FULL)
    return train(model, optimizer, shares)


alone = init_device_mesh(device.type, (world_size, 1), mesh_dim_names=("all", "me"))
redealt = [batch[rank::world_size].contiguous() for batch in batches]
runs = {
    "yardstick: rows dealt anew": train(*job(), redealt),
    "resumed on the same ranks": resume(mesh, mine[4:]),
    "resumed on one process": resume(alone["me"], batches[4:]),
    "optimizer state dropped": resume(mesh, mine[4:], with_state=False),
}
gaps = [gap(moved, unbroken) for moved in runs.values()]
worst = [(moved - unbroken).abs().max().item() for moved in runs.values()]
for name, off, largest in zip(runs, gaps, worst, strict=True):
    print(f"{name:26} {off:6.2%} off; in one weight, up to {largest:.1e}")

yardstick, same, other, dropped = gaps
assert max(same, other) < 3 * yardstick < dropped

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, axes = plt.subplots(1, 2, figsize=(7.5, 2.4), sharey=True)
    labels = ["off, as a share of the movement", "largest difference in one weight"]
    for ax, values, label in zip(axes, (gaps, worst), labels, strict=True):
        ax.barh(list(runs), values, color=["0.7", "0.3", "0.3", COLOURS[5]])
        ax.axvline(values[0], color="black", linestyle="--")
        ax.set(xlabel=label, ylim=(3.5, -0.5))
        ax.spines[["top", "right"]].set_visible(False)
    fig.set_label(
        "Distance from the unbroken run. As a share of the movement, only the resume "
        "that dropped the optimizer state lies far beyond the yardstick. The largest "
        "difference in one weight does not set it apart."
    )
    fig.savefig("bf16_yardstick.png", bbox_inches="tight")

# %%
# Right resumes land within a few yardsticks, and the faulty one far outside. The usual
# measure, the largest difference in any one weight, cannot be trusted to tell them
# apart. Adam moves a weight at full speed even when its gradient is mere rounding, so
# that number is large in right runs too.
#
# The yardstick depends on the model, the rate and the number of steps, so measure your
# own, with dropout off, and at least two rows on each rank: with one, the new deal is
# the old one. :doc:`../debugging/numerics` has more on runs that differ.
#
# Recap
# -----
# - Keep the weights in float32. Use autocast with DDP, and a policy with FSDP.
# - Set ``reduce_dtype`` to float32. Only float16 needs a scaler.
# - Judge a bfloat16 run by the distance between two runs that are known to be right.
#
# **Exercise.** Convert the model itself with ``.bfloat16()``, and train it at a rate of
# 1e-4. The norms' weights start at 1. How many of them move?

# sphinx_gallery_fold = "Answer"
# None. Each update is about 1e-4, and the nearest bfloat16 below 1 is 1 - 1/256.
for dtype in (torch.float32, torch.bfloat16):
    model = copy.deepcopy(initial).to(dtype)
    train(model, torch.optim.AdamW(model.parameters(), lr=1e-4), mine[:3])
    count = (model.norm.weight != 1).sum().item()
    print(f"{dtype}: {count} of the last norm's {WIDTH} weights moved")
    assert count == (WIDTH if dtype == torch.float32 else 0)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`zero` divides the 16 bytes of each parameter among the ranks.
