"""A DDP job that can be stopped or killed at any moment, and then carries on.

It keeps ``checkpoint.pt`` in its working directory. To rehearse, set PREEMPT_AT or
KILL_AT to a step. WORKERS is the number of loader processes for each rank.
"""

import atexit
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from restarts_model import BATCH, EPOCHS, SAMPLES, build, data, loss_on
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

CHECKPOINT, SAVE_EVERY = Path("checkpoint.pt"), 5
STEPS_PER_EPOCH = SAMPLES // BATCH
STEPS = EPOCHS * STEPS_PER_EPOCH
WORKERS, GRACE = int(os.environ.get("WORKERS", 0)), 30
told_to_stop = False


def on_sigterm(number: int, frame: object) -> None:
    global told_to_stop
    told_to_stop = True


def outlive_sigterm(worker: int) -> None:
    """A loader's worker goes on for GRACE seconds, and then SIGALRM ends it."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(GRACE))


def save(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    state = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), step=step)
    partial = CHECKPOINT.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(CHECKPOINT)  # all at once: a reader sees the old file or the new
    report(f"saved {step}")


def resume(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the checkpoint if there is one, and return the number of steps done."""
    if not CHECKPOINT.exists():
        return 0
    state = torch.load(CHECKPOINT, map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def batches(done: int) -> Iterator[list[int]]:
    """The numbers of this rank's rows, for each step that is left."""
    sampler = DistributedSampler(data, shuffle=True, seed=0)
    for index in range(done, STEPS):
        epoch, position = divmod(index, STEPS_PER_EPOCH)
        sampler.set_epoch(epoch)
        shares = torch.tensor(list(sampler)).view(STEPS_PER_EPOCH, -1)
        yield shares[position].tolist()


def train(device: torch.device) -> None:
    model, optimizer = build(device)
    done = resume(model, optimizer)
    ddp = DistributedDataParallel(model)
    signal.signal(signal.SIGTERM, on_sigterm)
    restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
    report(f"resumed {done} (restarts: {restarts}, backend {dist.get_backend()})")

    workers = dict(num_workers=WORKERS, worker_init_fn=outlive_sigterm)
    loader = DataLoader(data, batch_sampler=batches(done), **workers)
    for step, rows in enumerate(loader, start=done + 1):
        loss = loss_on(ddp, rows.to(device))
        optimizer.zero_grad()
        loss.backward()
        rehearse(step)
        optimizer.step()

        shared = torch.tensor([loss.item(), told_to_stop], device=device)
        dist.all_reduce(shared)
        total_loss, stop = shared.tolist()
        report(f"step {step} loss {total_loss / dist.get_world_size()}")
        if dist.get_rank() == 0 and (stop or step % SAVE_EVERY == 0 or step == STEPS):
            save(model, optimizer, step)
        if stop:
            break


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def rehearse(step: int) -> None:
    """Play the part of the scheduler, or of a crash, at a step that can be repeated."""
    if dist.get_rank() != 1:
        return
    if os.environ.get("PREEMPT_AT") == str(step):
        os.kill(os.getppid(), signal.SIGTERM)  # to torchrun, which passes it on
        while not told_to_stop:
            time.sleep(0.01)
    if os.environ.get("KILL_AT") == str(step) and not Path("killed_once").exists():
        Path("killed_once").touch()
        os.kill(os.getpid(), signal.SIGKILL)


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


if __name__ == "__main__":
    device = connect()
    train(device)
    dist.barrier()  # nobody leaves while rank 0 is still saving
    dist.destroy_process_group()
