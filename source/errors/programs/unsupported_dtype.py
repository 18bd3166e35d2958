import torch
import torch.distributed as dist

dist.init_process_group("gloo")
tokens = torch.zeros(3, dtype=torch.uint16)
if dist.get_rank() == 0:
    tokens = torch.tensor([7, 300, 50000], dtype=torch.uint16)
if BROKEN:
    dist.broadcast(tokens, src=0)
else:
    dist.broadcast(tokens.view(torch.uint8), src=0)
print(tokens.tolist())
dist.destroy_process_group()
