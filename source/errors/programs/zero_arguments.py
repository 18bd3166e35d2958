import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

dist.init_process_group("gloo")
base = nn.Linear(4, 4, dtype=torch.bfloat16).requires_grad_(False)
model = nn.ModuleDict({"base": base, "adapter": nn.Linear(4, 4)})
if BROKEN:
    chosen = list(model.parameters())
else:
    chosen = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = ZeroRedundancyOptimizer(chosen, torch.optim.AdamW)
mine = optimizer.optim.param_groups[0]["params"]
print("this rank updates", len(mine), "of", len(chosen), "tensors")
dist.barrier()
dist.destroy_process_group()
