"""Keeps `torch.compile` from tracing this package.

Inside a compiled function it traces every Python frame that runs, including those that DDP's C++ calls.
The public `torch.compiler.disable` would import the compiler, which takes seconds, and slow each call.
"""

from types import FunctionType

from torch._C._dynamo import eval_frame


def hide_from_dynamo(*classes: type) -> None:
    """Makes the compiler skip the methods of `classes`, and all that they call."""
    skip = eval_frame._FrameAction.SKIP
    for method in (member for it in classes for member in vars(it).values()):
        if isinstance(method, FunctionType):
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(method.__code__, strategy)
