"""The process group that PyTorch calls. It passes each call on to the native module.

It is a `ProcessGroup` and no `Backend`, since PyTorch 2.13 lets Python subclass only the former, and 2.14
hides the source of a `Backend`'s receive. Calls from Python also skip the dispatcher this way.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from _distworld import Group
from torch import Tensor
from torch._C._distributed_c10d import _DistributedBackendOptions

from ._exit import close_at_exit
from ._work import DONE, Work

NAME = "distworld"

Collective = Callable[..., dist.Work]


def create(options: _DistributedBackendOptions, _backend_options: object) -> "ProcessGroup":
    """Forms a group. Only its members call this."""
    rank, size, world = options.group_rank, options.group_size, dist.group.WORLD
    if isinstance(world, ProcessGroup):
        ranks = options.global_ranks_in_group
        return ProcessGroup(world._native.subgroup(ranks, options.timeout), rank, size)
    return ProcessGroup(Group.join(options.store, rank, size, options.timeout), rank, size)


def _in_place(name: str) -> Collective:
    def start(self: "ProcessGroup", tensors: Any, *options: Any, **named: Any) -> dist.Work:
        call = self._native.collective(name, tensors, (), options, named)
        return DONE if call is None else Work(call)

    return start


def _out_of_place(name: str) -> Collective:
    def start(self: "ProcessGroup", outputs: Any, inputs: Any, *options: Any, **named: Any) -> dist.Work:
        call = self._native.collective(name, outputs, inputs, options, named)
        return DONE if call is None else Work(call)

    return start


class ProcessGroup(dist.ProcessGroup):
    """One of PyTorch's groups. A method that has two names has one for each version or caller."""

    supports_coalescing = supports_splitting = False

    def __init__(self, native: Group, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._native = native
        self._name = self._description = ""
        self._close = close_at_exit(self, native.close)

    allreduce = allreduce_coalesced = _in_place("all_reduce")
    reduce = _in_place("reduce")
    broadcast = _in_place("broadcast")
    allgather = _out_of_place("all_gather")
    allgather_coalesced = _out_of_place("all_gather_coalesced")
    all_gather_single = _allgather_base = _out_of_place("all_gather_single")
    all_gather_single_coalesced = allgather_into_tensor_coalesced = all_gather_single
    gather = _out_of_place("gather")
    gather_single = gather_into_tensor = _out_of_place("gather_single")
    scatter = _out_of_place("scatter")
    reduce_scatter = _out_of_place("reduce_scatter")
    reduce_scatter_single = _reduce_scatter_base = _out_of_place("reduce_scatter_single")
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall = _out_of_place("all_to_all")

    def all_to_all_single(  # type: ignore[override]
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *options: Any,
        **named: Any,
    ) -> dist.Work:
        options = (output_split_sizes, input_split_sizes, *options)
        call = self._native.collective("all_to_all_single", output, input, options, named)
        return DONE if call is None else Work(call)

    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def barrier(self, *options: Any, **named: Any) -> dist.Work:
        call = self._native.collective("barrier", (), (), options, named)
        return DONE if call is None else Work(call)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier that times out names all the ranks that are missing."""
        # Everywhere else, a timeout of zero means none.
        self.barrier(None if timeout is None else max(timeout, timedelta(microseconds=1))).wait()

    def send(self, tensors: Sequence[Tensor], dstRank: int, tag: int) -> dist.Work:
        return Work(self._native.send(tensors, dstRank, tag))

    def recv(self, tensors: Sequence[Tensor], srcRank: int, tag: int) -> dist.Work:
        return Work(self._native.recv(tensors, srcRank, tag))

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> dist.Work:
        return Work(self._native.recv(tensors, None, tag))

    recvAnysource = recv_anysource

    def set_timeout(self, timeout: timedelta) -> None:
        self._native.set_timeout(timeout)

    def abort(self) -> None:
        self._native.abort()
        self._close()

    def shutdown(self) -> None:
        self._close()

    # PyTorch keeps what follows in a group's `Backend`, and this group has none.

    def getBackendName(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"the backend {NAME} serves the CPU, and not {device}")
        return self

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    def getGroupName(self) -> Any:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
