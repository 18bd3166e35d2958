import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
model = DDP(nn.Linear(4, 4))


def epoch() -> None:
    with model.join(throw_on_early_termination=True):
        for step in range(3 - dist.get_rank()):
            model(torch.randn(8, 4)).sum().backward()
            print("finished step", step)


if BROKEN:
    epoch()
else:
    try:
        epoch()
    except RuntimeError as error:
        if "exhausted" not in str(error):
            raise
dist.barrier()
dist.destroy_process_group()
