"""Measure the bus bandwidth of the three collectives that DDP and FSDP use.

Start it with torchrun, as you start your training job. It takes no arguments.
"""

import atexit
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

# torch 2.13 renamed these two.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Result(NamedTuple):
    name: str
    size: int  # bytes of the whole tensor, not of one rank's piece
    seconds: float
    bus_bandwidth: float  # bytes a second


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


def timed(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The mean seconds of a call, on the slowest rank. All ranks must call this."""

    def now() -> float:
        if device.type != "cpu":  # a call only queues the work, so wait for it
            torch.accelerator.synchronize()
        return time.perf_counter()

    for _ in range(2):  # the first calls make connections and allocate
        work()
    dist.all_reduce(torch.zeros(1, device=device))  # start together
    start = now()
    for _ in range(repeats):
        work()
    seconds = torch.tensor((now() - start) / repeats, device=device)
    dist.all_reduce(seconds, op=dist.ReduceOp.MAX)
    return seconds.item()


def benchmark(size: int, device: torch.device, repeats: int = 20) -> list[Result]:
    """Time each collective on a float32 tensor of about this many bytes."""
    n = dist.get_world_size()
    piece = torch.zeros(max(size // (4 * n), 1), device=device)
    whole = piece.repeat(n)
    collectives = {  # the call, and the share of the tensor that each rank must send
        "all-reduce": (lambda: dist.all_reduce(whole), 2 * (n - 1) / n),
        "all-gather": (lambda: all_gather(whole, piece), (n - 1) / n),
        "reduce-scatter": (lambda: scatter(piece, whole), (n - 1) / n),
    }
    results = []
    for name, (call, share) in collectives.items():
        took = timed(call, device, repeats)
        results.append(Result(name, whole.nbytes, took, share * whole.nbytes / took))
    return results


def line(results: list[Result]) -> str:
    cells = (f"{r.name} {r.bus_bandwidth / 1e9:7.3f}" for r in results)
    return f"{results[0].size / 2**10:9,.0f} KiB   " + "   ".join(cells) + "   GB/s"


if __name__ == "__main__":
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        raise SystemExit(f"Run: torchrun --standalone --nproc-per-node 2 {__file__!r}")
    device = connect()
    largest = 22 if device.type == "cpu" else 30  # 4 MiB or 1 GiB
    for power in range(14, largest + 1, 4):
        results = benchmark(2**power, device)
        if dist.get_rank() == 0:
            print(line(results), flush=True)
    dist.destroy_process_group()
