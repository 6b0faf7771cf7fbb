"""The progress file, from which a job that was stopped goes on. docs/tiling.md describes its format."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride._support.trees import map_leaves
from restride.arrays import describe
from restride.runtime import to_host
from restride.tiling import files
from restride.tiling.job import Job
from restride.tiling.layout import OP, Box
from restride.tiling.reading import described
from restride.tiling.samples import Sample

FORMAT, VERSION = "restride.map_tiles", 1
_LARGEST_FILE_BYTES = 1 << 20


class Written(NamedTuple):
    """One output's complete `rows` on the first tiled axis, and a `block` among them that tiles reached."""

    rows: int
    block: Box | None


class Progress(NamedTuple):
    """Tiles before number `tile` are not needed again. `sample` is of the first that runs after them."""

    tile: int
    outputs: Sequence[Written]
    sample: Sample | None = None


class ProgressFile:
    """`tiles` has a tile of each input, and `outs` are the arrays of `out=`."""

    def __init__(self, path: Any, job: Job, xs: Sequence[Any], tiles: Sequence[Any], outs: Sequence[Any]) -> None:
        self._path, self._outs = Path(path), outs
        cuts = job.named
        description = {
            "x": [[shape, dtype.name] for shape, dtype in map(described, xs)],
            "values of x": [_digest(tile) for tile in tiles],
            "out": [[shape, dtype.name] for shape, dtype in map(describe, outs)],
            "axis": [given.axes for given in job.inputs],
            "window": [axis.window for axis in cuts],
            "overlap or edge": [_digest(axis.starts.astype(np.int64)) for axis in cuts],
            "margin": [axis.margin for axis in cuts],
            "mode": [axis.mode for axis in cuts],
            "fill": [_digest(given.fill) for given in job.inputs],
            "reduce": repr(map_leaves(str, job.reduce)),
            "weights": _digest(job.weights) if isinstance(job.weights, np.ndarray) else job.weights,
            "finish": job.finish is not None,
            "where": None if job.runs is None else _digest(job.runs),
            "positions": job.positions,
            "flips": job.flips,
        }
        self._job = json.loads(json.dumps(description, default=int))

    def load(self) -> Progress:
        """What an earlier run recorded. If there was none, the file is made now, so that a bad path shows at once."""
        if not self._path.exists():
            progress = Progress(0, [Written(0, None)] * len(self._outs))
            self.save(progress)
            return progress
        record = self._record()
        different = [name for name, value in self._job.items() if record["job"].get(name) != value]
        if different:
            raise self.refusal(f"is from another job, which differs in {', '.join(different)}")
        outputs = []
        for out, entry in zip(self._outs, record["outputs"]):
            block = entry["block"] and tuple(slice(*bounds) for bounds in entry["block"])
            if block and _digest(out[block]) != entry["digest"]:
                raise self.refusal("records results that out= does not hold: that is another array, or was made anew")
            outputs.append(Written(entry["rows"], block))
        return Progress(record["tile"], outputs, Sample(**record["sample"]) if "sample" in record else None)

    def save(self, progress: Progress) -> None:
        """Replace the file in one step, after all that it records has left this process."""
        outputs = []
        for out, (rows, block) in zip(self._outs, progress.outputs):
            files.flush(out)
            bounds = block and [[cells.start, cells.stop] for cells in block]
            outputs.append({"rows": rows, "block": bounds, "digest": block and _digest(out[block])})
        record = {"format": FORMAT, "version": VERSION, "job": self._job, "tile": progress.tile, "outputs": outputs}
        if progress.sample is not None:
            record["sample"] = progress.sample._asdict()
        draft = self._path.with_name(f"{self._path.name}.partial")
        with draft.open("w") as file:
            file.write(json.dumps(record | {"checksum": _checksum(record)}))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)

    def _record(self) -> dict[str, Any]:
        with self._path.open("rb") as file:
            text = file.read(_LARGEST_FILE_BYTES)
        try:
            record = json.loads(text)
        except ValueError:
            raise self.refusal("is torn, or is not a progress file") from None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise self.refusal("is not a progress file")
        if record.get("version") != VERSION:
            raise self.refusal(f"has version {record.get('version')!r}, and this restride reads version {VERSION}")
        if record.pop("checksum", None) != _checksum(record):
            raise self.refusal("is damaged: its checksum does not match")
        return record

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{OP}: resume file {self._path} {reason}. To start again, delete it or name another path")


def _checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def _digest(array: Any) -> str:
    values = to_host(np.ma.getdata(array) if isinstance(array, np.ndarray) else array)
    # The bytes of an object are an address, and those of a long double include padding.
    is_textual = values.dtype.hasobject or values.dtype.char in "gG"
    return hashlib.sha256(repr(values.tolist()).encode() if is_textual else values.tobytes()).hexdigest()[:16]
