"""Times one collective of Gloo or the MLX ring on f32, by the method of `distworld bench`.

Arguments: gloo|mlx, the collective, the number of batches, then sizes in bytes.
Prints "bytes,microseconds".
"""

import sys
import time

import numpy as np

PERIOD = 7


class Gloo:
    """Each collective takes (data, output, the call's index) and returns its result."""

    def __init__(self):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        self.dist, self.array = dist, torch.from_numpy
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def max(self, data):
        self.dist.all_reduce(data, self.dist.ReduceOp.MAX)
        return data

    def all_reduce(self, data, output, index):
        self.dist.all_reduce(data)
        return data

    def barrier(self, data, output, index):
        self.dist.barrier()
        return data

    def broadcast(self, data, output, index):
        self.dist.broadcast(data, index % self.ranks)
        return data

    def all_gather(self, data, output, index):
        self.dist.all_gather_single(output, data)
        return output

    def reduce_scatter(self, data, output, index):
        self.dist.reduce_scatter_single(output, data)
        return output

    def all_to_all(self, data, output, index):
        self.dist.all_to_all_single(output, data)
        return output

    def ping_pong(self, data, output, index):
        last = self.ranks - 1
        if self.rank == 0:
            self.dist.send(data, last)
            self.dist.recv(data, last)
        elif self.rank == last:
            self.dist.recv(data, 0)
            self.dist.send(data, 0)
        return data

    def close(self):
        self.dist.destroy_process_group()


class Mlx:
    """The ring has no other collectives, and makes a new array for each result."""

    def __init__(self):
        import mlx.core as mx

        group = mx.distributed.init(strict=True, backend="ring")
        self.mx, self.dist, self.array = mx, mx.distributed, mx.array
        self.rank, self.ranks = group.rank(), group.size()

    def done(self, lazy):
        self.mx.eval(lazy)
        return lazy

    def max(self, data):
        return self.done(self.dist.all_max(data))

    def all_reduce(self, data, output, index):
        return self.done(self.dist.all_sum(data))

    def all_gather(self, data, output, index):
        return self.done(self.dist.all_gather(data))

    def ping_pong(self, data, output, index):
        last = self.ranks - 1
        if self.rank == 0:
            self.done(self.dist.send(data, last))
            return self.done(self.dist.recv_like(data, last))
        if self.rank == last:
            return self.done(self.dist.send(self.done(self.dist.recv_like(data, 0)), 0))
        return data

    def close(self):
        pass


def measure(peer, name, batches, size):
    rank, everyone = peer.rank, range(peer.ranks)
    pattern = np.tile(np.arange(PERIOD, dtype=np.float32), size // 4 // PERIOD + 1)[: size // 4]

    def block(source, index=0):
        return pattern + (source + 11 * index) % 241

    blocks = everyone if name in ("reduce_scatter", "all_to_all") else [0]
    inputs = np.concatenate([block(rank, index) for index in blocks])
    expected = {
        "all_reduce": lambda: sum(block(source) for source in everyone),
        "reduce_scatter": lambda: sum(block(source, rank) for source in everyone),
        "all_gather": lambda: np.concatenate([block(source) for source in everyone]),
        "all_to_all": lambda: np.concatenate([block(source, rank) for source in everyone]),
        "ping_pong": lambda: block(rank if rank < peer.ranks - 1 else 0),
    }.get(name, lambda: block(0))()
    call, output = getattr(peer, name), peer.array(np.zeros_like(expected))
    if not np.array_equal(np.asarray(call(peer.array(inputs.copy()), output, 0)), expected):
        sys.exit(f"rank {rank}: wrong result")

    def slowest(seconds):
        return float(np.asarray(peer.max(peer.array(np.array([seconds], np.float32))))[0])

    def batch(calls):
        data = peer.array(inputs.copy())
        slowest(0)  # a barrier that both have
        start = time.perf_counter()
        for index in range(calls):
            call(data, output, index)
        return slowest(time.perf_counter() - start)

    most, calls = min((32 << 20) // max(size, 1), 500), 2
    while calls < most and batch(calls) < 0.01:
        calls = min(4 * calls, most)
    seconds = sorted(batch(calls) for _ in range(batches))[batches // 2]
    return seconds / (2 * calls if name == "ping_pong" else calls)


def main():
    peer = {"gloo": Gloo, "mlx": Mlx}[sys.argv[1]]()
    for size in map(int, sys.argv[4:]):
        seconds = measure(peer, sys.argv[2], int(sys.argv[3]), size)
        if peer.rank == 0:
            print(f"{size},{seconds * 1e6:.3f}", flush=True)
    peer.close()


main()
