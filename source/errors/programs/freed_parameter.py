import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Watched(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if BROKEN:
            self.seen = self.weight.detach()
        else:
            self.seen = self.weight.detach().clone()
        return super().forward(x)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model = nn.Sequential(layer := Watched(4, 4))
fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)
model(torch.randn(8, 4)).sum().backward()
print("the first row has", len(layer.seen[0]), "numbers")
dist.destroy_process_group()
