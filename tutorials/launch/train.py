"""Fit y = weight * x on several ranks. Any launcher can start this file."""

import atexit
import json
import os
import socket
import sys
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


X, NOISE = torch.randn(2, 192, generator=torch.Generator().manual_seed(0))
Y = 3 * X + NOISE
VARIABLES = [
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"),
]


def main() -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = connect()

    x, y = X.chunk(world_size)[rank].to(device), Y.chunk(world_size)[rank].to(device)
    weight = torch.zeros((), device=device)
    for _ in range(5):
        gradient = (2 * x * (weight * x - y)).mean()  # of the mean squared error
        dist.all_reduce(gradient)
        weight -= 0.2 * gradient / world_size

    # With the newline inside, a line is one write, and ranks cannot tear it apart.
    me = f"rank {rank} of {world_size} on {device}, backend {dist.get_backend()}"
    print(f"{me}: weight {weight:.5f}\n", end="")
    report = {name: os.environ.get(name) for name in VARIABLES}
    report |= {"arguments": " ".join(sys.argv[1:]), "host": socket.gethostname()}
    report |= {"pid": str(os.getpid()), "parent": str(os.getppid())}
    report |= {"weight": str(weight.item())}
    Path(f"rank{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
