import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x: torch.Tensor, warming_up: bool) -> torch.Tensor:
        return self.body(x) if warming_up else self.head(self.body(x))


dist.init_process_group("gloo")
if BROKEN:
    model = DDP(Model(), static_graph=True)
else:
    model = DDP(Model(), find_unused_parameters=True)
for step in range(3):
    model(torch.randn(8, 4), warming_up=step < 2).sum().backward()
    print("finished step", step)
dist.destroy_process_group()
