import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


@torch.library.custom_op("mine::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
x = distribute_tensor(torch.tensor([1.0, 2.0, 3.0]), mesh, [Shard(0)])

if BROKEN:
    y = double(x)
else:
    local = double(x.to_local())
    y = DTensor.from_local(local, mesh, x.placements, shape=x.shape, stride=x.stride())
assert y.full_tensor().tolist() == [2.0, 4.0, 6.0]
dist.destroy_process_group()
