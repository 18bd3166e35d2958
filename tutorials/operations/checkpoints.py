"""
Save on four ranks, resume on two
=================================

A sharded job stops in the middle of an epoch, resumes on half as many ranks, and ends
with the weights of a run that never stopped.

Every rank calls ``dcp.save``, into a new folder each time. To resume, build a fresh job
and let ``dcp.load`` fill it in. Read :doc:`../fsdp/fully_shard` first.
"""

# sphinx_gallery_ranks = 4
# sphinx_gallery_shared = ["connect", "VOCAB", "Block", "TinyLM", "text", "loss_on", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import os
import shutil
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard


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

SUPPORTED_RANKS = (2, 4, 8)  # the batch must divide evenly, also over half the ranks
if world_size not in SUPPORTED_RANKS:
    raise SystemExit(f"This page supports these rank counts: {SUPPORTED_RANKS}")

# %%
# What a job has to remember
# --------------------------
# A :term:`checkpoint` must hold everything that the next step depends on. Here that is
# five things: the weights, the optimizer's momentum, the place in the learning rate's
# schedule, a random number generator, and the position in the data.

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


# FSDP warns against changing this model's output in place. This page never does.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")

# %%
# ``start`` makes the five afresh. Given a mesh, it shards the model over it.

STOP, STEPS = 11, 20  # an epoch has 8 steps


@dataclass
class Job:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    rng: torch.Generator
    position: int  # rows used so far, by all ranks together
    share: slice  # this rank's rows of a batch, which is not saved


def start(mesh: DeviceMesh | None = None) -> Job:
    torch.manual_seed(0)
    model, share = TinyLM().to(device), slice(None)
    if mesh is not None:
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
        rows, me = BATCH // mesh.size(), mesh.get_local_rank()
        share = slice(me * rows, (me + 1) * rows)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: 1 - s / STEPS)
    return Job(model, optimizer, scheduler, torch.Generator().manual_seed(0), 0, share)


# %%
# The reference: one process that never stops
# -------------------------------------------
# The generator blanks out characters *before* a rank takes its share, and the position
# counts rows of the whole job. So none of the five depends on the number of ranks.


def train(job: Job, steps: int) -> torch.Tensor:
    losses = []
    for _ in range(steps):
        epoch, offset = divmod(job.position, SAMPLES)
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        batch = data[order[offset : offset + BATCH]]
        batch[torch.rand(batch.shape, generator=job.rng) < 0.1] = ord("_")
        loss = loss_on(job.model, batch[job.share])
        loss.backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
        job.scheduler.step()
        job.position += BATCH
        losses.append(loss.detach())
    return torch.stack(losses)


reference = start()
reference_losses = train(reference, STEPS)
print(f"loss {reference_losses[0]:.3f} -> {reference_losses[-1]:.3f}")
assert reference_losses[-1] < 0.75 * reference_losses[0], "the model must learn"

# %%
# Save from every rank
# --------------------
# With ``torch.distributed.checkpoint``, or DCP, each rank writes its own shards into
# one folder. :func:`~torch.distributed.checkpoint.state_dict.get_state_dict` keys the
# model and the optimizer by the parameters' plain names. ``dcp.save`` is a collective:
# never put it under ``if rank == 0``.


def state_of(job: Job) -> dict[str, Any]:
    model_state, optimizer_state = states.get_state_dict(job.model, job.optimizer)
    return {
        "model": model_state,
        "optimizer": optimizer_state,
        "scheduler": job.scheduler.state_dict(),
        "rng": job.rng.get_state(),
        "position": job.position,
    }


names = [tempfile.mkdtemp(prefix="checkpoints-", dir=".") if rank == 0 else ""]
dist.broadcast_object_list(names)
root = Path(names[0])

mesh = init_device_mesh(device.type, (world_size,))
job = start(mesh)
early_losses = train(job, STOP)
saved = root / f"step-{STOP:06}"
dcp.save(state_of(job), checkpoint_id=saved)

files = sorted(path.name for path in saved.iterdir())
print(*files)
assert len(files) == world_size + 1

# %%
# There is a data file for each rank, and an index, ``.metadata``. An entry that is no
# DTensor is taken to be equal on all ranks, so state that differs, such as dropout's
# generator, :doc:`needs the rank in its key </errors/one_copy_of_state>`.
#
# Resume on half the ranks
# ------------------------
# Loading works in place. Build a fresh job, in whatever layout you now want, and hand
# its dictionary to ``dcp.load``. Then put each part back where it belongs.

PARTS = ("model", "optimizer", "scheduler", "rng", "position")


def resume(folder: Path, mesh: DeviceMesh, parts: tuple[str, ...] = PARTS) -> Job:
    job = start(mesh)
    state = state_of(job)
    loaded = {part: state[part] for part in parts}
    dcp.load(loaded, checkpoint_id=folder, process_group=mesh.get_group())
    state.update(loaded)
    states.set_state_dict(
        job.model,
        job.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    job.scheduler.load_state_dict(state["scheduler"])
    job.rng.set_state(state["rng"])
    job.position = state["position"]
    return job


# %%
# A :term:`process group` of the first half of the ranks stands in for a new, smaller
# job. Each takes twice the rows, so that the :term:`global batch` stays the same.


def weights_of(job: Job) -> dict[str, torch.Tensor]:
    return {name: p.full_tensor() for name, p in job.model.state_dict().items()}


def error_of(job: Job) -> float:
    """The largest difference from the reference's final weights."""
    weights, final = weights_of(job), reference.model.state_dict()
    return max((weights[name] - final[name]).abs().max().item() for name in final)


half = dist.new_group(list(range(world_size // 2)))
if rank < world_size // 2:
    resumed = resume(saved, DeviceMesh.from_group(half, device.type))
    before, after = (len(j.model.head.weight.to_local()) for j in (job, resumed))
    print(f"my rows of the head: {before} when saved, {after} now")
    print("resuming in epoch {}, at row {}".format(*divmod(resumed.position, SAMPLES)))
    late_losses = train(resumed, STEPS - STOP)
    dist.all_reduce(late_losses, group=half)
    print(f"the weights differ from the reference's by {error_of(resumed):.1e}")

    assert after == 2 * before
    torch.testing.assert_close(weights_of(resumed), reference.model.state_dict())

# %%
# A mistake: saving only the weights
# ----------------------------------
# Resume again without one part, and last with the weights alone. None raises an error.

cases = {f"no {part}": tuple(p for p in PARTS if p != part) for part in PARTS[1:]}
cases["weights only"] = ("model",)
errors = {}
for name, parts in cases.items():
    partial = resume(saved, mesh, parts)
    partial_losses = train(partial, STEPS - STOP)
    errors[name] = error_of(partial)
    print(f"{name:13} ends {errors[name]:.1e} away from the reference")

assert min(errors.values()) > 1e-3, "every part matters"
dist.all_reduce(early_losses)
dist.all_reduce(partial_losses)

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(7, 3.6))
    late, few = range(STOP, STEPS), world_size // 2
    ax.plot(reference_losses.cpu(), color="black", label="one process, never stopped")
    for steps, total, ranks, style, colour, label in [
        (range(STOP), early_losses, world_size, "o", "white", f"{world_size} ranks"),
        (late, late_losses, few, "s", COLOURS[2], f"resumed on {few}, with all parts"),
        (late, partial_losses, world_size, "^:", COLOURS[5], "resumed, weights only"),
    ]:
        ax.plot(steps, total.cpu() / ranks, style, color="0.2", mfc=colour, label=label)
    ax.axvline(STOP - 0.5, color="0.6", linestyle="--")
    ax.text(
        STOP - 0.7, 0.95, "checkpoint", ha="right", transform=ax.get_xaxis_transform()
    )
    ax.set(xlabel="step", ylabel="loss", xticks=range(0, STEPS, 2))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="upper right", fontsize=9)
    fig.set_label(
        "Loss by step. Before the checkpoint, and after a full resume on half the "
        "ranks, the points lie on the curve of the run that never stopped. After a "
        "resume from the weights alone they leave it."
    )
    fig.savefig("resume.png", bbox_inches="tight")

# %%
# With the weights alone the loss still looks plausible. But the learning rate jumps
# back, and the job reads its first epoch again.
#
# Save in the background
# ----------------------
# ``dcp.async_save`` copies the state to CPU memory, and leaves the writing to a thread.
# That thread makes collective calls, so :doc:`give it its own gloo group
# </errors/checkpoint_async>`. Wait for the result before the next save.

background = dist.new_group(backend="gloo")

train(job, 3)
newer = root / f"step-{STOP + 3:06}"
snapshot = weights_of(job)
saving = dcp.async_save(state_of(job), checkpoint_id=newer, process_group=background)
train(job, 3)  # changes the weights while they are being written
saving.result()

torch.testing.assert_close(weights_of(resume(newer, mesh)), snapshot, rtol=0, atol=0)
print(f"{newer.name} holds the weights from the moment of the call")

# %%
# When a save is cut off
# ----------------------
# Jobs also die while they save, as here, where the last rank's disk is full. DCP writes
# the index only when every rank has succeeded. So save each checkpoint into a **new
# folder**, and resume from the newest one **that has an index**.


class FullDisk(dcp.FileSystemWriter):
    def write_data(self, *args: Any) -> Any:
        if rank == world_size - 1:
            raise OSError("No space left on device")
        return super().write_data(*args)


def failing_save(writer: dcp.FileSystemWriter) -> None:
    try:
        dcp.save(state_of(job), storage_writer=writer)
    except dcp.CheckpointException as error:
        print(f"the save failed on ranks {list(error.failures)}")


failing_save(FullDisk(root / f"step-{STOP + 6:06}"))  # the zeros make the names sort
latest = max(index.parent for index in root.glob("step-*/.metadata"))
print("resuming from", latest.name)
assert latest == newer

recovered = resume(latest, mesh)
train(recovered, STEPS - recovered.position // BATCH)
torch.testing.assert_close(weights_of(recovered), reference.model.state_dict())

# %%
# A mistake: saving over the last checkpoint
# ------------------------------------------
# Let the same failure strike a folder that holds a checkpoint. With ``overwrite=False``
# DCP refuses to begin. By default it only warns.

warnings.filterwarnings("ignore", "Detected an existing checkpoint")
old = snapshot["head.weight"].chunk(world_size)[rank]
for overwrite in (False, True):
    failing_save(FullDisk(newer, overwrite=overwrite))
    mine = resume(newer, mesh).model.head.weight.to_local()
    is_new = torch.equal(mine, job.model.head.weight.to_local())
    print(f"{overwrite=}: my shard is from step {STOP + (6 if is_new else 3)}")
    assert is_new if overwrite and rank < world_size - 1 else torch.equal(mine, old)

# %%
# The old index is still there, so the folder loads without complaint. But it is a blend
# of two steps, and the good checkpoint is gone.
#
# Export one file
# ---------------
# For a file that ``torch.load`` reads, ask for the full state dict. All ranks make the
# call, and only rank 0 gets the result. Or convert a folder later, in one process, with
# ``dcp_to_torch_save``.

options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
whole = states.get_model_state_dict(recovered.model, options=options)
print(f"I got {len(whole)} tensors")
dcp.save(state_of(recovered), checkpoint_id=root / "final")

if rank == 0:
    torch.save(whole, root / "model.pt")
    dcp_to_torch_save(root / "final", root / "all.pt")
    for weights in torch.load(root / "model.pt"), torch.load(root / "all.pt")["model"]:
        plain = TinyLM().to(device)  # no mesh, no DTensor and no DCP
        plain.load_state_dict(weights)
        torch.testing.assert_close(plain.state_dict(), reference.model.state_dict())
    print("both files give a plain TinyLM the reference's weights")

# %%
# On GPUs and on several machines
# -------------------------------
# All nodes must :doc:`see the same folder </errors/checkpoint_path>`, because a rank
# may need pieces that any other wrote. And ``.metadata`` is a pickle, which can run
# code, so load only checkpoints that you trust.
#
# Recap
# -----
# - Save the model, optimizer, scheduler, random state and data position.
# - All ranks call ``dcp.save`` and ``dcp.load``. The number of ranks may change in
#   between, if you keep the global batch.
# - Save into a new folder each time, and resume from the newest with ``.metadata``.
#
# **Exercise.** Suppose that ``position`` counted only the rows that this rank has used.
# Where would the job on half the ranks resume, if it multiplied that by its own world
# size?

# sphinx_gallery_fold = "Answer"
# Half as far in as it should. It would repeat half of what it has seen, without an
# error. Save state in terms of the whole job.
my_count = STOP * len(data[:BATCH][job.share])
guess, truth = my_count * (world_size // 2), resume(saved, mesh).position
for label, position in [("it would resume", guess), ("it stopped", truth)]:
    print(label, "in epoch {}, at row {}".format(*divmod(position, SAMPLES)))
assert 2 * guess == truth

# %%
# Put your own solution above this last cell, which ends the job.

dist.barrier()  # no rank is still reading
if rank == 0:
    shutil.rmtree(root)
dist.destroy_process_group()

# %%
# Next, :doc:`restarts` lets ``torchrun`` do the resuming, after a worker is killed.
