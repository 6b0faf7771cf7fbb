"""The cost model of a halo group, and the shape of its strips.

A small strip stays in a nearer cache. A large one recomputes less of its neighbours' cells, and makes fewer calls.
Costs count *work*: one step of an expression on one byte.
"""

import math
from typing import NamedTuple

from restride._support.layout import ceil_div
from restride.plan.halos.machines import Machine

_FAR_WORK = 2  # for each byte of a temporary that passes through the last level
_IN_CACHE_UP_TO = 24 << 20
_PASS_WORK_IN_CACHE, _PASS_WORK = 8, 24  # for each byte of a temporary that is stored whole
_STRIPS_PER_WORKER = 6
_SOURCE_HALO = 2  # cells; the first stage's reads widen a rim, and are in no member's halo
_ALIGNMENT = 8  # cells, so that the strips of a row are made of whole vectors


class Axis(NamedTuple):
    """One axis of a group. The halos are the cells that a strip needs beyond its own, on both sides together."""

    extent: int
    widest_halo: float
    mean_halo: float
    least_stride: int


class Load(NamedTuple):
    """What a group would cost as one strip.

    Of its bytes, `held` must stay in cache at one time, `streamed` only go through that, and `passed` are all that its
    stages hand to one another.
    """

    work: int
    held: int
    streamed: int
    passed: int
    boxes: int
    rims: int
    """The work of setting aside all that it overwrites."""


class Sizing(NamedTuple):
    """`sizes` has a strip's extent on each axis that is cut. `cost` is the work beyond the stages' own."""

    sizes: dict[int, int]
    cost: float


def pass_work(size: int, plan_bytes: int) -> int:
    """What it costs to store a temporary whole."""
    return size * (_PASS_WORK_IN_CACHE if plan_bytes <= _IN_CACHE_UP_TO else _PASS_WORK)


def best_sizing(axes: dict[int, Axis], load: Load, machine: Machine) -> Sizing | None:
    """Strips are halved again and again, along the axis where that recomputes least. None if they cannot fit."""
    sizes: dict[int, int] = {}
    best, workers = None, machine.workers
    while options := [{**sizes, at: half} for at, axis in axes.items() if (half := _halved(at, axis, sizes, machine))]:
        sizes = min(options, key=lambda each: round(_repetition(axes, each) * (1 + _starts(axes, each, machine)), 2))
        share = math.prod([min((size + axes[at].widest_halo) / axes[at].extent, 1) for at, size in sizes.items()])
        held = (load.held + load.streamed) * share
        strips = math.prod([ceil_div(axes[name].extent, size) for name, size in sizes.items()])
        repetition = _repetition(axes, sizes)
        idle = min((-strips % workers + workers / 4) / strips, 1.0) * (
            workers > 1 and strips < workers * _STRIPS_PER_WORKER
        )
        slowness = 1 + idle + _starts(axes, sizes, machine) + machine.overhead
        cost = load.work * (repetition * slowness - 1) + strips * load.boxes * machine.call_work
        cost += load.passed * repetition * _FAR_WORK * (1 - min(machine.near_bytes / held, 1.0)) if held else 0
        inside = math.prod([max(1 - (axes[at].widest_halo + _SOURCE_HALO) / size, 0) for at, size in sizes.items()])
        cost += load.rims * (1 - inside)
        fits = load.held * share <= machine.most_bytes and repetition <= machine.most_repetition
        if fits and (best is None or cost < best.cost):
            best = Sizing(sizes, cost)
        if held <= machine.near_bytes and not idle:
            break
    return best


def _halved(name: int, axis: Axis, sizes: dict[int, int], machine: Machine) -> int | None:
    size = sizes.get(name, axis.extent)
    if size < 2 or (name not in sizes and len(sizes) == machine.most_cut_axes):
        return None
    half = ceil_div(axis.extent, ceil_div(axis.extent, ceil_div(size, 2)))
    half += -half % _ALIGNMENT * (half > 4 * _ALIGNMENT)
    return half if half * axis.least_stride >= machine.least_run_bytes else None


def _starts(axes: dict[int, Axis], sizes: dict[int, int], machine: Machine) -> float:
    """The share of the work that beginning each run of memory adds."""
    return machine.run_start_bytes / min([size * axes[name].least_stride for name, size in sizes.items()])


def _repetition(axes: dict[int, Axis], sizes: dict[int, int]) -> float:
    """How many times a cell is computed. The array's own edges have no halo."""
    return math.prod([1 + axes[at].mean_halo * (1 / size - 1 / axes[at].extent) for at, size in sizes.items()])
