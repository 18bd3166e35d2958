"""Fit y = weight * x, saving each step, so that a new set of pods can carry on."""

import atexit
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist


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


STEPS = 6
X, NOISE = torch.randn(2, 192, generator=torch.Generator().manual_seed(0))
Y = 3 * X + NOISE


def main() -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = connect()
    x, y = (values.chunk(world_size)[rank].to(device) for values in (X, Y))

    file = Path(os.environ["CHECKPOINTS"], "last.pt")
    first, weight = torch.load(file) if file.exists() else (0, torch.zeros(()))
    weight = weight.to(device)
    for step in range(first, STEPS):
        dist.barrier()  # the last step is saved, and all ranks have read theirs
        if os.environ.get("KILL_AT") == str(step):  # only to show a failure
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = (2 * x * (weight * x - y)).mean()
        dist.all_reduce(gradient)
        weight -= 0.2 * gradient / world_size
        if rank == 0:
            torch.save((step + 1, weight.cpu()), file.with_suffix(".new"))
            file.with_suffix(".new").replace(file)

    print(
        f"rank {rank} of {world_size}: from step {first}, weight {weight:.6f}\n", end=""
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
