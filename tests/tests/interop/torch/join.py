"""Joins in the way that its arguments say, twice over, and leaves with no call to destroy the group.

usage: join.py [--no-import] launched | spawn INIT_METHOD
"""

import sys

import torch
import torch.distributed as dist

if "--no-import" not in sys.argv:
    import distworld  # noqa: F401


def work(rank=-1, size=-1, method=None):
    dist.init_process_group("distworld", method, rank=rank, world_size=size)
    if method is None:
        # Under torchrun the store still has the first group's keys. A store of rank 0's own would close.
        store = dist.distributed_c10d._get_default_store()
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("distworld")
        del store
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total, async_op=True).get_future().wait()
    # One write, so that the ranks' lines do not mix.
    sys.stdout.write(f"rank {dist.get_rank()} of {dist.get_world_size()} has {total.item()}\n")


if __name__ == "__main__":
    if sys.argv[-1] == "launched":
        work()
    else:
        torch.multiprocessing.spawn(work, (2, sys.argv[-1]), nprocs=2)
