"""The native half of the package `distworld`. Nothing here is for programs to use."""

from ._distworld import Call, Completions, Group, main

__all__ = ["Call", "Completions", "Group", "main"]
