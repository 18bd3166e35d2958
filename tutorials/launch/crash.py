"""Rank 1 meets a bad batch while rank 0 is busy."""

import atexit
import os
import time

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record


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


@record
def main() -> None:
    connect()

    print("loading a batch")
    dist.barrier()
    if dist.get_rank() == 1:
        raise ValueError("the batch is empty")
    time.sleep(600)  # stands for a long step
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
