"""The handle of a call that is under way, and the thread that completes its future."""

import itertools
import os
import threading
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from _distworld import Call, Completions
from torch import Tensor

from ._exit import after_groups_close


class Work(dist.Work):
    """With no `call`, it stands for one that was over when it returned."""

    def __init__(self, call: Call | None) -> None:
        super().__init__()
        self._call = call
        self._future: Future | None = None
        # The copy of a strided tensor must go back even if nobody waits.
        if call is not None and call.has_copies:
            self._watch()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._call is not None:
            self._call.wait(timeout)
        if self._future is not None:
            self._future.complete()
        return True

    def is_completed(self) -> bool:
        return self._call is None or self._call.is_over()

    def exception(self) -> Any:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return [] if self._call is None else self._call.outputs()

    def source_rank(self) -> int:
        if self._call is None:
            raise RuntimeError("only a receive has a source")
        return self._call.source()

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        call = self._call
        if torch._C._current_graph_task_id() < 0 or call is None or not call.is_collective:
            return self._watch()
        # In a backward pass the caller is DDP, which waits in C++ once the pass is over. Ctrl-C cannot end
        # that wait, so this one comes first. And C++ sees an error only in a future that `then` has made.
        future = self._watch()
        torch.autograd.Variable._execution_engine.queue_callback(self.synchronize)
        return future.then(torch.Future.value)

    def _watch(self) -> "Future":
        if self._future is None:
            self._future = Future(self._call)
        return self._future


DONE = Work(None)


class Future(torch.futures.Future[list[Tensor]]):
    """Whoever first sees the call end completes it: a thread that waits, or the `_Completer`."""

    def __init__(self, call: Call | None) -> None:
        super().__init__()
        self._call = call
        self._lock = threading.RLock()
        if call is None or call.is_over():
            self.complete()
        else:
            _Completer.for_this_thread().watch(self, call)

    def wait(self) -> list[Tensor]:
        # PyTorch's own wait ignores Ctrl-C, so it begins only when the call is over.
        if self._call is not None:
            self._call.wait(None)
        self.complete()
        return super().wait()

    def complete(self) -> None:
        if self.done():
            return
        with self._lock:
            if self.done():
                return
            try:
                outputs = [] if self._call is None else self._call.outputs()
            except RuntimeError as error:
                # Its traceback has this future, and Python cannot free a cycle that passes through C++.
                self.set_exception(error.with_traceback(None))  # type: ignore[arg-type]
            else:
                self.set_result(outputs)


class _Completer:
    """A thread that completes futures, and so runs their callbacks, as their calls end."""

    _started: ClassVar[dict[tuple[int, bool], "_Completer"]] = {}

    @classmethod
    def for_this_thread(cls) -> "_Completer":
        """A callback may wait for a future of its own, so a second thread completes those of the first."""
        first = cls._started.get((os.getpid(), False))
        key = (os.getpid(), first is not None and first._thread is threading.current_thread())
        if key not in cls._started:
            # Threads that race here get one each, which does no harm.
            cls._started[key] = cls()
        return cls._started[key]

    def __init__(self) -> None:
        self._completions = Completions()
        self._keys = itertools.count()
        self._futures: dict[int, Future] = {}
        self._thread = threading.Thread(target=self._run, name="distworld-futures", daemon=True)
        self._thread.start()
        after_groups_close(self._stop)

    def watch(self, future: Future, call: Call) -> None:
        key = next(self._keys)
        self._futures[key] = future
        self._completions.watch(call, key)

    def _run(self) -> None:
        while (key := self._completions.next()) is not None:
            self._futures.pop(key).complete()

    def _stop(self) -> None:
        self._completions.stop()
        self._thread.join()
