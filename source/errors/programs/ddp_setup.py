import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
model, batch = nn.LazyLinear(2), torch.randn(8, 4)
if FIXED:
    model(batch)
model = DDP(model)
model(batch).sum().backward()
print("the weight has the shape", tuple(model.module.weight.shape))
dist.destroy_process_group()
