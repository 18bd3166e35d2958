"""A two-rank job to poke at: it stalls, stops at a breakpoint, and then fails.

It stalls until you create a file named ``data_ready`` in its working directory.
"""

import atexit
import faulthandler
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist


def next_batch(rank: int) -> torch.Tensor:
    while rank == 1 and not Path("data_ready").exists():
        time.sleep(0.05)
    return torch.arange(4.0 - rank)  # the data does not divide evenly


def evaluate(rank: int, device: torch.device) -> None:
    scores = next_batch(rank).to(device)
    dist.all_reduce(torch.tensor([len(scores)], device=device))
    dist.breakpoint(rank=1)
    everyone = [torch.empty_like(scores) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, scores)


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


def main() -> None:
    rank = int(os.environ["RANK"])
    device = connect()

    with open(f"stack_{rank}.txt", "a") as stacks:
        faulthandler.register(signal.SIGUSR1, file=stacks)
        print(f"rank {rank} is process {os.getpid()}.", flush=True)
        evaluate(rank, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
