"""Every call, on every kind of tensor. Each rank can make all ranks' inputs, and so the right result."""

import functools
import gc
import threading
import time
import tracemalloc
import warnings

import numpy
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import case, main, raises
from torch.distributed import ReduceOp

warnings.simplefilter("ignore", FutureWarning)

SIZE = 3
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COMPLEX = [torch.complex64, torch.complex128]
MOVED_ONLY = [torch.float8_e4m3fn, torch.uint16, torch.uint32, torch.uint64]
ALL_DTYPES = FLOATS + INTEGERS + COMPLEX + MOVED_ONLY + [torch.bool]


def values(seed, shape=(4, 6), dtype=torch.float32):
    """Small whole numbers, whose sums and products every type holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_complex:
        return torch.complex(values(seed, shape), values(seed + 1000, shape)).to(dtype)
    return torch.randint(0, 4, shape, generator=generator).to(dtype)


def strided(tensor):
    """The same values, in memory with gaps."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def finish(handle):
    if handle is not None:
        handle.wait()


def variants():
    """A maker of tensors, and whether the call is asynchronous."""
    for dtype in ALL_DTYPES:
        yield functools.partial(values, dtype=dtype), False
    for shape in [(0, 6), (1, 1), (300, 1000)]:
        yield functools.partial(values, shape=shape), True
    for is_async in [False, True]:
        yield (lambda seed: strided(values(seed))), is_async
        yield (lambda seed: values(seed).t()), is_async


@case()
def every_operator_on_every_type(rank):
    folds = {
        ReduceOp.SUM: (torch.add, FLOATS + INTEGERS + COMPLEX + [torch.bool]),
        ReduceOp.PRODUCT: (torch.mul, FLOATS + INTEGERS + [torch.bool]),
        ReduceOp.MIN: (torch.minimum, FLOATS + INTEGERS + [torch.bool]),
        ReduceOp.MAX: (torch.maximum, FLOATS + INTEGERS + [torch.bool]),
        ReduceOp.AVG: (torch.add, FLOATS + COMPLEX),
        ReduceOp.BAND: (torch.bitwise_and, INTEGERS + [torch.bool]),
        ReduceOp.BOR: (torch.bitwise_or, INTEGERS + [torch.bool]),
        ReduceOp.BXOR: (torch.bitwise_xor, INTEGERS + [torch.bool]),
    }
    for op, (fold, dtypes) in folds.items():
        for dtype in dtypes:
            inputs = [values(seed, (SIZE, 5), dtype) for seed in range(SIZE)]
            expected = functools.reduce(fold, inputs)
            expected = expected / SIZE if op == ReduceOp.AVG else expected
            everywhere, at_root = inputs[rank].clone(), inputs[rank].clone()
            part, of_list = torch.empty(1, 5, dtype=dtype), torch.empty(5, dtype=dtype)
            dist.all_reduce(everywhere, op)
            dist.reduce(at_root, 1, op)
            dist.reduce_scatter_tensor(part, inputs[rank], op)
            dist.reduce_scatter(of_list, [row.clone() for row in inputs[rank]], op)
            torch.testing.assert_close(
                [everywhere, at_root, part[0], of_list],
                [expected, expected if rank == 1 else inputs[rank], expected[rank], expected[rank]],
            )


@case(ranks=4)
def sums_follow_the_tree_and_round_half_types_once(rank):
    inputs = [torch.randn(50_000, generator=torch.manual_seed(seed)) for seed in range(4)]
    for dtype in [torch.float32, torch.bfloat16]:
        a, b, c, d = (tensor.to(dtype).float() for tensor in inputs)
        total = inputs[rank].to(dtype, copy=True)
        dist.all_reduce(total)
        assert_same(total, ((a + b) + (c + d)).to(dtype))


@case()
def every_collective_that_moves_data(rank):
    for make, is_async in variants():
        each = [make(seed) for seed in range(SIZE)]
        pairs = [[make(10 * source + dest) for dest in range(SIZE)] for source in range(SIZE)]
        mine = [row[rank] for row in pairs]

        def blanks(make=make):
            return [make(99) for _ in range(SIZE)]

        tensor = make(rank)
        finish(dist.broadcast(tensor, 2, async_op=is_async))
        assert_same(tensor, each[2])

        outputs = blanks()
        finish(dist.all_gather(outputs, each[rank], async_op=is_async))
        assert_same(outputs, each)
        output = torch.cat(blanks())
        finish(dist.all_gather_into_tensor(output, each[rank], async_op=is_async))
        assert_same(output, torch.cat(each))
        lists = [blanks()[:2] for _ in range(SIZE)]
        finish(dist.all_gather_coalesced(lists, pairs[rank][:2], async_op=is_async))
        assert_same(lists, [row[:2] for row in pairs])

        outputs = blanks() if rank == 1 else None
        finish(dist.gather(each[rank], outputs, 1, async_op=is_async))
        assert_same(outputs, each if rank == 1 else None)
        output = make(99)
        finish(dist.scatter(output, each if rank == 1 else None, 1, async_op=is_async))
        assert_same(output, each[rank])

        outputs = blanks()
        finish(dist.all_to_all(outputs, pairs[rank], async_op=is_async))
        assert_same(outputs, mine)
        output = torch.cat(blanks())
        finish(dist.all_to_all_single(output, torch.cat(pairs[rank]), async_op=is_async))
        assert_same(output, torch.cat(mine))

        output = make(99)
        send = dist.isend(each[rank], (rank + 1) % SIZE)
        dist.recv(output, (rank - 1) % SIZE)
        send.wait()
        assert_same(output, each[rank - 1])


@case()
def uneven_parts(rank):
    def part(source, dest):
        return values(10 * source + dest, ((source + 2 * dest) % 3, 2))

    sent = [part(rank, dest) for dest in range(SIZE)]
    expected = [part(source, rank) for source in range(SIZE)]
    output = torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(output, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    assert_same(output, torch.cat(expected))
    sizes = (numpy.array([*map(len, parts)]) for parts in [expected, sent])
    dist.all_to_all_single(output.zero_(), torch.cat(sent), *sizes)
    assert_same(output, torch.cat(expected))
    outputs = [torch.empty_like(tensor) for tensor in expected]
    dist.all_to_all(outputs, sent)
    assert_same(outputs, expected)
    expected = [part(source, 0) for source in range(SIZE)]
    outputs = [torch.empty_like(tensor) for tensor in expected]
    dist.all_gather(outputs, sent[0])
    assert_same(outputs, expected)


@case()
def coalesced_calls(rank):
    total = sum(values(seed) for seed in range(SIZE))
    tensors = [values(rank), strided(values(rank))]
    assert_same(dist.all_reduce_coalesced(tensors, async_op=True).wait(), [total, total])
    tensors = [values(rank), values(rank, dtype=torch.int64)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert_same(tensors, [total, total.long()])
    gathered = [torch.empty(SIZE * 4, 6), torch.empty(SIZE * 4, 6)]
    with dist._coalescing_manager():
        for output in gathered:
            dist.all_gather_into_tensor(output, values(rank))
    parts = [torch.empty(4, 6), torch.empty(4, 6)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for part, whole in zip(parts, gathered, strict=True):
            dist.reduce_scatter_tensor(part, whole)
    manager.wait()
    assert_same(parts, [SIZE * values(rank)] * 2)


@case()
def tensors_that_share_memory_or_hide_their_values(rank):
    each = [values(seed) for seed in range(SIZE)]
    whole = torch.zeros(SIZE, 4, 6)
    whole[rank] = each[rank]
    # Ranks need not agree on whether they work in place.
    dist.all_gather_into_tensor(whole, whole[rank] if rank else each[0])
    assert_same(whole, torch.stack(each))
    outputs = [tensor * (index == rank) for index, tensor in enumerate(each)]
    dist.all_gather(outputs, outputs[rank])
    assert_same(outputs, each)
    dist.reduce_scatter_tensor(whole[rank], whole)
    assert_same(whole[rank], SIZE * each[rank])
    same = torch.arange(SIZE) + 10 * rank
    dist.all_to_all_single(same, same)
    assert_same(same, torch.arange(SIZE) * 10 + rank)

    conjugate = values(rank, dtype=torch.complex64).conj()
    dist.reduce(conjugate, 0)
    if rank == 0:
        assert_same(conjugate, sum(values(seed, dtype=torch.complex64) for seed in range(SIZE)).conj())
    weight = torch.nn.Parameter(strided(values(rank)))
    with torch.inference_mode():
        inferred = strided(values(rank))
    dist.all_reduce(weight)
    dist.all_reduce(inferred, async_op=True).get_future().wait()
    assert_same([weight.data, inferred], [sum(each)] * 2)
    view = functional.all_reduce(torch.ones(8), "sum", dist.group.WORLD)[2:]
    dist.all_reduce(view)
    assert_same(view + 0, torch.full((6,), 9.0))
    for _ in range(100):
        unwaited = strided(values(rank))
        dist.all_reduce(unwaited, async_op=True)
        dist.barrier()
        assert_same(unwaited, sum(each))
    scalar = torch.tensor(rank)
    dist.all_reduce(scalar)
    assert scalar == 3


@case(ranks=2)
def no_contiguous_tensor_is_copied(rank):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) << 10

    count = 16 << 20
    one, whole = torch.ones(count), torch.ones(2 * count)
    inputs, outputs = ([torch.ones(count) for _ in range(2)] for _ in range(2))
    before = peak()
    dist.all_reduce(one)
    dist.all_gather(outputs, one)
    dist.all_gather_into_tensor(whole, whole[rank * count :][:count])
    dist.reduce_scatter(one, inputs)
    dist.all_to_all(outputs, inputs)
    dist.gather(one, outputs if rank == 0 else None)
    dist.scatter(one, inputs if rank == 0 else None)
    assert peak() - before < one.nbytes / 2, peak() - before


@case()
def messages_match_by_tag_and_source(rank):
    if rank == 0:
        tensor = torch.zeros(1)
        sources = {dist.recv(tensor, tag=7): tensor.item() for _ in range(2)}
        assert sources == {1: 17.0, 2: 27.0}, sources
        receive = dist.irecv(tensor, 2, tag=5)
        receive.wait()
        assert (receive.is_completed(), receive._source_rank(), tensor.item()) == (True, 2, 25.0)
        dist.recv(tensor, 1, tag=5)
    else:
        for tag in [5, 7]:
            dist.send(torch.tensor([10.0 * rank + tag]), 0, tag=tag)
    received = torch.zeros(100_000)
    batch = [
        dist.P2POp(dist.isend, torch.full_like(received, rank), (rank + 1) % SIZE),
        dist.P2POp(dist.irecv, received, (rank - 1) % SIZE),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_same(received, torch.full_like(received, (rank - 1) % SIZE))


@case()
def futures_complete_with_nobody_waiting(rank):
    time.sleep(0.1 * rank)
    seen, tensor = threading.Event(), torch.ones(100_000)
    future = dist.all_reduce(tensor, async_op=True).get_future()
    doubled = future.then(lambda future: 2 * future.value()[0])
    doubled.add_done_callback(lambda _: seen.set())
    assert seen.wait(60)
    assert_same(doubled.wait(), torch.full_like(tensor, 6))

    def nested(_):
        time.sleep(0.1 * rank)
        return torch.futures.wait_all([dist.all_reduce(tensor, async_op=True).get_future()])

    time.sleep(0.1 * rank)
    seen.clear()
    dist.barrier(async_op=True).get_future().then(nested).add_done_callback(lambda _: seen.set())
    assert seen.wait(60) and tensor.min() == 9
    work = dist.barrier(async_op=True)
    while not work.is_completed():
        pass
    assert work.is_success() and work.get_future().done()


@case()
def a_tensor_outlives_its_call(rank):
    time.sleep(0.2 * rank)
    if rank == 0:
        # Its memory would be unmapped as soon as it was freed.
        dist.all_reduce(torch.ones(20 << 20), async_op=True)
        moved = torch.ones(20 << 20)
        dist.isend(moved, 1)
        moved.data = torch.zeros(1)
        gc.collect()
    else:
        tensor = torch.ones(20 << 20)
        dist.all_reduce(tensor)
        assert tensor.min() == tensor.max() == 3
        if rank == 1:
            dist.recv(tensor, 0)
            assert tensor.min() == tensor.max() == 1
    dist.barrier()


@case(ranks=2)
def calls_leave_no_memory_behind(rank):
    def calls(count):
        for _ in range(count):
            dist.all_reduce(torch.ones(4))
            dist.all_reduce(torch.ones(4, 2).t(), async_op=True).get_future().wait()
            dist.all_reduce(torch.ones(4), async_op=True)
        dist.barrier()

    calls(100)
    gc.disable()
    tracemalloc.start()
    calls(2000)
    assert tracemalloc.get_traced_memory()[0] < 50_000, tracemalloc.get_traced_memory()


@case()
def objects(rank):
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * rank} for rank in range(SIZE)]
    at_root = [None] * SIZE if rank == 0 else None
    dist.gather_object([rank] * rank, at_root)
    assert at_root == ([[], [1], [2, 2]] if rank == 0 else None)
    shared, own = ["é", rank], [None]
    dist.broadcast_object_list(shared, 2)
    dist.scatter_object_list(own, ["a", "bb", "ccc"] if rank == 0 else None)
    assert (shared, len(own[0])) == (["é", 2], rank + 1)
    if rank == 0:
        dist.send_object_list([{1: 2}], 1)
    elif rank == 1:
        assert (dist.recv_object_list(own, 0), own) == (0, [{1: 2}])


@case(ranks=4)
def subgroups(rank):
    odd, local = dist.new_group([1, 3]), None
    if rank > 0:
        local = dist.new_group([1, 2, 3], use_local_synchronization=True)
    half, _ = dist.new_subgroups(2)
    for group, members in [(odd, [1, 3]), (local, [1, 2, 3]), (half, [rank & 2, rank | 1])]:
        if rank in members:
            tensor = torch.tensor([rank])
            dist.all_reduce(tensor, group=group)
            assert tensor == sum(members)
            dist.broadcast(tensor.fill_(rank), members[-1], group=group)
            assert tensor == members[-1]
            dist.destroy_process_group(group)
    dist.barrier()


@case(backend="gloo")
def a_group_beside_another_backend(rank):
    group = dist.new_group([0, 2], backend="distworld")
    if rank != 1:
        tensor = torch.tensor([rank + 1])
        dist.all_reduce(tensor, group=group)
        assert (tensor, dist.get_backend(group)) == (4, "distworld")
    dist.barrier()


@case()
def a_groups_own_methods_and_the_functional_calls(rank):
    group, tensor = dist.group.WORLD, torch.tensor([rank + 1.0])
    group.allreduce(tensor, op=ReduceOp.PRODUCT).wait()
    assert tensor == 6
    group.broadcast(tensor.fill_(rank), numpy.int64(1)).wait()
    assert tensor == 1
    assert_same(group.allreduce([tensor]).result(), [torch.tensor([3.0])])
    group.barrier().wait()

    own = torch.arange(3.0) + 10 * rank
    assert_same(functional.all_reduce(own, "max", group) + 0, torch.arange(3.0) + 20)
    gathered = functional.all_gather_tensor(own[:1], 0, group)
    assert_same(gathered + 0, 10 * torch.arange(3.0))
    assert functional.reduce_scatter_tensor(own, "sum", 0, group) == 30 + 3 * rank
    exchanged = functional.all_to_all_single(own, None, None, group)
    assert_same(exchanged + 0, 10 * torch.arange(3.0) + rank)


@case(ranks=2)
def what_it_cannot_do_is_refused_and_fails_nothing(rank):
    freed = torch.ones(8)[2:]
    freed.untyped_storage().resize_(0)
    for tensor, op, cause in [
        (torch.ones(2).to_sparse(), ReduceOp.SUM, "torch.sparse_coo"),
        (torch.ones(2, device="meta"), ReduceOp.SUM, "takes CPU tensors, and got one on meta"),
        (freed, ReduceOp.SUM, "has no memory"),
        (torch.ones(2, dtype=torch.int32), ReduceOp.AVG, "mean is not defined for i32"),
        (torch.ones(2), ReduceOp.BOR, "bit-or is not defined for f32"),
        (torch.ones(2).to(torch.float8_e5m2), ReduceOp.SUM, "float8_e5m2 cannot be reduced"),
        (torch.ones(2), dist._make_nccl_premul_sum(2.0), "PREMUL_SUM"),
    ]:
        with raises(RuntimeError, cause):
            dist.all_reduce(tensor, op)
    one = torch.ones(1)
    with raises(RuntimeError, "there are 3 outputs, but 2 ranks"):
        dist.all_gather([one.clone() for _ in range(3)], one)
    with raises(RuntimeError, "the output has 3 elements, but needs 1 for each of 2 ranks"):
        dist.all_gather_into_tensor(torch.ones(3), one)
    with raises(RuntimeError, "torch.float32 and torch.int64"):
        dist.all_gather_into_tensor(torch.ones(2).long(), one)
    with raises(RuntimeError, "first dimension is 4, but its parts for 2 ranks are [1, 2]"):
        dist.all_to_all_single(torch.ones(4), torch.ones(4), [1, 2], [2, 2])
    with raises(RuntimeError, "root 5 is no rank"):
        dist.group.WORLD.broadcast(one, 5).wait()
    with raises(RuntimeError, "tag -1 is out of range"):
        dist.send(one, 1 - rank, tag=-1)
    dist.all_reduce(one)
    assert one == 2


if __name__ == "__main__":
    main()
