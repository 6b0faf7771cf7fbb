"""What the planner knows of the machine that runs a halo group. Work is counted as in `sizing`."""

import math
from typing import NamedTuple

from restride.plan.boxes import MAX_BUFFERS


class Machine(NamedTuple):
    """A *worker* takes one strip at a time: a thread on the host, and a group of threads on a device."""

    workers: int
    near_bytes: int
    most_bytes: int
    """What a worker should hold at a time, and what it may, both as estimated before a group is cut."""
    least_run_bytes: int
    """Memory is slow where it is read in shorter runs."""
    run_start_bytes: int
    """That could be computed in the time that it takes to begin a run."""
    call_work: int
    """To begin one stage of one strip."""
    most_cut_axes: int
    overhead: float = 0.0
    """The share of its work that a stage gains by running in strips."""
    most_repetition: float = math.inf
    """How many times a cell may be computed, on average."""
    kernel: "KernelLimits | None" = None
    """Where a whole group is one kernel. That has only write stages, which neither pick elements nor transpose."""


class KernelLimits(NamedTuple):
    """`expressions` and their `steps` bound the time to compile."""

    workspace_bytes: int
    arrays: int
    expressions: int
    steps: int


# The cache of a core, and its share of the last level.
HOST = Machine(
    workers=1,
    near_bytes=448 << 10,
    most_bytes=6 << 20,
    least_run_bytes=1024,
    run_start_bytes=256,
    call_work=16_000,
    most_cut_axes=2,
)
# Estimated from counts of instructions, not measured. OpenCL promises 32 kB of shared memory.
DEVICE = Machine(
    workers=128,
    near_bytes=26 << 10,
    most_bytes=26 << 10,
    least_run_bytes=128,
    run_start_bytes=16,
    call_work=32_000,
    most_cut_axes=4,
    overhead=0.25,
    most_repetition=1.5,
    kernel=KernelLimits(workspace_bytes=32 << 10, arrays=MAX_BUFFERS, expressions=24, steps=1024),
)
