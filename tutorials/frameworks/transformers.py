"""
Fine-tune a Transformers model with FSDP
========================================

Two ranks each hold half of a pretrained GPT-2, fine-tune it as one process would, and
export a folder that ``from_pretrained`` loads.

A model that you did not write shards like any other: each block, then the root, with
tied weights in one call. Read :doc:`../fsdp/fully_shard` first. The page needs
``pip install transformers``, and its first run downloads ``distilbert/distilgpt2``
(about 350 MB) from Hugging Face.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_needs = ["transformers"]
# sphinx_gallery_timeout = 900
# sphinx_gallery_shared = ["connect", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import copy
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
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
# This file is called ``transformers.py``, and would hide the library. The first two
# lines take its folder off the search path.

HERE = Path(__file__).resolve().parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != HERE]

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# %%
# Download once, load everywhere
# ------------------------------
# One rank on each machine fills the cache while the others wait at a :term:`barrier`,
# as in :doc:`../data_parallel/safe_code`. Then all of them read from the disk.

from huggingface_hub import snapshot_download

NAME = "distilbert/distilgpt2"
FILES = ["*config.json", "model.safetensors", "tokenizer.json"]
if os.environ["LOCAL_RANK"] == "0":
    snapshot_download(NAME, allow_patterns=FILES)
dist.barrier()

# %%
# Every rank reads the same file, so all start alike. Dropout is off here, because ranks
# and a single process draw different masks and could not be compared.


def pretrained() -> nn.Module:
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, local_files_only=True, **no_dropout
    )


tokenizer = AutoTokenizer.from_pretrained(NAME, local_files_only=True)
reference = pretrained().to(device)
parameters = sum(p.numel() for p in reference.parameters())
print(f"{parameters:,} parameters in {len(reference.transformer.h)} blocks")

# %%
# The text is the Python language reference again, now cut into rows of 32 of GPT-2's
# tokens. The last batch is held out, to measure what the model learns. Given
# ``labels``, the model shifts them by one place and returns the mean loss itself.

CONTEXT, BATCH, CHECKED, STEPS = 32, 4, 3, 8
text = " ".join(topics["specialnames"].split())[:20_000].encode("ascii", "ignore")
tokens = tokenizer(text.decode()).input_ids[: (STEPS + 1) * BATCH * CONTEXT]
data = torch.tensor(tokens, device=device).view(-1, CONTEXT)
order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
*batches, held_out = data[order].split(BATCH)


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return model(rows, labels=rows, use_cache=False).loss


# %%
# Note the held-out loss, and how the model goes on from a prompt, before training.


def complete(model: nn.Module, prompt: str = "The method is called") -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(device)
    output = model.generate(**inputs, max_new_tokens=10, do_sample=False)
    return tokenizer.decode(output[0])


with torch.no_grad():
    loss_before = loss_on(reference, held_out).item()
print(f"held-out loss {loss_before:.3f}")
print(repr(complete(reference)))

# %%
# The reference: one process
# --------------------------
# A full run on one device is what you are trying to avoid, but a few steps are enough
# to expose a wrong split or a wrong scale. They use SGD, because Adam would hide a
# mistake in the size of the gradients.


def step(
    model: nn.Module, optimizer: torch.optim.Optimizer, rows: torch.Tensor
) -> float:
    loss = loss_on(model, rows)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


reference.train()  # from_pretrained returns a model in eval mode
sgd = torch.optim.SGD(reference.parameters(), lr=0.003)
reference_losses = [step(reference, sgd, rows) for rows in batches[:CHECKED]]
print("losses:", *(f"{loss:.4f}" for loss in reference_losses))

# %%
# Shard it
# --------
# Call :func:`~torch.distributed.fsdp.fully_shard` on each block, then on the whole.
# ``print(model)`` shows where the blocks are: GPT-2 keeps them in ``transformer.h``.

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh(device.type, (world_size,))
model = pretrained().train()
for block in model.transformer.h:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)

table = model.transformer.wte.weight
print(f"embedding {tuple(table.shape)}, my shard {tuple(table.to_local().shape)}")
assert len(table.to_local()) == len(torch.arange(len(table)).chunk(world_size)[rank])
assert model.lm_head.weight is table, "the weights must stay tied"

# %%
# The vocabulary has an odd size, so the last rank's :term:`shard` is a little shorter.
# The model never went to ``device`` whole: ``fully_shard`` moves it piece by piece.
#
# Check it against one process
# ----------------------------
# Each rank takes its share of every batch. The rows have equal lengths, so the mean of
# the ranks' losses should be the reference's loss, and the gathered weights should be
# the reference's weights.


def sharded_step(optimizer: torch.optim.Optimizer, rows: torch.Tensor) -> float:
    mine = rows.chunk(world_size)[rank]
    loss = torch.tensor(step(model, optimizer, mine), device=device)
    dist.all_reduce(loss)
    return loss.item() / world_size


sgd = torch.optim.SGD(model.parameters(), lr=0.003)  # after sharding
losses = [sharded_step(sgd, rows) for rows in batches[:CHECKED]]
print("losses:", *(f"{loss:.4f}" for loss in losses))
torch.testing.assert_close(losses, reference_losses, rtol=0, atol=1e-4)

# %%
# Compare one parameter at a time, so that no rank gathers the whole model.

moved = gap = 0.0
with torch.no_grad():
    models = (model.parameters(), reference.parameters(), pretrained().parameters())
    for ours, theirs, start in zip(*models, strict=True):
        whole = ours.full_tensor()
        torch.testing.assert_close(whole, theirs)
        gap = max(gap, (whole - theirs).abs().max().item())
        moved = max(moved, (whole.cpu() - start).abs().max().item())

print(f"training moved the weights by up to {moved:.1e}")
print(f"they differ from one process's by   {gap:.1e}")
assert moved > 100 * gap

# %%
# Fine-tune with AdamW, and count the memory
# ------------------------------------------
# With the set-up proved, go on with the optimizer that you would really use.

del reference, models
adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
losses += [sharded_step(adamw, rows) for rows in batches[CHECKED:-1]]

# %%
# One process holds 16 bytes for each parameter, and here a rank should hold its share.
# Count during the last step, while the gradients exist.

loss_on(model, batches[-1].chunk(world_size)[rank]).backward()
adamw.step()
averages = [s[key] for s in adamw.state.values() for key in ("exp_avg", "exp_avg_sq")]
kinds = {
    "weights": list(model.parameters()),
    "gradients": [p.grad for p in model.parameters()],
    "optimizer": averages,
}
held = [sum(t.to_local().nbytes for t in tensors) for tensors in kinds.values()]
adamw.zero_grad()

predicted = 16 * parameters / world_size
print(f"predicted {predicted / 1e6:.1f} MB, counted {sum(held) / 1e6:.1f} MB")
assert abs(sum(held) / predicted - 1) < 0.001

# %%

# sphinx_gallery_fold = "Plotting code"
everyone: list = [None] * world_size
dist.all_gather_object(everyone, held)
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, (left, right) = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained")
    left.plot(reference_losses, color="black", linewidth=2, label="one process")
    left.plot(losses, "o", color="black", mfc="white", label="mean of the ranks")
    left.set(xlabel="step", ylabel="loss on that step's batch")
    left.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1))
    bars = {"unsharded\n(predicted)": [n * parameters for n in (4, 4, 8)]}
    bars |= {f"rank {r}": sizes for r, sizes in enumerate(everyone)}
    for (name, sizes), colour in zip(bars.items(), ["grey", *COLOURS], strict=False):
        for k, kind in enumerate(kinds):
            place = {"bottom": sum(sizes[:k]) / 1e6, "edgecolor": "white"}
            bar = right.bar(name, sizes[k] / 1e6, color=colour, alpha=0.5, **place)
            right.bar_label(bar, [kind], label_type="center", size=16 / world_size)
    right.set(ylabel="MB")
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
    fig.set_label(
        "Left: the ranks' mean loss by step, whose first steps lie on the one-process "
        "curve. Right: each rank holds an equal share of the weights, gradients and "
        "optimizer state of the unsharded model."
    )
    fig.savefig("transformers_fsdp.png", bbox_inches="tight")

# %%
# On top of this come the :term:`activations <activation>`, and the weights that are
# gathered at the moment: a block or two, and those that belong to the root. In a model
# this small the root's embedding is nearly half of all weights.
#
# Export it
# ---------
# The parameters are now :term:`DTensors <DTensor>`, and ``save_pretrained`` expects
# whole tensors from a model that you have sharded yourself. So gather them first.
# Gathering is a collective, which *every* rank must call. With these two options only
# rank 0 keeps the result, in CPU memory.

from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
)

options = StateDictOptions(full_state_dict=True, cpu_offload=True)
state = get_model_state_dict(model, options=options)
print(f"I hold {len(state)} whole tensors")

with torch.no_grad():
    sharded_loss = loss_on(model, held_out).item()
print(f"held-out loss {loss_before:.3f} -> {sharded_loss:.3f}")
assert sharded_loss < loss_before - 0.1, "the model must learn"

# %%
# Rank 0 puts the weights into a plain model, and saves that with the tokenizer. What
# it loads back knows nothing of ranks, and must have the sharded model's loss.

if rank == 0:
    plain = pretrained()
    plain.load_state_dict(state)
    with tempfile.TemporaryDirectory() as folder:  # name a lasting one to keep it
        plain.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        print(*sorted(os.listdir(folder)), sep="\n")

        loaded = AutoModelForCausalLM.from_pretrained(folder).to(device)
        loaded_loss = loss_on(loaded, held_out).item()
        print(f"\nheld-out loss {loaded_loss:.3f}\n{complete(loaded)!r}")
    torch.testing.assert_close(loaded_loss, sharded_loss, rtol=0, atol=1e-4)
dist.barrier()

# %%
# The folder is an ordinary Transformers model. A few steps do not teach it Python, but
# they do move it towards the text. It holds no optimizer state; to resume training, use
# :doc:`../operations/checkpoints`.
#
# A mistake: splitting tied weights
# ---------------------------------
# GPT-2 uses one matrix twice: as its embedding, and as its output layer. It is the
# largest parameter, so it is tempting to shard those two layers on their own. Try it on
# a miniature of the model.

config = copy.deepcopy(model.config)
config.update({"n_layer": 1, "n_embd": 24})
split = AutoModelForCausalLM.from_config(config)
for module in (split.transformer.wte, split.lm_head, split):
    fully_shard(module, mesh=mesh)

print("still tied:", split.lm_head.weight is split.transformer.wte.weight)
assert split.lm_head.weight is not split.transformer.wte.weight
try:
    loss_on(split, held_out)
except ValueError as error:
    print(textwrap.fill(str(error), 78))

# %%
# Each call has made a parameter of its own out of the one matrix, and recent versions
# of torch refuse that at the first forward pass. Tied layers must be sharded by the
# *same* call. Leave both to the root, as above, or pass them together in a list.

joint = AutoModelForCausalLM.from_config(config)
fully_shard([joint.transformer.wte, joint.lm_head], mesh=mesh)
fully_shard(joint, mesh=mesh)
loss_on(joint, held_out).backward()

print("still tied:", joint.lm_head.weight is joint.transformer.wte.weight)
assert joint.lm_head.weight is joint.transformer.wte.weight

# %%
# On GPUs and on several machines
# -------------------------------
# The file stays as it is. For a larger model, drop the reference, and see these pages.
#
# - :doc:`../recipes/fine_tune` trains only small adapters, with LoRA.
# - :doc:`../memory/mixed_precision` computes in bfloat16, and keeps float32 weights.
# - :doc:`../fsdp/fully_shard` opens the model on rank 0 alone. It sends the buffers
#   too: a state dict lacks some, such as Llama's rotary tables.
# - :doc:`../data_parallel/batch_size` weights the loss by tokens, for padded rows.
#
# Recap
# -----
# - A pretrained model shards like any other: each block, then the root, and only then
#   the optimizer.
# - Tied weights belong to one ``fully_shard`` call.
# - Prove the set-up with a few SGD steps against one process.
# - To export, gather on all ranks and save on one.
#
# **Exercise.** To save the other ranks some work, could you move
# ``get_model_state_dict`` under ``if rank == 0:``? Count the collectives that it makes
# for ``joint`` on each rank.

# sphinx_gallery_fold = "Answer"
# No. Every rank takes part in gathering the shards, so rank 0 alone would wait for
# ever. cpu_offload=True already spares the others the memory. Only the saving belongs
# under the if.
from torch.distributed.tensor.debug import CommDebugMode

with CommDebugMode() as counter:
    gathered = get_model_state_dict(joint, options=options)
print(f"I made {counter.get_total_counts()} collectives, for {len(gathered)} tensors")
assert counter.get_total_counts() > 0 and bool(gathered) == (rank == 0)

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`lightning` hands the loop back to a framework.
