"""Jobs that stop half way, and go on."""

import contextlib
import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import netCDF4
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

    @settings(max_examples=12 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng, path = random.Random(seed), tmp_path / "progress"
        fn, x, options, _ = tiled.random_case(rng)
        if x.size:
            options["mode"] = [rng.choice(["constant", "wrap"]) for _ in options["axis"]]
        if x.size and rng.random() < 0.4:
            options["where"] = np.random.default_rng(seed).random([x.shape[a] for a in options["axis"]]) < 0.1

        def model(batch):  # its results depend on the whole batch, and land in two grids of blocks
            return fn(batch[::-1]), fn(batch)

        counter, options = Failing(model), options | {"batch_size": rng.randint(1, 4)}
        expected = rs.map_tiles(counter, x, **options)
        outs = np.ones_like(expected[0]), Disk(np.ones_like(expected[1]))
        outs[1].chunks = [rng.randint(1, 12) for _ in x.shape]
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
    assert rs.map_tiles(again, X, out=out, resume=tmp_path / "progress", verify=False, **OPTIONS) is out
    assert_same(out, tiled.map_tiles(mirror, X, **OPTIONS))
    assert again.calls == 4  # of 18
    assert rs.map_tiles(Failing(mirror, 0), X, out=out, resume=tmp_path / "progress", verify=False, **OPTIONS) is out


def test_a_progress_file_of_version_1_is_still_read(tmp_path):
    expected, again = tiled.map_tiles(mirror, X, **OPTIONS), Failing(mirror)
    out = np.where(np.arange(40)[:, None] < 16, expected, np.float32(-1))
    rs.map_tiles(again, X, out=out, resume=shutil.copy(SAMPLE, tmp_path), **OPTIONS)
    assert_same(out, expected)
    assert 12 < again.calls <= 12 + 1 + 8  # the rest of the job, the first tile, and finished regions


def test_a_progress_file_of_version_2_is_still_read(tmp_path):
    expected, path = tiled.map_tiles(mirror, X, **OPTIONS), shutil.copy(SAMPLE.with_name("progress_v2.json"), tmp_path)
    out = np.where(np.arange(40)[:, None] < 16, expected, np.float32(-1))
    with pytest.raises(ValueError, match="values of x"):
        rs.map_tiles(mirror, np.where(X == 7, 0, X), out=out, resume=path, **OPTIONS)
    again = Failing(mirror)
    rs.map_tiles(again, X, out=out, resume=path, **OPTIONS)
    assert_same(out, expected)
    assert again.calls < 18


def test_a_job_from_version_1_is_checked_in_full_once_it_has_gone_on(tmp_path):
    out = np.where(np.arange(40)[:, None] < 16, tiled.map_tiles(mirror, X, **OPTIONS), np.float32(-1))
    call = OPTIONS | {"out": out, "resume": shutil.copy(SAMPLE, tmp_path)}
    with pytest.raises(ValueError, match="values of x"):
        rs.map_tiles(mirror, X + 1, **call)
    rs.map_tiles(mirror, X, **call)
    rs.map_tiles(mirror, X, **call)
    with pytest.raises(ValueError, match="values of x"):
        rs.map_tiles(mirror, np.where(X == 7, 0, X), **call)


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
    assert 8 < again.calls < 18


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
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "version 3"),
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
        ({"empty": np.nan}, "differs in empty"),
        ({"out_axis": (0, 1)}, "differs in out_axis"),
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
        if first is noise:
            with pytest.raises(ValueError, match="verify=False"):
                rs.map_tiles(noise, **call)
        assert (rs.map_tiles(noise if first is noise else mirror, verify=first is not noise, **call) >= 0).all()


def scene():
    """Something small on a zero background, away from the corners."""
    x = np.zeros((96, 64), np.float32)
    x[22:31, 37:46] = np.random.default_rng(0).random((9, 9))
    return x


def kelvin():
    x = 288 + 5 * np.random.default_rng(0).standard_normal((96, 64), np.float32)
    return np.where(np.arange(64) % 16 < 3, np.float32(0), x)  # with land in every tile


def scores(batch):
    return np.stack([batch, 0.5 - batch, batch * batch], 1)


def corrected(x):
    x[1, 5] += np.float32(0.001)
    return x


LABELS = {"fn": scores, "out_axis": (1, 2), "finish": lambda s: s.argmax(0)}
CHANGES = {
    "negated": (scene, {}, {"fn": np.negative}, "function fn gave"),
    "blank before": (scene, {"fn": np.zeros_like}, {"fn": abs}, "function fn gave"),
    "warmer": (kelvin, {}, {"fn": lambda b: np.where(b > 0, b + 3, b)}, "function fn gave"),
    "one channel": (
        kelvin,
        {"fn": lambda b: np.stack([b * 350, b], 1), "out_axis": (1, 2)},
        {"fn": lambda b: np.stack([b * 350, b + 3], 1)},
        "function fn gave",
    ),
    "batch size too": (scene, {}, {"fn": lambda b: b * 1.1, "batch_size": 5}, "function fn gave"),
    "scale": (scene, {}, {"fn": lambda b: b[:, ::2, ::2]}, "function fn gave"),
    "corrected": (scene, {}, {"x": corrected(scene())}, "the input has changed"),
    "finish": (scene, {"finish": np.sqrt}, {"finish": np.square}, "finish gave"),
    "labels": (scene, LABELS, {"finish": lambda s: s[:2].argmin(0)}, "finish gave"),
    "dtype": (scene, LABELS, {"finish": lambda s: s.max(0)}, "finish gave.*dtype"),
}


def begun(tmp_path, x, options, limit):
    """A call that has stopped after `limit` batches, or is complete, and its whole result."""
    call = {"fn": abs, "x": x, "window": (16, 16), "overlap": 4} | options
    expected = rs.map_tiles(**call)
    call |= {"out": np.full_like(expected, 7), "resume": tmp_path / "progress"}
    with contextlib.suppress(KeyboardInterrupt):
        rs.map_tiles(**call | {"fn": Failing(call["fn"], limit)})
    return call, expected


@pytest.mark.parametrize("limit", [26, None])
@pytest.mark.parametrize(("make", "options", "change", "message"), CHANGES.values(), ids=CHANGES)
def test_two_jobs_are_never_mixed(tmp_path, make, options, change, message, limit):
    call, expected = begun(tmp_path, make(), options, limit)
    before = call["out"].copy(), call["resume"].read_text()
    with pytest.raises(ValueError, match=message):
        rs.map_tiles(**call | change)
    assert_same(call["out"], before[0])
    assert call["resume"].read_text() == before[1]
    assert_same(rs.map_tiles(**call), expected)


@pytest.mark.parametrize(("make", "options"), [(scene, {}), (kelvin, {}), (scene, LABELS)])
def test_last_bits_and_a_new_batch_size_pass(tmp_path, make, options):
    call, expected = begun(tmp_path, make(), options, 26)
    generator = np.random.default_rng(0)

    def elsewhere(batch):
        results = call["fn"](batch)
        return results * generator.normal(1, 1e-5, results.shape).astype(np.float32)

    np.testing.assert_allclose(rs.map_tiles(**call | {"fn": elsewhere, "batch_size": 3}), expected, rtol=1e-4)


def test_the_unfinished_part_of_the_input_may_be_corrected(tmp_path):
    call, _ = begun(tmp_path, kelvin(), {}, 26)
    call["x"][-5:] = 300
    assert_same(rs.map_tiles(**call), call["x"])


def test_checking_runs_few_tiles(tmp_path):
    call, _ = begun(tmp_path, np.tile(kelvin(), (2, 2)), {"overlap": 8}, None)
    again = Failing(abs)
    rs.map_tiles(**call | {"fn": again})
    assert 1 < again.calls <= 13  # of 345


def test_a_downsampled_job_resumes_into_a_packed_variable_that_grows(cramped, tmp_path):
    x, options = kelvin()[:91, :61] / 100, {"window": (16, 16), "resume": tmp_path / "progress"}
    with netCDF4.Dataset(tmp_path / "y.nc", "w") as file:
        out = file.createVariable("y", "i2", [file.createDimension("time"), file.createDimension("lon", 16)])
        out.scale_factor = 0.1
        with pytest.raises(KeyboardInterrupt):
            rs.map_tiles(Failing(lambda b: b[:, ::4, ::4], 14), x, out=out, **options)
    with netCDF4.Dataset(tmp_path / "y.nc", "r+") as file:
        again = Failing(lambda b: b[:, ::4, ::4])
        rs.map_tiles(again, x, out=file["y"], **options)
        np.testing.assert_allclose(file["y"][:], x[::4, ::4], atol=0.051)
    assert again.calls < 24


def test_a_memory_map_gets_its_space_before_any_tile_runs(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (1 << 9, 1 << 9))
    x, call = np.ones_like(out, subok=False), {"window": (64, 512), "out": out, "resume": tmp_path / "progress"}
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"(?s)No space.*1,048,576 bytes in .*out\.npy"):
        patch.setattr(os, "posix_fallocate", full, raising=False)
        rs.map_tiles(Failing(mirror, 0), x, **call)
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    out[-1] = 5
    with pytest.raises(KeyboardInterrupt):
        rs.map_tiles(Failing(mirror, 3), x, **call)
    status = os.stat(tmp_path / "out.npy")
    assert getattr(status, "st_blocks", status.st_size) * 512 >= out.nbytes and (out[-1] == 5).all()
    assert (rs.map_tiles(mirror, x, **call) == 2).all()


@pytest.mark.parametrize("library", [h5py, netCDF4])
def test_an_hdf5_file_that_runs_out_of_room_opens_again(tmp_path, library):
    resource = pytest.importorskip("resource")
    x, path = np.random.default_rng(0).random((512, 256), np.float32), tmp_path / "out.h5"
    call, limits = {"window": (64, 256), "resume": tmp_path / "progress"}, resource.getrlimit(resource.RLIMIT_FSIZE)
    with netCDF4.Dataset(path, "w") as file:
        file.createVariable("y", "f4", list(map(file.createDimension, "ab", x.shape)), chunksizes=(64, 64))
    opened = h5py.File if library is h5py else netCDF4.Dataset
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"), opened(path, "r+") as file:
        patch.setattr(resource, "getrlimit", lambda _: (300_000, limits[1]))
        rs.map_tiles(np.negative, x, out=file["y"], **call)
    assert 100_000 < path.stat().st_size < 300_000
    with opened(path, "r+") as file:
        assert_same(np.asarray(rs.map_tiles(np.negative, x, out=file["y"], **call)[:]), -x)


def test_a_job_in_place_cannot_resume(tmp_path):
    x = X.copy()
    with pytest.raises(ValueError, match="apart from x"):
        rs.map_tiles(mirror, x, out=x, resume=tmp_path / "progress", **OPTIONS)
