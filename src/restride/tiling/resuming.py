"""The progress file, from which a job that was stopped goes on. docs/tiling.md describes its format."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride._support.trees import map_leaves
from restride.arrays import describe
from restride.tiling import files
from restride.tiling.digests import Read, digest_of, hashed
from restride.tiling.job import Job
from restride.tiling.layout import OP, Box
from restride.tiling.reading import described

FORMAT, VERSION = "restride.map_tiles", 2
_LARGEST_FILE_BYTES = 1 << 20


class Written(NamedTuple):
    """One output's complete `rows` on the first tiled axis, and a `block` among them that tiles reached."""

    rows: int
    block: Box | None


class Progress(NamedTuple):
    """Tiles before number `tile` are not needed again. `grain` is the job's."""

    tile: int
    outputs: Sequence[Written]
    read: Read
    grain: Sequence[int]


def no_progress(job: Job, outputs: int) -> Progress:
    return Progress(0, [Written(0, None)] * outputs, Read(0, ("",) * len(job.inputs)), [1] * len(job.named))


def began_with_seams(path: Any) -> bool:
    """Whether the file's job began under version 1, whose tiles never crossed the ends of an axis that wraps."""
    with suppress(OSError, ValueError):  # a file that cannot be used is reported once it is loaded
        return not any(_record(Path(path))["job"].get("periodic", ()))
    return False


class ProgressFile:
    """`outs` are the arrays of `out=`."""

    def __init__(self, path: Any, job: Job, xs: Sequence[Any], outs: Sequence[Any]) -> None:
        self._path, self._outs, self._nothing = Path(path), outs, no_progress(job, len(outs))
        self.version_1: dict[str, Any] | None = None
        """The record that was loaded, if it is of that version."""
        cuts = job.named
        description = {
            "x": [[shape, dtype.name] for shape, dtype in map(described, xs)],
            "out": [[files.fixed_extents(out), describe(out)[1].name] for out in outs],
            "axis": [given.axes for given in job.inputs],
            "window": [axis.window for axis in cuts],
            "overlap or edge": [digest_of(axis.starts.astype(np.int64)) for axis in cuts],
            "margin": [axis.margin for axis in cuts],
            "mode": [axis.mode for axis in cuts],
            "periodic": [axis.is_periodic for axis in cuts],
            "fill": [digest_of(given.fill) for given in job.inputs],
            "reduce": repr(map_leaves(str, job.reduce)),
            "weights": digest_of(job.weights) if isinstance(job.weights, np.ndarray) else job.weights,
            "finish": job.finish is not None,
            "where": None if job.runs is None else digest_of(job.runs),
            "positions": job.positions,
            "flips": job.flips,
            "out_axis": map_leaves(lambda given: given and given.entries, job.out_axis),
            "empty": map_leaves(lambda value: str(value).removesuffix(".0"), job.empty),
        }
        self._job = json.loads(json.dumps(description, default=int))

    def load(self) -> Progress:
        """What an earlier run recorded. If there was none, the file is made now, so that a bad path shows at once."""
        if not self._path.exists():
            self.save(self._nothing)
            return self._nothing
        record = _record(self._path)
        recorded, job = record["job"], self._job
        if record["version"] == 1:
            self.version_1 = record
            recorded = {"periodic": job["periodic"], "out_axis": None, "empty": "0"} | recorded
            job = job | {"out": [[list(shape), dtype.name] for shape, dtype in map(describe, self._outs)]}
        different = [name for name, value in job.items() if recorded.get(name) != value]
        if different:
            raise self.refusal(f"is from another job, which differs in {', '.join(different)}")
        outputs = []
        for out, entry in zip(self._outs, record["outputs"]):
            block = entry["block"] and tuple(slice(*bounds) for bounds in entry["block"])
            if block and digest_of(out[block]) != entry["digest"]:
                raise self.refusal("records results that out= does not hold: that is another array, or was made anew")
            outputs.append(Written(entry["rows"], block))
        if not any(written.rows for written in outputs):  # there is nothing to mix with
            self.version_1 = None
            return self._nothing
        if self.version_1:
            return self._nothing._replace(tile=record["tile"], outputs=outputs)
        read = Read(record["read"]["tiles"], tuple(record["read"]["digests"]))
        return Progress(record["tile"], outputs, read, record["grain"])

    def save(self, progress: Progress) -> None:
        """Replace the file in one step, after all that it records has left this process."""
        outputs = []
        for out, (rows, block) in zip(self._outs, progress.outputs):
            files.flush(out)
            bounds = block and [[cells.start, cells.stop] for cells in block]
            outputs.append({"rows": rows, "block": bounds, "digest": block and digest_of(out[block])})
        record = {"format": FORMAT, "version": VERSION, "job": self._job, "tile": progress.tile, "outputs": outputs}
        record |= {"read": progress.read._asdict(), "grain": progress.grain}
        draft = self._path.with_name(f"{self._path.name}.partial")
        with draft.open("w") as file:
            file.write(json.dumps(record | {"checksum": _checksum(record)}))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)

    def refusal(self, reason: str) -> ValueError:
        return _refusal(self._path, reason)


def _record(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        text = file.read(_LARGEST_FILE_BYTES)
    try:
        record = json.loads(text)
    except ValueError:
        raise _refusal(path, "is torn, or is not a progress file") from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise _refusal(path, "is not a progress file")
    if record.get("version") not in (1, VERSION):
        raise _refusal(path, f"has version {record.get('version')!r}, and this restride reads 1 and {VERSION}")
    if record.pop("checksum", None) != _checksum(record):
        raise _refusal(path, "is damaged: its checksum does not match")
    return record


def _refusal(path: Path, reason: str) -> ValueError:
    return ValueError(f"{OP}: resume file {path} {reason}. To start again, delete it or name another path")


def _checksum(record: dict[str, Any]) -> str:
    return hashed(json.dumps(record, sort_keys=True).encode())
