"""A torch.distributed backend for CPU tensors.

import distworld
torch.distributed.init_process_group("distworld")
"""

import torch.distributed as dist

from ._dynamo import hide_from_dynamo
from ._group import NAME, ProcessGroup, create
from ._work import Future, Work

__all__ = ["register"]


def register() -> None:
    """Makes the backend `distworld` known to PyTorch.

    Importing this package does that, and so does PyTorch 2.14 when it meets the name.
    """
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])


hide_from_dynamo(ProcessGroup, Work, Future)
register()
