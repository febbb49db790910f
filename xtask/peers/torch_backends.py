"""Times Gloo and distworld in turn, in the same processes. Rank 0 prints a table.

`cargo xtask bench-torch` runs it. A figure is the slowest rank's mean, in the median of alternating rounds.
"""

import math
import os
import statistics
import sys
import time

import distworld  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn

ROUNDS = 7
ROUND_SECONDS = 0.15
SIZES = {"8 B": 8, "1 KiB": 1 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
CALLS = ["all_reduce", "ddp", "barrier", "broadcast", "all_gather", "all_gather_single"]
CALLS += ["reduce_scatter_single", "all_to_all_single", "send_and_recv"]


def slowest(seconds):
    tensor = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def mean_time(call, count):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return slowest((time.perf_counter() - start) / count)


def compare(label, make, groups):
    """`make(group)` gives the call. Returns Gloo's time over ours."""
    calls = [make(group) for group in groups]
    for call in calls:
        mean_time(call, 3)
    counts = [max(3, int(ROUND_SECONDS / mean_time(call, 10))) for call in calls]
    rounds = [[*map(mean_time, calls, counts)] for _ in range(ROUNDS)]
    theirs, ours = (statistics.median(times) for times in zip(*rounds, strict=True))
    report(f"| {label} | {theirs * 1e6:,.1f} | {ours * 1e6:,.1f} | {theirs / ours:.2f} |")
    return theirs / ours


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def collective(name, size):
    """`size` is that of one rank's part."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own, whole = torch.zeros(size // 4), torch.zeros(size // 4 * ranks)
    other, parts = whole.clone(), [own.clone() for _ in range(ranks)]

    def ping_pong(group):
        for turn in range(2):
            (dist.send if rank % 2 == turn else dist.recv)(own, rank ^ 1, group)

    return {
        "all_reduce": lambda group: lambda: dist.all_reduce(own, group=group),
        "broadcast": lambda group: lambda: dist.broadcast(own, 0, group),
        "all_gather": lambda group: lambda: dist.all_gather(parts, own, group),
        "all_gather_single": lambda group: lambda: dist.all_gather_single(whole, own, group),
        "reduce_scatter_single": lambda group: lambda: dist.reduce_scatter_single(own, whole, group=group),
        "all_to_all_single": lambda group: lambda: dist.all_to_all_single(other, whole, group=group),
        "send_and_recv": lambda group: lambda: ping_pong(group),
    }[name]


def ddp(group):
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers), process_group=group, gradient_as_bucket_view=True
    )
    inputs = torch.randn(8, 1024)
    return lambda: model(inputs).sum().backward()


def main():
    torch.set_num_threads(1)
    dist.init_process_group("distworld")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    transport = os.environ.get("DIST_BACKEND", "shm")
    report(f"\nPyTorch {torch.__version__}, {dist.get_world_size()} ranks, {transport}\n")
    report("| Call | Gloo, µs | distworld, µs | Ratio |\n|---|--:|--:|--:|")
    for name in sys.argv[1:] or CALLS:
        if name == "ddp":
            compare("DDP, forward and backward", ddp, groups)
        elif name == "barrier":
            compare(name, lambda group: lambda: dist.barrier(group), groups)
        else:
            sizes = SIZES if name == "all_reduce" else {it: SIZES[it] for it in ["1 KiB", "1 MiB"]}
            ratios = [compare(f"{name} {it}", collective(name, sizes[it]), groups) for it in sizes]
            if name == "all_reduce":
                report(f"| Geometric mean | | | {math.prod(ratios) ** (1 / len(ratios)):.2f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
