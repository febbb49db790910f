"""Runs PyTorch's own `distributed_test`, from the installed package, on 3 ranks.

usage: upstream.py BACKEND [NAME...]

Its decorators choose cases by the backend's name when the module is imported. So it is imported as for
Gloo, which selects all that Gloo runs, and the name is changed afterwards.
"""

import multiprocessing
import os
import sys
import unittest

BACKEND = sys.argv.pop(1)
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", OMP_NUM_THREADS="1")

import distworld  # noqa: E402, F401
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402

skip_if, new_group = common_utils.skip_but_pass_in_sandcastle_if, dist.new_group

# Two more gates are lifted. The cases on subgroups ask for 8 ranks but need 3, and we have the all-to-all
# that they expect only of MPI.
common_distributed.skip_if_small_worldsize = lambda test: test
common_utils.skip_but_pass_in_sandcastle_if = lambda is_skipped, why: skip_if(
    is_skipped and not why.startswith("Only MPI"), why
)

from torch.testing._internal.distributed import distributed_test  # noqa: E402


class AlsoGloo(str):
    """A backend's name that takes the branches which the cases have for Gloo."""

    def __eq__(self, other):
        return other in ("gloo", str(self))

    __hash__ = str.__hash__


def new_group_of_ours(*arguments, backend=None, **named):
    """Some cases ask for a group of Gloo's by name."""
    return new_group(*arguments, backend=BACKEND if backend == "gloo" else backend, **named)


os.environ["BACKEND"], distributed_test.BACKEND = BACKEND, AlsoGloo(BACKEND)
dist.new_group = new_group_of_ours
for feature in ["ddp", "subgroup", "plugin"]:
    common_distributed.DistTestCases.backend_feature[feature].add(BACKEND)

# The cases that Gloo passes and we do not, by how their names begin.
EXPECTED_FAILURES = {
    "test_sparse_all_reduce": "sparse tensors are refused",
    "test_monitored_barrier": "it expects Gloo's own words; and 2.13 allows the call only for Gloo",
}


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Forked ranks need not import PyTorch again, which takes longer than most cases.
        self._start_processes(multiprocessing.get_context("fork").Process)


def main():
    names = sys.argv[1:] or unittest.TestLoader().getTestCaseNames(Cases)
    counts, surprises = {}, []
    for name in names:
        result = unittest.TestResult()
        unittest.TestSuite([Cases(name)]).run(result)
        reasons = [why for start, why in EXPECTED_FAILURES.items() if name.startswith(start)]
        if result.skipped:
            outcome, detail = "skipped", result.skipped[0][1]
        elif result.wasSuccessful():
            outcome, detail = "passed", ""
        elif reasons and BACKEND != "gloo":
            outcome, detail = "failed as expected", reasons[0]
        else:
            outcome, detail = "FAILED", (result.errors + result.failures)[0][1]
            surprises.append(name)
        counts[outcome] = counts.get(outcome, 0) + 1
        print(f"{name}: {outcome} {detail}", flush=True)
    print(counts)
    sys.exit(f"failed: {surprises}" if surprises else 0)


if __name__ == "__main__":
    main()
