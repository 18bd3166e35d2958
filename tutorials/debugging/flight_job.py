"""A small job with two bugs to choose from.

torchrun --standalone --nproc-per-node 4 flight_job.py {skip,mismatch,fixed} FOLDER
"""

import atexit
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from flight_dump import dump_on_failure

STEPS, RANKS, ROWS, FEATURES, LR = 3, 4, 16, 8, 0.2
SOON = timedelta(seconds=3)  # for the call that will hang: gloo would wait 30 minutes


def make_data() -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and labels, indexed by step and rank. An unknown label is NaN."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(STEPS, RANKS, ROWS, FEATURES, generator=generator)
    labels = inputs @ torch.linspace(-1, 1, FEATURES)
    labels[1, 2] = torch.nan  # at step 1, rank 2 draws a batch with no labels
    return inputs, labels


def squared_errors(w: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """One number for each row that has a label."""
    known = ~y.isnan()
    return (x[known].to(w.device) @ w - y[known].to(w.device)) ** 2


def train(weights: torch.Tensor, bug: str) -> None:
    inputs, labels = make_data()
    rank = dist.get_rank()
    dist.broadcast(weights.detach(), src=0)
    for step in range(STEPS):
        errors = squared_errors(weights, inputs[step, rank], labels[step, rank])
        if bug == "skip" and len(errors) == 0:
            continue  # nothing to learn from this batch
        if bug == "skip" and step == STEPS - 1:
            dist.group.WORLD.set_timeout(SOON)
        rows = torch.tensor([len(errors)], device=weights.device)
        dist.all_reduce(rows)
        (gradient,) = torch.autograd.grad(errors.sum() / rows, weights)
        dist.all_reduce(gradient)
        weights.detach().sub_(LR * gradient)


def evaluate(weights: torch.Tensor, group: dist.ProcessGroup, bug: str) -> None:
    inputs, labels = make_data()
    rank = dist.get_rank()
    errors = squared_errors(weights, inputs[:, rank], labels[:, rank])
    total, rows = errors.sum()[None], torch.tensor([len(errors)], device=weights.device)
    dist.all_reduce(rows, group=group)
    if bug == "mismatch":
        group.set_timeout(SOON)
    if bug == "mismatch" and rank == 1:  # it logs, and wants each rank's share
        shares = [torch.empty_like(total) for _ in range(group.size())]
        dist.all_gather(shares, total, group=group)
    else:
        dist.all_reduce(total, group=group)
    if rank == 1:
        print(f"mean squared error: {(total / rows).item():.3f}")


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


def main(bug: str, folder: Path) -> None:
    device = connect()
    saved = folder / "weights.pt"
    if dist.get_rank() == 0:
        saved.unlink(missing_ok=True)
    evaluators = dist.new_group([1, 2, 3], group_desc="evaluators")

    weights = torch.zeros(FEATURES, device=device, requires_grad=True)
    train(weights, bug)
    if dist.get_rank() == 0:
        torch.save(weights.detach().cpu(), folder / "weights.partial")
        (folder / "weights.partial").replace(saved)
    else:
        while not saved.exists():
            time.sleep(0.05)
        evaluate(torch.load(saved).to(device), evaluators, bug)

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if os.environ.get("WORLD_SIZE") != str(RANKS) or len(sys.argv) != 3:
        raise SystemExit(__doc__)
    with dump_on_failure(sys.argv[2]):
        main(sys.argv[1], Path(sys.argv[2]))
