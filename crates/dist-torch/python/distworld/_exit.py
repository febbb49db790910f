"""The order in which things end when a process exits with its groups still open.

It uses the finalizers of `multiprocessing`. Unlike `atexit`, those also run in a rank that it has forked, and
never in a worker that the rank forks. The highest priority runs first.
"""

import threading
from collections.abc import Callable
from multiprocessing.util import Finalize


def close_at_exit(group: object, close: Callable[[], None]) -> Callable[[], object]:
    """Calls `close` once: at the exit, when `group` is freed, or when the result is called."""
    # Python 3.12 runs finalizers before it joins the program's threads, which may still use a group.
    join_threads = Finalize(None, threading._shutdown, exitpriority=-1)  # type: ignore[attr-defined]

    def finish() -> None:
        join_threads.cancel()
        close()

    return Finalize(group, finish, exitpriority=-2)


def after_groups_close(stop: Callable[[], None]) -> None:
    """Calls `stop` at the exit, when no call is left, and before the interpreter ends."""
    Finalize(None, stop, exitpriority=-3)
