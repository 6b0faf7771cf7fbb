"""The walk over a scan stage. Vectors and threads lie across the *lanes*, which are the loops that are not scanned."""

import itertools
import math

from restride._support.layout import ceil_div
from restride._support.symbolic import example
from restride.backend.llvm import records
from restride.backend.llvm.shuffles import LANE_BYTES, floor_power_of_two
from restride.backend.llvm.table import Table, minor_expressions
from restride.backend.llvm.target import LINE, Target
from restride.backend.llvm.tiles import Tile, scanning_tile
from restride.backend.llvm.tuning import Tuning
from restride.backend.lowering.scans import LoweredScan, lower_scan
from restride.plan.boxes import section
from restride.plan.model import Box, Plan, ScanStage

_FEW_CHANNELS = 4  # so many lanes inside the scanned loop are unrolled; more are worth a vector
_SHORT_SCAN = 4  # fewer terms do not fill a transposed square
_ROWS = 8  # side by side: enough to hide the latency of an addition, and few enough streams for the cache
_MAX_COMPUTED = 2048  # steps times vectors in a tile, which bounds the time to compile it
_TASKS_PER_THREAD = 4
_ROW_PREFETCH = 4 * LINE  # for each of the rows that are read side by side


def scanning_tables(plan: Plan, stage: ScanStage, target: Target, tuning: Tuning, threads: int) -> list[Table]:
    """Tables to run one after another, since a box may begin with the totals that an earlier one has left."""
    lowered = [lower_scan(box, stage.totals, native_half=target.native_half) for box in stage.boxes]
    minor, tables = minor_expressions(plan, [scan.box for scan in lowered]), []
    for scan, end in zip(lowered, stage.ends):
        tables.append(table := Table(1))
        table.minor, tile = minor, _tile(scan, target.vector_bytes)
        for part in _shares(scan.box, tile, tuning, threads):
            table.add_task(_call(table, part, tile, end, tuning), [], 1)
    return [table.finish() for table in tables]


def _tile(scan: LoweredScan, vector_bytes: int) -> Tile:
    """Where lanes lie side by side in the destination, a vector holds those. Elsewhere several rows are transposed."""
    box, dest = scan.box, scan.box.dest.strides
    lanes, size = list(range(1, len(box.extents))), box.read_dtypes[scan.totals[0]].itemsize
    looked_up = {loop for table in box.tables for loop, stride in enumerate(table.strides) if stride}

    def held(loop: int | None, most: int) -> int:
        return 1 if loop is None or loop in looked_up else floor_power_of_two(min(most, box.extents[loop]))

    def longest(loops: list[int]) -> int | None:
        """The innermost loop that fills a tile."""
        return max(reversed(loops), key=lambda loop: held(loop, _ROWS), default=None)

    channels = []
    if lanes and box.extents[-1] <= _FEW_CHANNELS and abs(dest[0]) == box.extents[-1] * dest[-1] and not looked_up:
        channels.append(lanes.pop())
    elif lanes and (dest[-1] < abs(dest[0]) or box.extents[0] < _SHORT_SCAN):
        widest, inner = max(step.dtype.itemsize for step in box.expression), longest(lanes)
        return scanning_tile(box, (inner, 0), (held(inner, LINE // widest), 1), (1, *scan.totals), vector_bytes)
    side, rows = max(min(vector_bytes // size, _ROWS), LANE_BYTES // size), longest(lanes)
    length, height = held(0, side if channels else max(side, _ROWS)), held(rows, side)
    extents = [box.extents[loop] for loop in channels]
    while height > 1 and len(box.expression) * height * math.prod(extents) > _MAX_COMPUTED:
        height //= 2
    return scanning_tile(box, (0, rows, *channels), (length, height, *extents), (0, *scan.totals), vector_bytes)


def _shares(box: Box, tile: Tile, tuning: Tuning, threads: int) -> list[Box]:
    """Sections of one loop of lanes, which threads claim. Lanes that lie side by side are cut as little as possible."""
    grains = dict.fromkeys(range(1, len(box.extents)), 1) | dict(zip(tile.loops, tile.kernel.extents))
    units = {loop: example(box.extents[loop]) // grains[loop] for loop in range(1, len(box.extents))}
    wanted = min(threads * _TASKS_PER_THREAD, math.prod(map(example, box.extents)) // tuning.reduce_block)
    loops = [loop for loop in units if loop not in tile.loops[2:]]
    if threads == 1 or wanted < 2 or not loops:
        return [box]
    loop = max(loops, key=lambda loop: min(units[loop], wanted) if loop != tile.loops[0] else min(units[loop], threads))
    count = min(units[loop], wanted, threads if loop == tile.loops[0] else wanted)
    whole = box.extents[loop] // grains[loop]
    if whole < count:  # the guard that keeps a tile in each section, for other sizes too
        return [box]
    edges = [*[whole * number // count * grains[loop] for number in range(count)], box.extents[loop]]
    return [section(box, loop, start, stop) for start, stop in itertools.pairwise(edges)]


def _call(table: Table, box: Box, tile: Tile, end: int, tuning: Tuning) -> list[records.Word]:
    """In the place of a distance to prefetch, the totals have that to where they are left."""
    scanned, *totals = tile.kernel.scan
    ahead = []
    for access in box.accesses:
        step = example(access.strides[0])
        run = max(abs(example(access.strides[tile.loops[0] or 0])) * example(box.extents[tile.loops[0] or 0]), LINE)
        terms = ceil_div(2 * tuning.prefetch, run) if scanned else ceil_div(_ROW_PREFETCH, abs(step) or 1)
        ahead.append(access.strides[0] * terms)
    for read in totals:
        ahead[read + 1] = end
    outer = [loop for loop in reversed(range(len(box.extents))) if loop not in tile.loops]
    return table.call(tile, box, outer, [()] * len(box.accesses), ahead)
