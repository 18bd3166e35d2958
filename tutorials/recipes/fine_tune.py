"""
Fine-tune a pretrained model with LoRA and FSDP
===============================================

Two ranks shard a frozen GPT-2, train its LoRA adapters as one process would, and export
safetensors that ``from_pretrained`` loads with the same logits.

You will put PEFT's adapters under ``fully_shard``, train on answers of uneven length,
and turn a sharded checkpoint into an ordinary model. Read :doc:`../fsdp/fully_shard`
first. The page needs ``pip install peft transformers``, and its first run downloads
``distilbert/distilgpt2`` (about 350 MB) from Hugging Face.
"""

# sphinx_gallery_ranks = 2
# sphinx_gallery_needs = ["peft", "transformers"]
# sphinx_gallery_timeout = 900
# sphinx_gallery_shared = ["connect", "COLOURS"]

# %%

# sphinx_gallery_fold = "Setup: imports, the device and the process group"
import atexit
import logging
import os
import random
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence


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

# sphinx_gallery_fold = "Keep the libraries' notices out of the output"
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", "fan_in_fan_out|torch.distributed is disabled")
logging.getLogger("DeepSpeed").disabled = True  # saving imports it, if it is installed

# %%
# A model with adapters
# ---------------------
# ``NAME`` is the only line that knows which model this is. One rank on each machine
# fills the cache while the others wait.

from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
FILES = ["*config.json", "model*.safetensors*", "tokenizer.json"]
if os.environ["LOCAL_RANK"] == "0":
    snapshot_download(NAME, allow_patterns=FILES)
dist.barrier()
tokenizer = AutoTokenizer.from_pretrained(NAME, local_files_only=True)


def pretrained() -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, local_files_only=True
    )


# %%
# :term:`LoRA` freezes the model. Beside each linear layer's weight *W* it trains two
# thin matrices, *A* and *B*, and the layer computes as if its weight were *W* + *BA*.
# *B* starts at zero and *A* at random, so the seed makes all copies start alike.


def with_lora(base: nn.Module) -> PeftModel:
    torch.manual_seed(0)
    config = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(base, config)


def adapters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


reference = with_lora(pretrained()).to(device)
trained, total = reference.get_nb_trainable_parameters()
print(f"{trained:,} of {total:,} parameters will be trained")

# %%
# Questions and answers
# ---------------------
# The task is to say what a Python method does, and the answers are the first lines of
# the methods' docstrings. The label -100 keeps the question, and later the padding, out
# of the loss.

Sample = tuple[torch.Tensor, torch.Tensor]  # tokens and labels


def encode(question: str, answer: str) -> Sample:
    prompt = tokenizer(question).input_ids
    reply = tokenizer(answer + tokenizer.eos_token, add_special_tokens=False).input_ids
    return torch.tensor(prompt + reply), torch.tensor([-100] * len(prompt) + reply)


pairs = [
    (f"What does {kind.__name__}.{name} do? Answer:", " " + doc.splitlines()[0])
    for kind in (str, list, dict, set)
    for name in dir(kind)
    if name[0] != "_" and (doc := getattr(kind, name).__doc__) and name + "(" not in doc
]
random.Random(0).shuffle(pairs)
samples = [encode(*pair) for pair in pairs]

BATCH, CHECKED, STEPS = 4, 2, 8
held_out, *batches = (samples[n * BATCH :][:BATCH] for n in range(STEPS + 1))
print(*pairs[0], sep="")
print("tokens in these answers:", [int((y != -100).sum()) for _, y in held_out])

# %%
# The answers differ in length, so the ranks will have different numbers of tokens. The
# loss is therefore a *sum*, to be divided by the count of the whole batch, as in
# :doc:`../data_parallel/batch_size`. The padding comes last, where causal attention
# never looks, so it needs no mask.


def logits_on(model: nn.Module, rows: list[Sample]) -> torch.Tensor:
    tokens = pad_sequence([x for x, _ in rows], batch_first=True).to(device)
    return model(input_ids=tokens, use_cache=False).logits.float()


def summed_loss(model: nn.Module, rows: list[Sample]) -> tuple[torch.Tensor, ...]:
    labels = pad_sequence([y for _, y in rows], batch_first=True, padding_value=-100)
    logits, labels = logits_on(model, rows)[:, :-1], labels[:, 1:].to(device)
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return loss, (labels != -100).sum()


def answer(model: nn.Module) -> str:
    inputs = tokenizer(pairs[0][0], return_tensors="pt").to(device)
    output = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(output[0])


reference.eval()
with torch.no_grad():
    loss_before = torch.div(*summed_loss(reference, held_out)).item()
print(f"held-out loss {loss_before:.3f}\n{answer(reference)!r}")

# %%
# The reference: one process
# --------------------------
# Two steps of SGD are enough to compare with, and one is not: while *B* is zero, *A*
# has no gradient. The model stays in ``eval`` mode for these, which switches dropout
# off.

sgd = torch.optim.SGD(adapters(reference).values(), lr=0.1)
reference_losses = []
for rows in batches[:CHECKED]:
    loss = torch.div(*summed_loss(reference, rows))
    loss.backward()
    sgd.step()
    sgd.zero_grad()
    reference_losses.append(loss.item())

expected = {name: p.detach() for name, p in adapters(reference).items()}
del reference
print("losses:", *(f"{loss:.4f}" for loss in reference_losses))

# %%
# Shard it, adapters included
# ---------------------------
# The order is **adapters, then** :func:`~torch.distributed.fsdp.fully_shard`, **then
# the optimizer**. A Transformers model names the class of its blocks in
# ``_no_split_modules``; that is not a public name, but Accelerate relies on it too. The
# embedding and the output layer stay with the root, which is right whether or not they
# share their weights.

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh(device.type, (world_size,))


def shard(model: nn.Module) -> nn.Module:
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


model = shard(with_lora(pretrained()))
mine = sum(p.to_local().numel() for p in model.parameters())
my_adapters = sum(p.to_local().numel() for p in adapters(model).values())
print(f"I hold {mine:,} parameters, and train {my_adapters:,}")
assert abs(mine * world_size / total - 1) < 0.01 and my_adapters * world_size == trained

# %%
# Each rank takes its share of the batch. FSDP *averages* the ranks' gradients, so the
# loss is multiplied by the world size to make that a sum.


def step(model: nn.Module, optimizer: torch.optim.Optimizer, samples: list) -> float:
    loss, count = summed_loss(model, samples[rank::world_size])
    totals = torch.stack([loss.detach(), count.float()])
    dist.all_reduce(totals)
    (loss * world_size / totals[1]).backward()
    optimizer.step()
    optimizer.zero_grad()
    return (totals[0] / totals[1]).item()


model.eval()
sgd = torch.optim.SGD(adapters(model).values(), lr=0.1)
losses = [step(model, sgd, rows) for rows in batches[:CHECKED]]
print("losses:", *(f"{loss:.4f}" for loss in losses))

ours = {name: p.detach().full_tensor() for name, p in adapters(model).items()}
moved = max(p.abs().max().item() for name, p in ours.items() if "lora_B" in name)
gap = max((ours[name] - expected[name]).abs().max().item() for name in ours)
print(f"B grew to {moved:.1e}; the adapters differ from one process's by {gap:.1e}")
torch.testing.assert_close(ours, expected, rtol=0, atol=moved / 1000)

# %%
# Fine-tune
# ---------
# With the set-up proved, switch to ``train`` mode and to AdamW. Its two averages take 8
# bytes for each parameter that it trains, so predict that for this rank's share of the
# adapters, and nothing for the frozen weights.

model.train()
torch.manual_seed(rank)  # each rank draws its own dropout masks
adamw = torch.optim.AdamW(adapters(model).values(), lr=2e-3)
losses += [step(model, adamw, rows) for rows in batches[CHECKED:]]

averages = [s[key] for s in adamw.state.values() for key in ("exp_avg", "exp_avg_sq")]
state = sum(average.to_local().nbytes for average in averages)
print(f"my optimizer state: {state / 1e6:.1f} MB, not {8 * mine / 1e6:.1f} MB")
assert state == 8 * trained / world_size

model.eval()
with torch.no_grad():
    loss_after = torch.div(*summed_loss(model, held_out)).item()
    sharded_logits = logits_on(model, held_out)
print(f"held-out loss {loss_before:.3f} -> {loss_after:.3f}")
assert loss_after < loss_before - 0.3, "the model must learn"

# %%

# sphinx_gallery_fold = "Plotting code"
if rank == 0:
    import matplotlib.pyplot as plt

    COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
    fig, ax = plt.subplots(figsize=(7, 3.4))
    ax.plot(losses, "o-", color="0.5", mfc="white", ms=9, label="the ranks' batch")
    ax.plot(reference_losses, "kx", label="one process")
    ends = ([0, STEPS], [loss_before, loss_after])
    ax.plot(*ends, "s", color=COLOURS[2], label="held out, before and after")
    ax.set(xlabel="steps taken", ylabel="loss per answer token")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    fig.set_label(
        "Loss by step. The first two steps lie on those of one process. The loss on "
        "each batch is noisy, and the held-out loss ends well below its start."
    )
    fig.savefig("fine_tune_loss.png", bbox_inches="tight")

# %%
# Save the adapters, and export
# -----------------------------
# The frozen weights are on disk already, so the :term:`checkpoint` needs only the
# adapters. Each rank writes its own shards. To resume from it, add the optimizer as in
# :doc:`../operations/checkpoints`.

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict

names = [tempfile.mkdtemp(prefix="fine-tune-", dir=".") if rank == 0 else ""]
dist.broadcast_object_list(names)
root = Path(names[0])

everything = get_model_state_dict(model)
dcp.save({n: everything[n] for n in adapters(model)}, checkpoint_id=root / "sharded")

# %%
# The export needs one process and no GPU, so it can be a script of its own. It loads
# the shards into a plain model, and saves that twice: the adapters alone, for
# ``PeftModel.from_pretrained``, and with *BA* added into *W*, as a model that needs no
# PEFT.

if rank == 0:
    plain = with_lora(pretrained())
    whole = {name: p.detach() for name, p in adapters(plain).items()}
    dcp.load(whole, checkpoint_id=root / "sharded", no_dist=True)  # in place
    plain.save_pretrained(root / "adapters", save_embedding_layers=False)

    merged = PeftModel.from_pretrained(pretrained(), root / "adapters")
    merged.merge_and_unload().save_pretrained(root / "merged")
    tokenizer.save_pretrained(root / "merged")
    for file in sorted([*root.glob("*/*.distcp"), *root.glob("*/*.safetensors")]):
        print(f"{file.stat().st_size / 1e6:6.1f} MB  {file.relative_to(root)}")

# %%
# What comes back knows nothing of ranks or adapters, and must have the sharded model's
# logits. Ask it the held-out question from above.

if rank == 0:
    loaded = AutoModelForCausalLM.from_pretrained(root / "merged").to(device)
    with torch.no_grad():
        gap = (logits_on(loaded, held_out) - sharded_logits).abs().max().item()
    largest = sharded_logits.abs().max().item()
    print(f"logits of up to {largest:.0f} differ by {gap:.1e}\n{answer(loaded)!r}")
    assert gap < 1e-4 * largest
    shutil.rmtree(root)  # leave this out to keep the model
dist.barrier()

# %%
# A few steps teach it how an answer sounds, and no facts about Python. Generate from
# such a copy: ``generate`` on the sharded model :doc:`bypasses FSDP's hooks
# </errors/mixed_dtensor>`.
#
# A mistake: adding the adapters after sharding
# ---------------------------------------------
# It is natural to shard a large model as soon as it is loaded, and to add the small
# adapters afterwards. Try both orders for one step. A miniature Llama with random
# weights will do, and it shows that the functions above are not tied to GPT-2.

from torch.distributed.tensor import DTensor


def miniature(tied: bool = False) -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "num_hidden_layers": 2}
    config = transformers.LlamaConfig(tie_word_embeddings=tied, **sizes)
    return AutoModelForCausalLM.from_config(config)


def spread_after_a_step(model: nn.Module) -> float:
    """How far apart the ranks' ideas of the last adapter are."""
    step(model, torch.optim.SGD(adapters(model).values(), lr=1.0), batches[0])
    last = list(adapters(model).values())[-1].detach()
    last = last.full_tensor() if isinstance(last, DTensor) else last
    copies = [torch.empty_like(last) for _ in range(world_size)]
    dist.all_gather(copies, last)
    return (copies[0] - copies[1]).abs().max().item()


wrong = spread_after_a_step(with_lora(shard(miniature())))
right = spread_after_a_step(shard(with_lora(miniature())))
print(f"the ranks differ by {wrong:.1e} with adapters last, by {right} with them first")
assert wrong > 0 and right == 0

# %%
# ``fully_shard`` looks after the parameters that exist when you call it. Later ones are
# ordinary tensors whose gradients nobody averages, so each rank trains adapters of its
# own, on its own share of the data. There is no error: the :doc:`ranks drift apart
# </errors/ranks_drift>`.
#
# On GPUs, with a larger model
# ----------------------------
# The file stays as it is, but for ``NAME``. Drop the reference once the model no longer
# fits on one device. Two more changes save memory: frozen weights in bfloat16, and
# :term:`activation checkpointing`. PEFT keeps the adapters in float32, so their small
# updates are not rounded away.

base = miniature().to(torch.bfloat16)  # or from_pretrained(..., dtype=torch.bfloat16)
base.activation_checkpointing_enable()  # formerly gradient_checkpointing_enable
lean, full = shard(with_lora(base)).train(), shard(with_lora(miniature()))
for each in (lean, full):
    spread_after_a_step(each)

ours, theirs = (
    torch.cat([p.full_tensor().flatten() for n, p in adapters(m).items() if "_B" in n])
    for m in (lean, full)
)
error = ((ours - theirs).norm() / theirs.norm()).item()
print(f"adapters in {ours.dtype}; their first update is {error:.1%} off float32's")
assert ours.dtype == torch.float32 and 0 < error < 0.05

# %%
# Recap
# -----
# - Add the adapters, shard, and then make the optimizer, in that order.
# - Divide a summed loss by the answer tokens of all ranks.
# - Checkpoint the adapters alone, in shards. Export and merge in one process.
#
# **Exercise.** ``get_model_state_dict`` has an option, ``ignore_frozen_params``, that
# looks made for the checkpoint above. Try it on a miniature with tied weights, and on
# one without. Does it keep only the adapters?

# sphinx_gallery_fold = "Answer"
# Not with tied weights. The shared matrix has two names, and the option drops only the
# first. So the largest tensor of the model would be in every checkpoint.
from torch.distributed.checkpoint.state_dict import StateDictOptions

options = StateDictOptions(ignore_frozen_params=True)
for tied in (False, True):
    small = shard(with_lora(miniature(tied)))
    kept = get_model_state_dict(small, options=options)
    extra = sorted(kept.keys() - adapters(small).keys())
    print(f"tied={tied}: besides the adapters it keeps {extra}")
    assert len(extra) == tied

# %%
# Put your own solution above this last cell, which ends the job.

dist.destroy_process_group()

# %%
# Next, :doc:`../frameworks/trl` hands a loop like this one to a trainer. To train all
# the weights of a pretrained model, see :doc:`../frameworks/transformers`.
