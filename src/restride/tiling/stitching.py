"""The loop: read a batch, run the function, merge each tile, and write the blocks that no later tile reaches."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import numpy as np

from restride._support.dtypes import Array
from restride._support.trees import leaves_of, map_leaves
from restride.arrays.stored import release_pages
from restride.runtime import current_settings
from restride.tiling import files
from restride.tiling.background import Lane
from restride.tiling.canvas import Canvas
from restride.tiling.job import Job, Product, nested_like, outs_for
from restride.tiling.layout import OP
from restride.tiling.model import Model
from restride.tiling.reading import Reader, workspace_for
from restride.tiling.resuming import Progress, ProgressFile, Written
from restride.tiling.samples import Sample, sample_of
from restride.tiling.writing import Writer

_RELEASE_EVERY_BYTES = 16 << 20


class Stitcher:
    """One run of a job on the arrays `xs`. With `in_place`, an array of `out` is one of them.

    `cleanup` ends its threads and closes its temporary files.
    """

    def __init__(self, job: Job, xs: Sequence[Any], out: Any, in_place: bool, cleanup: ExitStack) -> None:
        self._job, self._xs, self._out, self._in_place, self._cleanup = job, xs, out, in_place, cleanup
        self._cuts, self._counts = job.cuts(), job.counts
        self._readers = [Reader(x, job.cuts(given.axes), given.fill, cleanup) for x, given in zip(xs, job.inputs)]
        self._arrays = [array for reader in self._readers for array in reader.arrays]
        self._outs = [array for array in leaves_of(out) if array is not None]
        self._workspace = workspace_for(self._arrays)
        self._model = Model(job, [reader.workspace for reader in self._readers], self._workspace)
        lock = threading.Lock() if any(map(files.uses_hdf5, self._outs)) else nullcontext()
        may_use_threads = not in_place and current_settings().threads != 1
        reads_ahead = self._workspace.is_numpy and any(reader.waits_for_storage for reader in self._readers)
        self._reading = Lane(lock, may_use_threads and reads_ahead, cleanup)
        self._writing = Lane(lock, may_use_threads, cleanup)
        self._file: ProgressFile | None = None
        self._progress = Progress(0, [Written(0, None)] * len(self._outs))
        """What is known to be in `out`."""
        self._latest = self._progress
        """What will be, once the writes that wait are done."""
        self._samples: list[Sample] = []
        """Of the first tile that ran in each row that is still needed."""
        self._next = 0
        self._rows: list[int] = []
        self._nesting: Any = None
        self.products: Mapping[int, Product] = {}
        self.writers: list[Writer] = []
        self._canvases: list[Canvas] = []
        self._slots: list[int | None] = []
        """For each result, the position of its array in `_outs`."""

    def resume(self, path: Any) -> None:
        """Go on from the progress file at `path`, if there is one, and keep it up to date."""
        runs = self._job.runs
        last = np.array([math.prod(self._counts) - 1]) if runs is None else np.flatnonzero(runs)[-1:]
        with ExitStack() as cleanup:
            readers = [Reader(x, self._job.cuts(i.axes), i.fill, cleanup) for x, i in zip(self._xs, self._job.inputs)]
            tiles = [reader.read(self._starts(last)) for reader in readers] if len(last) else []
        self._file = ProgressFile(path, self._job, self._xs, tiles, self._outs)
        self._progress = self._latest = self._file.load()
        self._next = self._progress.tile

    def probe(self) -> Any:
        """The function's results for a tile of zeros."""
        with np.errstate(all="ignore"):
            return self._model([reader.zeros() for reader in self._readers], self._starts(np.zeros(1, int)))

    def run(self, advance: Callable[[int], Any] | None = None, products: Mapping[int, Product] | None = None) -> Any:
        """Gives the results. `advance` counts tiles. Given `products`, only the results with those numbers are made."""
        if self._file is not None and self._next == math.prod(self._counts):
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
        tile_bytes, unreleased = sum(reader.tile_bytes for reader in self._readers), 0
        batches = self._reading.ahead(self._read, self._batches(advance), tile_bytes * self._job.batch_size)
        for numbers, (starts, inputs) in batches:
            results = self._model(inputs, starts)
            if not self._canvases:
                self._open_for(results)
            arrays = leaves_of(results)
            for position, number in enumerate(numbers.tolist()):
                if self._file is not None and self._starts_a_row(number):
                    self._take_sample(self._file, numbers, position, arrays)
                self._skip_to(number)
                if number == self._next:
                    self._add([arrays[kept][position] for kept in self.products])
            unreleased += len(numbers) * tile_bytes
            if unreleased >= _RELEASE_EVERY_BYTES:
                unreleased = 0
                for array in self._arrays:
                    release_pages(array)
            del inputs, results, arrays  # or they would be held while the function makes the next ones
            advance(len(numbers))
        if not self._canvases:
            self._open_for(self.probe())
        self._skip_to(math.prod(self._counts))

    def _batches(self, advance: Callable[[int], Any]) -> Iterator[Array]:
        """The numbers of each batch's tiles. A resumed job has the same batches, since bits may depend on them."""
        job = self._job
        running = None if job.runs is None else np.flatnonzero(job.runs)
        finished = self._next if running is None else int(np.searchsorted(running, self._next))
        count = job.tile_count
        skipped = finished if finished == count else finished - finished % job.batch_size
        advance(skipped)
        for first in range(skipped, count, job.batch_size):
            positions = np.arange(first, min(first + job.batch_size, count))
            yield positions if running is None else running[positions]

    def _starts(self, numbers: Array) -> Array:
        indices = np.unravel_index(numbers, self._counts)
        return np.array([axis.starts[column] for axis, column in zip(self._cuts, indices)]).T.copy()

    def _read(self, numbers: Array) -> tuple[Array, list[Any]]:
        starts = self._starts(numbers)
        try:
            return starts, [reader.read(starts) for reader in self._readers]
        except Exception as error:
            error.add_note(f"{OP}: this was raised while the batch from position {tuple(starts[0].tolist())} was read")
            raise

    def _starts_a_row(self, number: int) -> bool:
        across = math.prod(self._counts[1:])
        return number >= self._next and (not self._samples or self._samples[-1].tile // across < number // across)

    def _take_sample(self, file: ProgressFile, numbers: Array, position: int, arrays: Sequence[Any]) -> None:
        """Compare a tile's results with those that an earlier run recorded, and keep them for a later one."""

        def sampled(arrays: Sequence[Any]) -> Sample:
            return sample_of(numbers.item(position), self._job.batch_size, [array[position] for array in arrays])

        sample, recorded = sampled(arrays), self._latest.sample
        if recorded is not None and recorded.differs_from(sample):
            # This is the first batch, so no thread reads yet. A function that is random cannot be told from another.
            starts, inputs = self._read(numbers)
            if not sample.differs_from(sampled(leaves_of(self._model(inputs, starts)))):
                raise file.refusal("is from another job, whose fn gave other results")
        self._samples.append(sample)
        if recorded is None:
            self._checkpoint(self._latest.tile, self._latest.outputs)

    def _open_for(self, results: Any) -> None:
        products = dict(enumerate(self._job.products(results)))
        self._open(map_leaves(lambda _: None, results), products, outs_for(self._out, results))

    def _open(self, nesting: Any, products: Mapping[int, Product], outs: Sequence[Any]) -> None:
        slots = {id(out): slot for slot, out in enumerate(self._outs)}
        self._nesting, self.products, self._slots = nesting, products, [slots.get(id(out)) for out in outs]
        if self._file is not None and None in self._slots:
            raise ValueError(f"{OP}: resume needs an array in out= for each result")
        self._rows = [0 if slot is None else self._progress.outputs[slot].rows for slot in self._slots]
        self.writers = [Writer(self._workspace, *pair, self._writing) for pair in zip(products.values(), outs)]
        self._canvases = [
            Canvas(self._workspace, product, writer, rows, self._in_place, self._cleanup)
            for product, writer, rows in zip(products.values(), self.writers, self._rows)
        ]

    def _skip_to(self, number: int) -> None:
        while self._next < number:
            self._add([None] * len(self._canvases))

    def _add(self, tiles: Sequence[Any]) -> None:
        index, rest = [], self._next
        for count in reversed(self._counts):
            rest, at = divmod(rest, count)
            index.append(at)
        index.reverse()
        for canvas, tile in zip(self._canvases, tiles):
            canvas.add(index, tile)
        self._next += 1
        if self._outs and self._next % math.prod(self._counts[1:]) == 0:
            self._end_row(index[0])

    def _end_row(self, row: int) -> None:
        """After the last tile with that number on the first tiled axis."""
        firsts = [canvas.blocks[0] for canvas in self._canvases]
        rows = [blocks.complete_after(row) for blocks in firsts]
        is_last = row + 1 == self._counts[0]
        if rows == self._rows and not is_last:
            return
        self._rows = rows
        needed = [int(np.searchsorted(blocks.places.high, done, "right")) for blocks, done in zip(firsts, rows)]
        outputs = list(self._latest.outputs)
        for slot, done, writer in zip(self._slots, rows, self.writers):
            if slot is not None:
                outputs[slot] = Written(done, writer.latest or outputs[slot].block)
        self._checkpoint((row + 1 if is_last else min(*needed, row + 1)) * math.prod(self._counts[1:]), outputs)

    def _checkpoint(self, tile: int, outputs: Sequence[Written]) -> None:
        """Until something is written, the function may still change."""
        self._samples = [sample for sample in self._samples if sample.tile >= tile]
        has_begun = any(written.rows for written in outputs)
        progress = Progress(tile, outputs, self._samples[0] if self._samples and has_begun else None)
        if progress != self._latest:
            self._latest = progress
            self._writing.behind(functools.partial(self._record, progress), 0)

    def _record(self, progress: Progress) -> None:
        self._progress = progress
        if self._file is not None:
            self._file.save(progress)

    def _where_it_stopped(self) -> str:
        rows = " and ".join(str(written.rows) for written in self._progress.outputs)
        hint = "" if self._file is None else "; the same call goes on from there"
        return f"{OP}: stopped with out= complete before position {rows} on the first tiled axis{hint}"
