"""Jobs that stop half way, and go on."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import tiled
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs

SAMPLE = Path(__file__).parents[1] / "data" / "progress_v1.json"
X = np.arange(40 * 6, dtype=np.float32).reshape(40, 6)
OPTIONS = {"window": [8, 4], "overlap": [4, 2], "axis": [0, 1]}

pytestmark = pytest.mark.usefixtures("without_compiling")


def mirror(batch):
    return batch[:, ::-1] * 2


class Failing:
    """Calls `fn`, and raises once it has done so `limit` times."""

    def __init__(self, fn, limit=None):
        self.fn, self.limit, self.calls = fn, limit, 0

    def __call__(self, batch):
        if self.calls == self.limit:
            raise KeyboardInterrupt
        self.calls += 1
        return self.fn(batch)


class Disk(tiled.Recording):
    """Is full after `room` writes."""

    room = np.inf

    def __setitem__(self, key, values):
        if self.room <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        self.room -= 1
        self.array[key] = values


def stopped(path, limit=11):
    out = np.full_like(X, -1)
    with pytest.raises(KeyboardInterrupt):
        rs.map_tiles(Failing(mirror, limit), X, out=out, resume=path, **OPTIONS)
    return out


def test_random_jobs_resume_to_the_same_bits(cramped, tmp_path, monkeypatch, scale):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it matters only if the power fails

    @settings(max_examples=25 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng, path = random.Random(seed), tmp_path / "progress"
        fn, x, options, _ = tiled.random_case(rng)
        if x.size and rng.random() < 0.4:
            options["where"] = np.random.default_rng(seed).random([x.shape[a] for a in options["axis"]]) < 0.1

        def model(batch):  # its results depend on the whole batch, and land in two grids of blocks
            return fn(batch[::-1]), fn(batch)

        counter, options = Failing(model), options | {"batch_size": rng.randint(1, 4)}
        expected = rs.map_tiles(counter, x, **options)
        outs = np.ones_like(expected[0]), Disk(np.ones_like(expected[1]))
        outs[1].chunks = [rng.randint(1, 9) for _ in x.shape]
        path.unlink(missing_ok=True)
        for limit in (rng.randrange(counter.calls), rng.randrange(counter.calls), None):
            try:
                rs.map_tiles(Failing(model, limit), x, out=outs, resume=path, **options)
            except KeyboardInterrupt:
                continue
        assert_same(outs[0], expected[0], options)
        assert_same(outs[1].array, expected[1], options)

    check()


def test_finished_slabs_are_skipped(tmp_path):
    out, again = stopped(tmp_path / "progress", 17), Failing(mirror)
    assert rs.map_tiles(again, X, out=out, resume=tmp_path / "progress", **OPTIONS) is out
    assert_same(out, tiled.map_tiles(mirror, X, **OPTIONS))
    assert again.calls == 4  # of 18
    assert rs.map_tiles(Failing(mirror, 0), X, out=out, resume=tmp_path / "progress", **OPTIONS) is out


def test_a_progress_file_of_version_1_is_still_read(tmp_path):
    expected, again = tiled.map_tiles(mirror, X, **OPTIONS), Failing(mirror)
    out = np.where(np.arange(40)[:, None] < 16, expected, np.float32(-1))
    rs.map_tiles(again, X, out=out, resume=shutil.copy(SAMPLE, tmp_path), **OPTIONS)
    assert_same(out, expected)
    assert again.calls == 12


KILLED = """
import os, sys, h5py, numpy as np, restride as rs
def model(batch):
    if batch[0, 0, 0] > 150:
        os._exit(9)
    return batch[:, ::-1] * 2
out = h5py.File("out.h5", "w").create_dataset("y", (40, 6), "f4", chunks=(4, 6), compression="gzip")
x = np.arange(240, dtype="f4").reshape(40, 6)
with rs.config(backend="numpy", threads=1):
    rs.map_tiles(model, x, (8, 4), overlap=(4, 2), out=out, resume="progress")
"""


def test_a_process_that_dies_leaves_what_it_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(rs.__file__).parents[1]))
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path).returncode == 9
    with h5py.File(tmp_path / "out.h5", "r+") as file:
        again = Failing(mirror)
        rs.map_tiles(again, X, out=file["y"], resume=tmp_path / "progress", **OPTIONS)
        assert_same(file["y"][:], tiled.map_tiles(mirror, X, **OPTIONS))
    assert again.calls == 8


@pytest.mark.parametrize("threads", [1, 2])
def test_a_full_disk_says_where_it_stopped(cramped, tmp_path, threads):
    out, expected = Disk(np.full_like(X, -1)), tiled.map_tiles(mirror, X, **OPTIONS)
    out.chunks, out.room = (8, 6), 2
    with rs.config(threads=threads), pytest.raises(OSError, match=r"out\[16:24, 0:6\].*\n.*before position 16 "):
        rs.map_tiles(mirror, X, out=out, resume=tmp_path / "progress", **OPTIONS)
    assert_same(out.array[:16], expected[:16])
    assert (out.array[16:] == -1).all()
    out.room = 3
    rs.map_tiles(mirror, X, out=out, resume=tmp_path / "progress", **OPTIONS)
    assert_same(out.array, expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "torn"),
        (lambda text: "", "torn"),
        (lambda text: "[1, 2]", "not a progress file"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2"),
        (lambda text: json.dumps(json.loads(text) | {"tile": 16}), "checksum"),
    ],
)
def test_a_damaged_file_is_refused_by_name_and_kept(tmp_path, damage, message):
    path = tmp_path / "mine.json"
    out = stopped(path)
    path.write_text(text := damage(path.read_text()))
    with pytest.raises(ValueError, match=f"mine.json.*{message}"):
        rs.map_tiles(Failing(mirror, 0), X, out=out, resume=path, **OPTIONS)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"overlap": 2}, "differs in overlap"),
        ({"weights": "hann"}, "differs in weights"),
        ({"x": X + 1}, "differs in values of x"),
        ({"out": np.zeros_like(X)}, "out= does not hold"),
    ],
)
def test_a_file_from_another_job_is_refused(tmp_path, change, message):
    call = {"x": X, "out": stopped(tmp_path / "mine.json"), "resume": tmp_path / "mine.json"} | OPTIONS
    with pytest.raises(ValueError, match=f"mine.json.*{message}"):
        rs.map_tiles(Failing(mirror, 0), **call | change)


@pytest.mark.parametrize("overlap", [0, 2])
def test_another_function_is_refused_before_any_write(tmp_path, overlap):
    call = OPTIONS | {"x": X, "out": np.zeros_like(X), "resume": tmp_path / "mine.json", "overlap": overlap}
    with pytest.raises(KeyboardInterrupt):
        rs.map_tiles(Failing(mirror, 7), **call)
    before = call["out"].copy()
    with pytest.raises(ValueError, match=r"mine\.json.*fn gave other results"):
        rs.map_tiles(np.negative, **call)
    assert_same(call["out"], before)
    rs.map_tiles(lambda batch: mirror(batch) * np.float32(1.001), **call)  # as on another device
    np.testing.assert_allclose(call["out"], tiled.map_tiles(mirror, X, [8, 4], [overlap] * 2, [0, 1]), rtol=2e-3)


def test_a_function_that_is_random_or_has_written_nothing_may_go_on(tmp_path):
    generator = np.random.default_rng(0)

    def noise(batch):
        return generator.random(batch.shape, np.float32)

    for name, first, limit in [("random", noise, 11), ("early", np.negative, 1)]:
        call = OPTIONS | {"x": X, "out": np.full_like(X, -1), "resume": tmp_path / name}
        with pytest.raises(KeyboardInterrupt):
            rs.map_tiles(Failing(first, limit), **call)
        assert (rs.map_tiles(noise if first is noise else mirror, **call) >= 0).all()


def test_a_job_in_place_cannot_resume(tmp_path):
    x = X.copy()
    with pytest.raises(ValueError, match="apart from x"):
        rs.map_tiles(mirror, x, out=x, resume=tmp_path / "progress", **OPTIONS)
