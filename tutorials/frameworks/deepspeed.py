"""
Train with DeepSpeed, and get plain weights back
================================================

At each of its ZeRO stages, DeepSpeed's engine on two ranks ends with the weights of a
plain one-process loop.

You will set its three batch sizes, see what each stage takes off a rank, find two
things that the engine does unasked, and turn its checkpoint into an ordinary state
dict. Read :doc:`../memory/zero` first. The page needs ``pip install deepspeed``, and
downloads nothing.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_needs = ["deepspeed"]
# sphinx_gallery_timeout = 900
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import contextlib
import copy
import io
import logging
import os
import shutil
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector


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

SUPPORTED_RANKS = (2,)  # each rank must have several micro-batches
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# DeepSpeed has a CPU back end, and joins a process group that exists. On the CPU it
# first compiles an all-reduce for inference, which needs a C++ compiler. Training does
# not use that, so the page empties the list of what may be compiled. That list is not
# public, and your own script can leave it alone.

HERE = Path(__file__).resolve().parent  # or Python would import this deepspeed.py
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != HERE]
os.environ["DS_ACCELERATOR"] = device.type  # follow the setup cell's choice

import deepspeed

deepspeed.ops.__compatible_ops__ = {}
logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", category=FutureWarning)
print("DeepSpeed", deepspeed.__version__)

# %%
# The reference: one process
# --------------------------
# The model and the text are those of the DDP tutorial. The optimizer is SGD, which
# shows a wrong scale, with momentum, so that it has a state to shard.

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


SAMPLES, BATCH = 64, 8
text = " ".join(topics["specialnames"].split()).encode("ascii", "ignore")
data = torch.tensor(list(text[: SAMPLES * (CONTEXT + 1)])).view(SAMPLES, -1)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(device)
    logits = model(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


torch.manual_seed(0)
initial = TinyLM().to(device)

# %%

RATE = 0.3


def sgd_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.5)


order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(0))
batches = data[order].split(BATCH)
reference, reference_losses = copy.deepcopy(initial), []
optimizer = sgd_for(reference)
for rows in batches:
    loss = loss_on(reference, rows)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    reference_losses.append(loss.item())

print(f"loss {reference_losses[0]:.3f} -> {reference_losses[-1]:.3f}")
assert reference_losses[-1] < 0.85 * reference_losses[0], "the model must learn"

# %%
# Three batch sizes
# -----------------
# ``deepspeed.initialize`` takes a model, an optimizer and a configuration, which is a
# dictionary or a JSON file. It returns an *engine* that stands in for the first two.
# Three settings describe the batch, and they must obey one equation:
#
# ``train_batch_size`` = ``train_micro_batch_size_per_gpu`` x
# ``gradient_accumulation_steps`` x ranks.
#
# Give the :term:`global batch` and what fits on a device, and leave the third out. Then
# the same configuration means the same training run on another number of ranks.
#
# From stage 1 the optimizer sees flat shards, and no matrices. That suits SGD and
# AdamW, which treat each number alone. With the last setting below, Adafactor also
# runs, but silently takes other steps.

CONFIG = {
    "train_batch_size": BATCH,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.0,  # none, as in the reference
    "zero_allow_untested_optimizer": True,  # SGD is not on DeepSpeed's list
}


def start(stage: int, config: dict[str, Any] = CONFIG) -> Any:
    model = copy.deepcopy(initial)
    zero = {"stage": stage, "reduce_bucket_size": 10_000}
    zero["stage3_param_persistence_threshold"] = 0  # or small tensors stay whole
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=sgd_for(model),
        config=config | {"zero_optimization": zero},
    )
    return engine


engine = start(stage=0)
micro = engine.train_micro_batch_size_per_gpu()
accumulate = engine.gradient_accumulation_steps()
print(f"{engine.train_batch_size()} = {micro} x {accumulate} x {world_size} ranks")
assert micro * accumulate * world_size == BATCH

# %%
# A configuration with all three fits one number of ranks. Here is one that was written
# for a single GPU, and :doc:`its error </errors/deepspeed_config>`.

try:
    start(0, CONFIG | {"gradient_accumulation_steps": BATCH // micro})
except AssertionError as error:
    print(textwrap.fill(str(error), 78))
else:
    raise AssertionError("the three settings cannot all hold")

# %%
# The loop, at every stage
# ------------------------
# Call ``engine.backward`` and ``engine.step`` for *every* micro-batch. The engine
# divides the loss, counts the calls, and at the end of a batch updates the weights and
# clears the gradients. Splitting the data stays your job.


def train(engine: Any, divisor: int = 1) -> list[float]:
    losses = torch.zeros(len(batches), device=device)
    for step, rows in enumerate(batches):
        for piece in rows.chunk(world_size)[rank].split(micro):
            loss = loss_on(engine, piece)
            engine.backward(loss / divisor)  # the divisor is for a mistake, below
            engine.step()
            losses[step] += loss.detach() / (accumulate * world_size)
    dist.all_reduce(losses)
    return losses.tolist()


def error_of(engine: Any) -> float:
    """The largest difference from the reference's weights."""
    pairs = zip(engine.parameters(), reference.parameters(), strict=True)
    with deepspeed.zero.GatheredParameters(engine.parameters()):  # a collective
        return max((ours - theirs).abs().max().item() for ours, theirs in pairs)


# %%
# The :term:`ZeRO` stage is one number in the configuration, and the loop does not
# change. Predict what a rank holds. From stage 1 it should have only its share of the
# momentum. From stage 2 the whole gradients should be gone from the model, even in the
# middle of a batch, and at stage 3 the weights as well.

parameters = sum(p.numel() for p in initial.parameters())
curves = []
print("stage    error  momentum  gradients  weights")
for stage in range(4):
    begun = start(stage)
    begun.backward(loss_on(begun, data[:micro]))  # the first micro-batch of two
    gradients = sum(p.grad.numel() for p in begun.parameters() if p.grad is not None)

    engine = start(stage)
    curves.append(train(engine))
    error_now, state = error_of(engine), engine.client_optimizer.state.values()
    momentum = sum(each["momentum_buffer"].numel() for each in state)
    weights = sum(p.numel() for p in engine.parameters())
    print(f"{stage:5} {error_now:8.1e} {momentum:9,} {gradients:10,} {weights:8,}")

    assert error_now < 1e-5 and engine.global_steps == len(batches)
    assert momentum == parameters / (world_size if stage >= 1 else 1)
    assert (gradients, weights) == (parameters * (stage < 2), parameters * (stage < 3))

# %%
# Every stage matches one process. A zero does not mean that the rank holds nothing: its
# :term:`shard` has moved into the engine's own buffers. At stage 1 the gradients move
# there too, in the last ``backward`` of a batch. So from stage 1, code that reads
# ``p.grad``, such as :func:`~torch.nn.utils.clip_grad_norm_`, finds nothing to work on.
# Clipping belongs in the configuration.
#
# The engine also updates a parameter that a step does not use, where plain PyTorch
# skips it, so weight decay and momentum still move it. Freeze layers that never run.
#
# Get plain weights back
# ----------------------
# At stage 3, the usual ``torch.save(model.state_dict(), ...)`` succeeds, and saves a
# model without any numbers. You find out :doc:`when you load it
# </errors/state_dict_mismatch>`.

hollow = engine.module.state_dict()  # the last engine of the loop above
print("head.weight has the shape", tuple(hollow["head.weight"].shape))
try:
    TinyLM().load_state_dict(hollow)
except RuntimeError as error:
    print(textwrap.fill(" ".join(str(error).split("\n\t")[:2]), 78))
else:
    raise AssertionError("the weights are in the engine")

# %%
# Use ``save_checkpoint``, on *every* rank and with the same folder. Each rank writes
# its own shards of the weights and of the optimizer's state.

names = [tempfile.mkdtemp(prefix="checkpoints-", dir=".") if rank == 0 else ""]
dist.broadcast_object_list(names)
folder = Path(names[0])
engine.save_checkpoint(folder)
dist.barrier()

files = [path for path in folder.rglob("*") if path.is_file()]
print(*sorted(path.relative_to(folder) for path in files), sep="\n")

# %%
# One process can put those together, later and without a GPU. The ``zero_to_fp32.py``
# in the folder is the same converter as a command. Below stage 3, save
# ``engine.module.state_dict()`` instead, which is whole there.

from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

if rank == 0:
    chatter = io.StringIO()
    with contextlib.redirect_stdout(chatter), contextlib.redirect_stderr(chatter):
        plain = TinyLM().to(device)
        plain.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(str(folder)))
    torch.testing.assert_close(plain.state_dict(), reference.state_dict())
    print("head.weight has the shape", tuple(plain.head.weight.shape))
dist.barrier()
if rank == 0:
    shutil.rmtree(folder)

# %%
# A mistake: dividing the loss yourself
# -------------------------------------
# A loop that :term:`accumulated gradients <gradient accumulation>` by hand divides its
# loss by the number of micro-batches. Keep that line when you move to DeepSpeed, and
# the loss is divided twice.

divided = start(stage=2)
divided_losses = train(divided, divisor=accumulate)
print(f"the weights end {error_of(divided):.1e} away from the reference")
assert error_of(divided) > 1e-2

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(7, 3.6))
    ax.plot(reference_losses, color="black", label="one process")
    for stage, marker in enumerate("os+x"):
        look = {"color": "black", "mfc": "none", "ms": (12, 7, 7, 5)[stage], "mew": 0.7}
        ax.plot(curves[stage], marker, label=f"stage {stage}", **look)
    ax.plot(divided_losses, "--", color=COLOURS[5], label="loss divided by hand")
    ax.set(xlabel="step", ylabel="loss")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(ncols=2, frameon=False, fontsize=9, loc="upper right")
    fig.set_label(
        "Loss by step. All four stages lie on the one-process curve. The run that "
        "divides its loss by hand leaves it."
    )
    fig.savefig("deepspeed_loss.png", bbox_inches="tight")

# %%
# There is no error and the loss falls, but with SGD the learning rate is in effect
# halved. The fix is the loop as it first ran: give the engine the loss as it is.
#
# The engine clips unasked
# ------------------------
# A configuration without ``gradient_clipping`` gets a default, which was 0, for none,
# in older releases. A line of dashes gives a gradient large enough to show it, in the
# length of the first update.

dashes = torch.full_like(data[:micro], ord("-"))
left_out = {key: value for key, value in CONFIG.items() if key != "gradient_clipping"}
norms = []
for name, config in {"set to 0": CONFIG, "left out": left_out}.items():
    engine = start(2, config)
    for _ in range(accumulate):
        engine.backward(loss_on(engine, dashes))
        engine.step()
    new, old = (parameters_to_vector(m.parameters()) for m in (engine, initial))
    norms.append((new - old).norm().item() / RATE)
    print(f"gradient_clipping {name}: a gradient of norm {norms[-1]:.2f} was applied")

assert norms[0] > 2 and abs(norms[1] - (engine.gradient_clipping() or norms[0])) < 1e-3

# %%
# Clipping is often what you want, but write the value down, or an upgrade can change
# your run.
#
# On GPUs and on several machines
# -------------------------------
# The file stays as it is, and ``torchrun`` starts it as in :doc:`../launch/multi_node`.
# DeepSpeed's own ``deepspeed`` command is optional. It reads a host file and logs in to
# the other machines, which brings :doc:`errors of its own
# </errors/deepspeed_launcher>`. Its fused and offloaded optimizers, which this page
# does not run, are :doc:`compiled at first use </errors/extension_build>`.
#
# Recap
# -----
# - Give two of the three batch settings, and write ``gradient_clipping`` down.
# - Call ``engine.backward`` and ``engine.step`` for each micro-batch, and do not divide
#   the loss.
# - With SGD or AdamW, the stage changes what a rank holds, and not the result.
# - At stage 3 the model's own state dict is hollow. Save with the engine, and convert.
#
# **Exercise.** The configuration does not reach into your data loader. Suppose that it
# says 4 rows a micro-batch while your loop still feeds 2. Does the engine object? How
# many rows does an update use?

# sphinx_gallery_fold = "Answer"
# It does not object: it counts calls, and never rows. It now expects half as many
# micro-batches, so it updates twice as often, on half the batch that it reports.
misled = start(0, CONFIG | {"train_micro_batch_size_per_gpu": 4})
train(misled)
used = SAMPLES // misled.global_steps
print(f"{used} rows an update, and the engine reports {misled.train_batch_size()}")
assert used == BATCH // 2 and misled.train_batch_size() == BATCH

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# This is the last tutorial. To size a job of your own, go back to
# :doc:`../scaling/choose`, and when one fails, look its message up in the
# :doc:`error index </errors/index>`.
