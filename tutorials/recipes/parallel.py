"""Spreads the model over the ranks, from outside. To adapt: PLAN, split, Pipeline."""

import atexit
import contextlib
import functools
import math
import os
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist
from model import GPT, VOCABULARY, summed_loss
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

PLAN = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
PLAN |= {name: RowwiseParallel() for name in ("out", "down")}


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


def count_microbatches(args: Namespace, ranks: int) -> int:
    dp = ranks // (args.pp * args.tp)
    return math.ceil(args.batch_size / (dp * args.microbatch_size))


def require_fit(args: Namespace, ranks: int) -> None:
    """Stop with advice if these flags cannot work on this many ranks."""
    pp, fsdp, tp = args.pp, args.fsdp, args.tp
    if ranks % (pp * fsdp * tp):
        raise SystemExit(
            f"--pp {pp} x --fsdp {fsdp} x --tp {tp} needs a multiple of "
            f"{pp * fsdp * tp} ranks, and this job has {ranks}."
        )
    if args.heads % tp:
        raise SystemExit(f"--tp {tp} must divide --heads {args.heads}.")
    if tp > 1 and args.width % (fsdp * tp):
        raise SystemExit(f"--fsdp {fsdp} x --tp {tp} must divide --width {args.width}.")
    if args.layers < pp:
        raise SystemExit(f"--pp {pp} needs a block for each stage. Raise --layers.")
    if (count := count_microbatches(args, ranks)) < pp:
        raise SystemExit(
            f"--pp {pp} needs at least {pp} microbatches in a step, and gets {count}. "
            "Lower --microbatch-size, or raise --batch-size."
        )


class Layout:
    """This rank's place. The ranks that the flags leave over become replicas."""

    def __init__(self, args: Namespace, device: torch.device) -> None:
        ranks = dist.get_world_size()
        self.device, self.pp, self.tp = device, args.pp, args.tp
        self.dp = ranks // (args.pp * args.tp)  # how many ways the batch is split
        self.ddp = args.pp == args.fsdp == args.tp == 1
        self.mesh = dist.init_device_mesh(
            device.type,
            (args.pp, self.dp // args.fsdp, args.fsdp, args.tp),
            mesh_dim_names=("pp", "replicas", "fsdp", "tp"),
        )
        self.stage, replica, shard, _ = self.mesh.get_coordinate()
        self.dp_rank = replica * args.fsdp + shard
        self.first, self.last = self.stage == 0, self.stage == args.pp - 1
        self.microbatches = count_microbatches(args, ranks)
        self.rows = self.microbatches * args.microbatch_size  # of one rank, in a step
        self.empty_rows = self.rows * self.dp - args.batch_size
        self.pipeline: Pipeline | None = None

    def __str__(self) -> str:
        sizes = zip(self.mesh.mesh_dim_names, self.mesh.shape, strict=True)
        line = " x ".join(f"{name} {size}" for name, size in sizes)
        line += f"; microbatches {self.microbatches}"
        return line + (f", empty rows {self.empty_rows}" if self.empty_rows else "")

    def share(self, rows: torch.Tensor) -> torch.Tensor:
        """This rank's rows. Empty ones fill up, so all ranks make the same passes."""
        mine = rows[self.dp_rank :: self.dp].contiguous()
        return torch.cat([mine, mine.new_zeros(self.rows - len(mine), 2)])

    def mean(self, loss: torch.Tensor) -> torch.Tensor:
        """Over the ranks of the last stage. The others pass zero."""
        dist.all_reduce(loss)
        return loss / (self.dp * self.tp)

    def seed_offset(self) -> int:
        """Equal within a tensor-parallel group, and different anywhere else."""
        return self.stage * self.dp + self.dp_rank


def split(model: GPT, layout: Layout, args: Namespace) -> None:
    """Reduce a model on the meta device to this rank's share of it."""
    # 1. Keep this stage's layers. Both ends of a pipeline need the tied embedding.
    for name in list(model.blocks):
        if int(name) * args.pp // args.layers != layout.stage:
            del model.blocks[name]
    model.position = model.position if layout.first else None
    model.norm = model.norm if layout.last else None
    model.embed = model.embed if layout.first or layout.last else None

    # 2. Split each block's layers, 3. recompute its activations, 4. compile it.
    for block in model.blocks.values():
        if args.tp > 1:
            parallelize_module(block, layout.mesh["tp"], PLAN)
        if args.tp > 1 and args.recompute and args.compile:
            # torch 2.13 cannot compile these three in the usual order, so swap 3 and 4.
            compiled = torch.compile(block.forward, backend=args.compile)
            block.forward = recomputed(compiled)
            continue
        if args.recompute:
            block.forward = recomputed(block.forward)
        if args.compile:
            block.compile(backend=args.compile)

    # 5. Shard what is left. With --fsdp 1, this only averages over the replicas.
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    if not layout.ddp:
        mesh = layout.mesh[("replicas", "fsdp") if layout.dp > args.fsdp else "fsdp"]
        policy = MixedPrecisionPolicy(
            param_dtype=dtype,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,  # bfloat16 would spoil rotary angles
        )
        free = args.pp == 1  # or a stage would gather again for every microbatch
        for block in model.blocks.values():
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=free)
        fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    if args.pp > 1:
        layout.pipeline = Pipeline(model, layout, args, dtype)


def recomputed(forward: Callable) -> Callable:
    return functools.partial(checkpoint, forward, use_reentrant=False)


def my_part(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if not isinstance(like, DTensor):
        return whole
    mesh, placements = like.device_mesh, like.placements
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def accumulating(model: nn.Module, last: bool) -> contextlib.AbstractContextManager:
    """Have the replicas average their gradients only after the last microbatch."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return contextlib.nullcontext() if last else model.no_sync()
    model.set_requires_all_reduce(last)  # FSDP still shards each one, to save memory
    return contextlib.nullcontext()


class Pipeline:
    """Runs a batch's microbatches through the stages."""

    def __init__(
        self, model: GPT, layout: Layout, args: Namespace, dtype: torch.dtype
    ) -> None:
        self.model, self.layout, self.scale = model, layout, 1.0
        with torch.device("meta"):
            tokens = torch.empty(args.microbatch_size, args.context, dtype=torch.long)
            hidden, logits = (
                torch.empty(*tokens.shape, size, dtype=dtype, requires_grad=True)
                for size in (args.width, VOCABULARY)
            )
        stage = PipelineStage(
            model,
            layout.stage,
            args.pp,
            layout.device,
            input_args=tokens if layout.first else hidden,
            output_args=logits if layout.last else hidden,
            group=layout.mesh.get_group("pp"),
        )
        self.schedule = Schedule1F1B(
            stage, layout.microbatches, self.loss, scale_grads=False
        )
        ends = layout.mesh.mesh[[0, -1]].flatten(1).T.tolist()
        self.ends, _ = dist.new_subgroups_by_enumeration(ends)

    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return summed_loss(logits, targets) * self.scale

    def run(
        self, inputs: torch.Tensor, targets: torch.Tensor, scale: float
    ) -> torch.Tensor:
        self.scale, layout, model = scale, self.layout, self.model
        losses: list[torch.Tensor] = []
        passes = self.schedule.step if model.training else self.schedule.eval
        given = [inputs] if layout.first else []
        wanted = targets if layout.last else None
        passes(*given, target=wanted, losses=losses, return_outputs=False)
        if model.training and model.embed is not None:
            # Each end has one term of the tied weight's gradient, and needs the sum.
            dist.all_reduce(model.embed.weight.grad.to_local(), group=self.ends)
        zero = torch.zeros((), device=layout.device)
        return sum((loss.detach() for loss in losses), zero)


@torch.no_grad()
def clip(
    model: nn.Module, optimizer: torch.optim.Optimizer, most: float, layout: Layout
) -> torch.Tensor:
    """Clip by the norm of the whole gradient. Each of n copies of a piece adds 1/n."""
    by_copies = defaultdict(list)
    for name, p in model.named_parameters():
        if (piece := p.grad) is None:
            continue
        copies = layout.dp * layout.tp
        if isinstance(piece, DTensor):
            cuts = zip(piece.device_mesh.shape, piece.placements, strict=True)
            copies //= math.prod(size for size, how in cuts if not how.is_replicate())
            piece = piece.to_local()
        if layout.pipeline and name == "embed.weight":
            copies *= 2
        by_copies[copies].append(piece)
    square = torch.zeros((), device=layout.device)
    for copies, pieces in by_copies.items():
        square += nn.utils.get_total_norm(pieces) ** 2 / copies
    dist.all_reduce(square)
    for group in optimizer.param_groups:  # each lies on one mesh
        nn.utils.clip_grads_with_norm_(group["params"], most, square.sqrt())
    return square.sqrt()
