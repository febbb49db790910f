"""Makes the calls that FOLDER/cases.json lists through MPI, and writes FOLDER/mpi-RANK.json."""

import json
import sys
from array import array
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
rank = world.rank
OPS = {
    "sum": MPI.SUM,
    "product": MPI.PROD,
    "min": MPI.MIN,
    "max": MPI.MAX,
    "and": MPI.BAND,
    "or": MPI.BOR,
    "xor": MPI.BXOR,
}


def first_odd(left, right, _):
    left, right = memoryview(left).cast("q"), memoryview(right).cast("q")
    for index, value in enumerate(left):
        if value & 1:
            right[index] = value


def room(count):
    return array("q", bytes(8 * count))


def call(case):
    root, counts, op = case["root"], case["counts"], OPS[case["op"] or "sum"]
    data = array("q", case["inputs"][rank])
    to_root, to_me = [row[root] for row in counts], [row[rank] for row in counts]
    given, same = data[: counts[rank][root]], room(len(data))
    gathered, part, exchanged = room(sum(to_root)), room(counts[root][rank]), room(sum(to_me))

    def at_root(output):
        return output if rank == root else []

    def split():
        return world.Split(data[0] % 2, data[1] % 2**64 % 3).allgather(rank)

    # MPI's calls return None, so `or` gives the buffer that each one filled.
    return {
        "barrier": lambda: world.Barrier() or [],
        "broadcast": lambda: world.Bcast(data, root) or data,
        "all_reduce": lambda: world.Allreduce(data, same, op) or same,
        "reduce": lambda: world.Reduce(data, same, op, root) or at_root(same),
        "scan": lambda: world.Scan(data, same, op) or same,
        "exclusive_scan": lambda: world.Exscan(data, same, op) or (same if rank else []),
        "reduce_scatter": lambda: world.Reduce_scatter_block(data, part, op) or part,
        "reduce_scatter_v": lambda: world.Reduce_scatter(data, part, counts[root], op) or part,
        "first_odd": lambda: world.Allreduce(data, same, FIRST_ODD) or same,
        "any": lambda: [int(world.allreduce(data[0] > 0, MPI.LOR))],
        "all": lambda: [int(world.allreduce(data[0] > 0, MPI.LAND))],
        "all_gather": lambda: world.Allgather(given, gathered) or gathered,
        "all_gather_v": lambda: world.Allgatherv(given, [gathered, to_root]) or gathered,
        "gather": lambda: world.Gather(given, gathered, root) or at_root(gathered),
        "gather_v": lambda: world.Gatherv(given, [gathered, to_root], root) or at_root(gathered),
        "scatter": lambda: world.Scatter(data, part, root) or part,
        "scatter_v": lambda: world.Scatterv([data, counts[root]], part, root) or part,
        "all_to_all": lambda: world.Alltoall(data, exchanged) or exchanged,
        "all_to_all_v": lambda: world.Alltoallv([data, counts[rank]], [exchanged, to_me]) or exchanged,
        "split": split,
    }[case["call"]]()


FIRST_ODD = MPI.Op.Create(first_odd, commute=False)
folder = Path(sys.argv[1])
outputs = [list(call(case)) for case in json.loads((folder / "cases.json").read_text())]
(folder / f"mpi-{rank}.json").write_text(json.dumps(outputs))
