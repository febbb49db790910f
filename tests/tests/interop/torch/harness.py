"""Runs cases on several ranks. They are forked, so that PyTorch is imported only once."""

import multiprocessing
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import timedelta

import distworld  # noqa: F401
import torch
import torch.distributed as dist

DEADLINE = 150
CASES = {}


def case(ranks=3, timeout=100, exits=None, backend="distworld"):
    """Registers a function of the rank. `exits` has the exit codes that are not to be 0, by rank."""

    def register(body):
        CASES[body.__name__] = lambda: run(body, ranks, timeout, exits or {}, backend)
        return body

    return register


def run(body, ranks, timeout, exits, backend):
    def main(rank):
        torch.set_num_threads(1)
        dist.init_process_group(
            backend,
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=ranks,
            timeout=timedelta(seconds=timeout),
        )
        body(rank)

    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir, outer = folder, tempfile.tempdir
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=(rank,)) for rank in range(ranks)]
        for process in processes:
            process.start()
        tempfile.tempdir = outer
        end = time.monotonic() + DEADLINE
        for process in processes:
            process.join(max(0, end - time.monotonic()))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
    return codes == [exits.get(rank, 0) for rank in range(ranks)], codes


@contextmanager
def raises(kind, *parts):
    try:
        yield
    except kind as error:
        missing = [part for part in parts if part not in str(error)]
        assert not missing, f"{missing} not in: {error}"
    else:
        raise AssertionError(f"no {kind.__name__} with {parts}")


def next_line(offset=1):
    """How an error names the line that comes `offset` lines after the caller's."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


def main():
    """Runs the cases that the arguments name, or all."""
    failed = []
    for name in sys.argv[1:] or CASES:
        start = time.monotonic()
        has_passed, codes = CASES[name]()
        outcome = "ok" if has_passed else f"FAILED with exit codes {codes}"
        print(f"{name}: {outcome} ({time.monotonic() - start:.1f} s)", flush=True)
        if not has_passed:
            failed.append(name)
    sys.exit(f"failed: {failed}" if failed else 0)
