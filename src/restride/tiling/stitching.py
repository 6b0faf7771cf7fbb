"""The loop: read a batch, run the function, merge each tile, and write the blocks that no later tile reaches."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array
from restride._support.trees import leaves_of
from restride.runtime import current_settings
from restride.tiling import files, verifying
from restride.tiling.background import Lane
from restride.tiling.canvas import Canvas
from restride.tiling.digests import digests_of, digests_of_last_tile
from restride.tiling.job import Job, Product, nested_like, outs_for
from restride.tiling.layout import OP
from restride.tiling.model import Model
from restride.tiling.ownership import is_unshared
from restride.tiling.reading import workspace_for
from restride.tiling.resuming import Progress, ProgressFile, Written, no_progress
from restride.tiling.tiles import Batch, Tiles
from restride.tiling.workers import in_order
from restride.tiling.writing import Writer

_OTHER_INPUT = "is from another job, which differs in values of x: the input has changed"


class _Results(NamedTuple):
    """What became of a batch. `digests` are those of its input, where progress is recorded."""

    numbers: Array
    arrays: list[Any]
    digests: list[list[str]]


class Stitcher:
    """One run of a job on the arrays `xs`. With `in_place`, an array of `out` is one of them.

    `cleanup` ends its threads and closes its temporary files.
    """

    def __init__(self, job: Job, xs: Sequence[Any], out: Any, in_place: bool, cleanup: ExitStack) -> None:
        self._xs, self._out, self._in_place, self._cleanup = xs, out, in_place, cleanup
        self._tiles = tiles = Tiles(job, xs, cleanup)
        self._outs = [array for array in leaves_of(out) if array is not None]
        self._workspace = workspace_for(tiles.arrays)
        self.model = Model(job, [reader.workspace for reader in tiles.readers], self._workspace)
        lock = threading.Lock() if any(map(files.uses_hdf5, self._outs)) else nullcontext()
        may_use_threads = not in_place and current_settings().threads != 1
        reads_ahead = self._workspace.is_numpy and any(reader.waits_for_storage for reader in tiles.readers)
        self._reading = Lane(lock, may_use_threads and reads_ahead, cleanup)
        self._writing = Lane(lock, may_use_threads, cleanup)
        self._file: ProgressFile | None = None
        self._progress = no_progress(job, len(self._outs))
        """What is known to be in `out`."""
        self._latest = self._progress
        """What will be, once the writes that wait are done."""
        self._read = self._progress.read
        self._next = 0
        self._rows: list[int] = []
        self._nesting: Any = None
        self.products: Mapping[int, Product] = {}
        self.writers: list[Writer] = []
        self._canvases: list[Canvas] = []
        self._slots: list[int | None] = []
        """For each result, the position of its array in `_outs`."""

    @property
    def job(self) -> Job:
        """With the last tiles where the function's scale needs them, once it has run."""
        return self._tiles.job

    def resume(self, path: Any, verify: bool) -> None:
        """Go on from the progress file at `path`, if there is one, and keep it up to date."""
        tiles = self._tiles
        self._file = file = ProgressFile(path, self.job, self._xs, self._outs)
        self._progress = self._latest = progress = file.load()
        self._next, self._read = progress.tile, progress.read
        tiles.job = self.job.on_grain(progress.grain)
        if (record := file.version_1) is not None:
            if verify and digests_of_last_tile(tiles) != record["job"]["values of x"]:
                raise file.refusal(_OTHER_INPUT)
            row = math.prod(tiles.counts[1:])
            self._read, ranges = verifying.read_again(tiles, min(progress.tile + row, tiles.total))
            if verify:
                self._check_results(file, ranges)
        elif verify and any(written.rows for written in progress.outputs):
            read, ranges = verifying.read_again(tiles, progress.read.tiles)
            if read != progress.read:
                numbers = [str(n) for n, (a, b) in enumerate(zip(read.digests, progress.read.digests)) if a != b]
                which = f", in its array number {' and '.join(numbers)}" if len(self._xs) > 1 else ""
                raise file.refusal(f"{_OTHER_INPUT} under the finished part{which}")
            self._check_results(file, ranges)

    def _check_results(self, file: ProgressFile, ranges: dict[int, float]) -> None:
        tiles, progress = self._tiles, self._progress
        if ranges:
            self.model(tiles.read(tiles.batch_of(0)))
        else:
            self.probe()
        results = []
        for product, slot in zip(self._products(), self._slots_of(outs_for(self._out, self.model.nesting))):
            assert slot is not None
            results.append(verifying.Finished(product, self._outs[slot], progress.outputs[slot].rows))
        if (found := verifying.difference(tiles, self.model, self._workspace, results, ranges)) is not None:
            culprit = "function fn" if self.job.finish is None else "function fn or finish"
            hint = "If it is random on purpose, pass verify=False"
            raise file.refusal(f"is from another job, whose {culprit} gave other results: {found}. {hint}")

    def probe(self) -> list[Product]:
        """From the function's results for a tile of zeros."""
        with np.errstate(all="ignore"):
            self.model(self._tiles.zeros())
        return self._products()

    def _products(self) -> list[Product]:
        self._tiles.job = self.job.on_grain(self.job.grain(self.model.forms))
        return self.job.products(self.model.nesting, self.model.forms)

    def run(self, advance: Callable[[int], Any] | None = None, products: Mapping[int, Product] | None = None) -> Any:
        """Gives the results. `advance` counts tiles. Given `products`, only the results with those numbers are made."""
        if self._file is not None and self._next == self._tiles.total:
            return self._out
        if products is not None:
            self._open(list(products), products, [None] * len(products))
        try:
            self._sweep(advance or (lambda _: None))
            self._writing.wait()
        except BaseException as error:
            with suppress(Exception):  # the first error is the one to report
                self._writing.wait()
            if self._outs and self._canvases:
                error.add_note(self._where_it_stopped())
            raise
        return nested_like(self._nesting, [canvas.result() for canvas in self._canvases])

    def _sweep(self, advance: Callable[[int], Any]) -> None:
        tiles = self._tiles
        batches = tiles.batches(self._next, tiles.total)
        first = next(batches, None)
        advance(tiles.running_before(tiles.total if first is None else first.item(0)))
        if first is not None:
            self._merge(self._first_results(first), advance)
        elif not self._canvases:
            self._open_for(self.probe())
        read = self._reading.ahead(self._fetch, batches, tiles.tile_bytes * self.job.batch_size)
        for results in in_order(self._compute, read, self.job.workers, self._cleanup):
            self._merge(results, advance)
        self._skip_to(tiles.total)

    def _first_results(self, numbers: Array) -> _Results:
        """They show the function's scale. If that moves a tile of this very batch, it runs again."""
        starts, results = self._tiles.starts(numbers), self._compute(self._fetch(numbers))
        if not self._canvases:
            self._open_for(self._products())
        is_moved = not np.array_equal(starts, self._tiles.starts(numbers))
        return self._compute(self._fetch(numbers)) if is_moved else results

    def _fetch(self, numbers: Array) -> tuple[Batch, list[list[str]]]:
        batch = self._tiles.read(numbers)
        return batch, [] if self._file is None else digests_of(self._tiles, batch)

    def _compute(self, fetched: tuple[Batch, list[list[str]]]) -> _Results:
        batch, digests = fetched
        return _Results(batch.numbers, self.model(batch), digests)

    def _merge(self, results: _Results, advance: Callable[[int], Any]) -> None:
        numbers, arrays, digests = results
        # Before a tile is sliced from them, which would count as another holder.
        are_ours = [canvas.may_wait and is_unshared(arrays, at) for canvas, at in zip(self._canvases, self.products)]
        for position, number in enumerate(numbers.tolist()):
            self._skip_to(number)
            if digests:
                self._read = self._read.extended(number, digests[position])
            if number == self._next:
                lasting = are_ours if position + 1 == len(numbers) else [True] * len(are_ours)
                self._add([arrays[kept][position] for kept in self.products], lasting)
        arrays.clear()  # or they would be held while the function makes the next ones
        advance(len(numbers))

    def _open_for(self, products: Sequence[Product]) -> None:
        nesting = self.model.nesting
        self._open(nesting, dict(enumerate(products)), outs_for(self._out, nesting))

    def _slots_of(self, outs: Sequence[Any]) -> list[int | None]:
        slots = {id(out): slot for slot, out in enumerate(self._outs)}
        if self._file is not None and any(out is None for out in outs):
            raise ValueError(f"{OP}: resume needs an array in out= for each result")
        return [slots.get(id(out)) for out in outs]

    def _open(self, nesting: Any, products: Mapping[int, Product], outs: Sequence[Any]) -> None:
        self._nesting, self.products, self._slots = nesting, products, self._slots_of(outs)
        self._rows = [0 if slot is None else self._progress.outputs[slot].rows for slot in self._slots]
        self.writers = [Writer(self._workspace, *pair, self._writing) for pair in zip(products.values(), outs)]
        self._canvases = [
            Canvas(self._workspace, product, writer, rows, self._in_place, self._cleanup)
            for product, writer, rows in zip(products.values(), self.writers, self._rows)
        ]

    def _skip_to(self, number: int) -> None:
        while self._next < number:
            self._add([None] * len(self._canvases), [False] * len(self._canvases))

    def _add(self, tiles: Sequence[Any], lasting: Sequence[bool]) -> None:
        index = self._tiles.index(self._next)
        for canvas, tile, lasts in zip(self._canvases, tiles, lasting):
            canvas.add(index, tile, lasts)
        self._next += 1
        if self._outs and self._next % math.prod(self._tiles.counts[1:]) == 0:
            self._end_row(index[0])

    def _end_row(self, row: int) -> None:
        """After the last tile with that number on the first tiled axis."""
        firsts, counts = [canvas.blocks[0] for canvas in self._canvases], self._tiles.counts
        rows = [canvas.complete_after(row) for canvas in self._canvases]
        is_last = row + 1 == counts[0]
        if rows == self._rows and not is_last:
            return
        self._rows = rows
        needed = [int(np.searchsorted(blocks.places.high, done, "right")) for blocks, done in zip(firsts, rows)]
        outputs = list(self._latest.outputs)
        for slot, done, writer in zip(self._slots, rows, self.writers):
            if slot is not None:
                outputs[slot] = Written(done, writer.latest or outputs[slot].block)
        tile = (row + 1 if is_last else min(*needed, row + 1)) * math.prod(counts[1:])
        self._latest = Progress(tile, outputs, self._read, self.job.grain(self.model.forms))
        self._writing.behind(functools.partial(self._record, self._latest), 0)

    def _record(self, progress: Progress) -> None:
        if self._file is not None:
            self._file.save(progress)
        self._progress = progress

    def _where_it_stopped(self) -> str:
        rows = " and ".join(str(written.rows) for written in self._progress.outputs)
        hint = "" if self._file is None else "; the same call goes on from there"
        return f"{OP}: stopped with out= complete before position {rows} on the first tiled axis{hint}"
