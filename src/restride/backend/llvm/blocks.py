"""The shape of a block: the part of a group that one thread finishes while it is in cache."""

import math
from collections.abc import Sequence

from restride._support.layout import ceil_div
from restride._support.symbolic import example, greatest, is_symbolic, least
from restride.backend.groups import Group
from restride.backend.llvm.target import LINE
from restride.backend.llvm.tiles import Tile
from restride.backend.llvm.tuning import Tuning
from restride.plan.boxes import hardest_read

_LONG_SOURCE_RUN = 4 * LINE  # a block that reads this far at a stretch needs no other order
_FULL_RUN_ITEMSIZE = 4  # narrower elements take shorter source runs, of as many elements
_MOST_EXTRA_BLOCKS = 8  # by which a loop's count of blocks may differ from the wanted one, either way
_WASTE_STEPS = 64  # waste is compared in such parts of a loop, so that among near equals the wanted size wins


class BlockShape:
    """How many indices of each shared loop one block takes, and the order in which blocks are walked."""

    def __init__(self, group: Group, tiles: list[Tile], tuning: Tuning) -> None:
        lead = group.boxes[0]
        self._group, self._lead, self._tuning = group, lead, tuning
        self._grain = [1] * group.shared  # the least that holds every tile
        for tile in tiles:
            for loop, size in zip(tile.loops, tile.kernel.extents):
                if loop is not None and loop < group.shared:
                    self._grain[loop] = max(self._grain[loop], size)
        position = hardest_read(lead)
        self._source = [abs(stride) for stride in lead.reads[position].strides]
        self._itemsize = lead.read_dtypes[position].itemsize
        self._by_source = sorted(
            (loop for loop, stride in enumerate(self._source) if stride), key=self._source.__getitem__
        )
        self.order = list(reversed(range(group.shared)))

    def choose(self, size: int) -> list[int]:
        """A block of about `size` bytes, or a larger one where the box transposes."""
        straight = self._filled(list(self._grain), size)
        source_run = self._tuning.source_run * min(self._itemsize, _FULL_RUN_ITEMSIZE) // _FULL_RUN_ITEMSIZE
        reaches = self._source_run(straight)
        could_reach = self._source_run(self._along_source(list(self._grain), source_run))
        if reaches >= min(_LONG_SOURCE_RUN, could_reach):
            return self._balanced(straight)
        # The destination's order skips about in the source, so the block must reach some way along both.
        self.order.sort(key=lambda loop: self._source[loop] or math.inf)
        for shrink in (1, 2, 4):
            transposing = self._along_source(list(self._grain), source_run // shrink)
            block = self._balanced(
                self._filled(self._along_dest(transposing, self._tuning.transposed_run // shrink), size)
            )
            if math.prod(block) * self._group.cell_bytes <= self._tuning.largest_block:
                break
        return block

    def following_source(self, size: int) -> list[int]:
        """A block for stores that stream whole lines. They need no locality, so the source alone decides."""
        self.order.sort(key=lambda loop: self._source[loop] or math.inf)
        return self._balanced(self._filled(list(self._grain), size, self.order))

    def _grow(self, block: list[int], loop: int, wanted: int) -> bool:
        """Take at least `wanted` indices of a loop. True if that is all of it."""
        if loop >= self._group.shared:
            return True
        extent = self._lead.extents[loop]
        block[loop] = extent if max(block[loop], wanted) >= extent else greatest(block[loop], wanted)
        return block[loop] == extent

    def _filled(self, block: list[int], size: int, order: Sequence[int] = ()) -> list[int]:
        for loop in order or reversed(range(len(block))):
            if not self._grow(block, loop, size * block[loop] // (math.prod(block) * self._group.cell_bytes)):
                break
        return block

    def _along_dest(self, block: list[int], run: int) -> list[int]:
        for loop in reversed(range(len(block))):
            if not self._grow(block, loop, ceil_div(run, self._lead.dest.strides[loop])):
                break
        return block

    def _along_source(self, block: list[int], run: int) -> list[int]:
        for loop in self._by_source:
            if not self._grow(block, loop, ceil_div(run, self._source[loop])):
                break
        return block

    def _source_run(self, block: list[int]) -> int:
        """How far a block reads on without skipping a line."""
        extents, run = (*block, *self._lead.extents[len(block) :]), self._itemsize
        for loop in self._by_source:
            if self._source[loop] > run + LINE:
                break
            run += self._source[loop] * (extents[loop] - 1)
        return run

    def _balanced(self, block: list[int]) -> list[int]:
        return [self._least_wasteful(loop, wanted) for loop, wanted in enumerate(block)]

    def _least_wasteful(self, loop: int, wanted: int) -> int:
        """A size near the wanted one that wastes little, since the last block is moved back over the one before."""
        extent, grain = self._lead.extents[loop], self._grain[loop]
        count = max(round(example(extent) / example(wanted)), 1)
        if is_symbolic(extent):  # the best count for the example says nothing about other extents
            count = count if count == 1 else greatest((2 * extent + wanted) // (2 * wanted), 1)
            return extent if count == 1 else least(ceil_div(ceil_div(extent, count), grain) * grain, extent)
        fewest = max(count * 2 // 3, count - _MOST_EXTRA_BLOCKS, 1)
        most = min(count * 4 // 3, count + _MOST_EXTRA_BLOCKS)
        counts = sorted(range(fewest, most + 1), key=lambda n: abs(n - count))
        sizes = [min(ceil_div(ceil_div(extent, n), grain) * grain, extent) for n in counts]
        return min(sizes, key=lambda size: -extent % size * _WASTE_STEPS // extent)
