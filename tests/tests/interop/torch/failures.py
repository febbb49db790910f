"""Deaths, mismatches, timeouts, deadlocks and signals, as a Python program meets them."""

import gc
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import case, main, next_line, raises
from torch.distributed import DistBackendError
from torch.nn.parallel import DistributedDataParallel

KILLED = -signal.SIGKILL


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt_soon():
    """Another thread sends the signal, which it can do only if the wait has released the GIL."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


def meet():
    """A barrier that needs no working group."""
    store = dist.distributed_c10d._get_default_store()
    meet.count = getattr(meet, "count", 0) + 1
    store.set(f"meet/{meet.count}/{dist.get_rank()}", "")
    store.wait([f"meet/{meet.count}/{rank}" for rank in range(dist.get_world_size())])


@case(exits={1: KILLED})
def a_death_names_the_rank_and_the_line(rank):
    group = dist.new_group([1, 2])
    meet()
    if rank == 1:
        time.sleep(0.3)
        die()
    future = dist.barrier(async_op=True).get_future()
    with raises(DistBackendError, "rank 1 on", "died", next_line()):
        dist.all_reduce(torch.ones(1))
    with raises(DistBackendError, "rank 1 on", "barrier #1"):
        future.wait()
    with raises(RuntimeError, "rank 1 on"):
        future.then(lambda future: future.value()).wait()
    if rank == 2:
        with raises(DistBackendError, "rank 0 on", "(world rank 1) died", next_line()):
            dist.recv(torch.ones(1), 1, group)
    dist.destroy_process_group()


@case(ranks=2, exits={1: KILLED})
def a_death_ends_the_backward_pass_of_ddp(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    output = model(torch.ones(4)).sum()
    meet()
    if rank == 1:
        time.sleep(0.3)
        die()
    with raises(DistBackendError, "rank 1 on", "died", next_line()):
        output.backward()


@case()
def a_mismatch_names_both_calls_and_lines(rank):
    calls = [
        (lambda group: dist.all_reduce(torch.ones(5), group=group), "all_reduce(5 x f32, sum)"),
        (lambda group: dist.all_reduce(torch.ones(4).int(), group=group), "(4 x i32, sum)"),
        (lambda group: dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX, group), "f32, max)"),
        (lambda group: dist.broadcast(torch.ones(4), 0, group), "broadcast(4 x f32, root 0)"),
    ]
    for odd_call, text in calls:
        group = dist.new_group()
        odd_line = f"{__file__}:{odd_call.__code__.co_firstlineno}"
        with raises(DistBackendError, "rank 1 on", text, odd_line, next_line(4)):
            if rank == 1:
                odd_call(group)
            else:
                dist.all_reduce(torch.ones(4), group=group)
    if rank == 0:
        dist.send(torch.ones(3), 1)
    elif rank == 1:
        with raises(DistBackendError, "rank 0 on", "sent 3 x f32", f"at {next_line(-2)}"):
            dist.recv(torch.ones(4), 0)
    meet()


@case()
def timeouts_name_the_missing_rank(rank):
    brief, tensor = timedelta(seconds=0.5), torch.ones(1)
    groups = [dist.new_group() for _ in range(4)]
    groups[0].set_timeout(brief)
    groups[3].set_timeout(brief)
    if rank == 0:
        early = dist.irecv(tensor, 1, groups[3], tag=1)
    if rank != 1:
        with raises(DistBackendError, "timed out after 500.0ms", "rank 1 on", next_line()):
            dist.all_reduce(tensor, group=groups[0])
        with raises(DistBackendError, "timed out after 500.0ms", "rank 1 on"):
            groups[1].monitored_barrier(brief)
        with raises(DistBackendError, "timed out after 500.0ms", "rank 1 on", next_line()):
            dist.recv(tensor, 1, groups[3])
    work = None if rank == 1 else dist.barrier(groups[2], async_op=True)
    if work is not None:
        with raises(DistBackendError, "timed out after 500.0ms"):
            work.wait(brief)
    meet()

    # None of the last three has failed: a receive's time runs only while it is waited for.
    (work or dist.barrier(groups[2], async_op=True)).wait()
    groups[3].set_timeout(timedelta(seconds=60))
    if rank == 1:
        dist.send(torch.tensor([5.0]), 0, groups[3], tag=1)
        dist.send(torch.tensor([6.0]), 2, groups[3])
    else:
        early.wait() if rank == 0 else dist.recv(tensor, 1, groups[3])
        assert tensor == 5 + rank // 2
    meet()


@case(ranks=2)
def the_timeout_of_a_deadlock_shows_who_waits_for_whom(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=7))
    first = f"rank 0 waits in barrier #1 at {next_line(4)} (for rank 1)"
    second = f"rank 1 waits in recv(rank 0, tag 3) at {next_line(5)}"
    with raises(DistBackendError, "timed out after 7.0s", first, second):
        if rank == 0:
            dist.barrier(group)
        else:
            dist.recv(torch.ones(1), 0, group, 3)
    meet()


@case(ranks=2)
def a_deadlock_is_warned_of_before_its_timeout(rank):
    dist.group.WORLD.set_timeout(timedelta(seconds=27))
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        with raises(DistBackendError, "timed out", "rank 1 waits in recv(rank 0, tag 0)"):
            dist.recv(torch.ones(1), 1 - rank)
        os.dup2(stderr, 2)
        log.seek(0)
        assert ("warning: a deadlock is likely" in log.read()) == (rank == 0)
    meet()


@case(ranks=2)
def ctrl_c_ends_every_kind_of_wait(rank):
    groups = [dist.new_group() for _ in range(3)]
    model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=groups[2])
    waits = [
        lambda: dist.recv(torch.ones(1), 1),
        lambda: dist.all_reduce(torch.ones(1), group=groups[0]),
        lambda: dist.barrier(groups[1], async_op=True).get_future().wait(),
        lambda: model(torch.ones(4)).sum().backward(),
        dist.new_group,
    ]
    for wait in waits if rank == 0 else []:
        interrupt_soon()
        with raises(KeyboardInterrupt):
            wait()
    if rank == 0:
        # The calls that it gave up on do not hold up its exit.
        store, start = dist.distributed_c10d._get_default_store(), time.monotonic()
        dist.destroy_process_group()
        assert time.monotonic() - start < 20
        store.set("gone", "")
        with tempfile.TemporaryDirectory() as folder, raises(KeyboardInterrupt):
            interrupt_soon()
            dist.init_process_group("distworld", f"file://{folder}/store", rank=0, world_size=2)
    else:
        dist.distributed_c10d._get_default_store().wait(["gone"])


@case(ranks=2, exits={1: 1})
def a_rank_that_raises_is_named(rank):
    if rank == 1:
        sys.exit(1)
    with raises(DistBackendError, "rank 1 on", "has exited"):
        dist.barrier()


@case(ranks=2)
def a_rank_may_exit_with_calls_pending(rank):
    tensor = torch.ones(1 << 20)
    if rank == 0:
        dist.irecv(torch.ones(1), 1).get_future()
        dist.all_reduce(tensor, async_op=True).get_future()
    else:
        time.sleep(0.5)
        dist.all_reduce(tensor)
        assert tensor.min() == 2


@case()
def a_wait_that_timed_out_and_then_ended_spoils_no_exit(rank):
    tensor = torch.ones(1 << 20)
    if rank == 0:
        send = dist.isend(tensor, 1)
        with raises(DistBackendError, "timed out", "rank 1 on"):
            send.wait(timedelta(seconds=0.1))
        meet()
        send.wait()
        return
    meet()
    if rank == 1:
        dist.recv(tensor, 0)
    time.sleep(0.5)
    (dist.send if rank == 1 else dist.recv)(tensor, 3 - rank)


@case(ranks=2)
def a_thread_may_use_a_group_after_the_main_one_has_returned(rank):
    if rank == 0:
        threading.Timer(0.5, dist.barrier).start()
    else:
        dist.barrier()


@case(ranks=2)
def a_failed_call_keeps_no_frame_alive(rank):
    def step():
        model = torch.nn.Linear(1, 1)
        work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        work.get_future()
        with raises(DistBackendError, "ranks disagree"):
            work.wait()
        return weakref.ref(model)

    model = step()
    gc.collect()
    assert model() is None


@case(ranks=2)
def a_forked_child_is_refused_and_harms_nothing(rank):
    tensor = torch.ones(1)
    time.sleep(0.2 * rank)
    work = dist.all_reduce(tensor, async_op=True)
    if (child := os.fork()) == 0:
        with raises(RuntimeError, "forked from a rank"):
            dist.barrier()
        dist.destroy_process_group()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    work.wait()
    dist.all_reduce(tensor)
    assert tensor == 4


if __name__ == "__main__":
    main()
