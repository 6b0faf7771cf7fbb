"""xarray and masked arrays under one `fuse`, beside their plain selves: `python -m benchmarks.labelled`."""

import argparse
import ctypes
import re
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import restride as rs
from benchmarks import race

BANDS = ("blue", "red", "nir", "quality")


def temperatures(*shape):
    rng, (months, rows, columns) = np.random.default_rng(0), shape
    values = 15 + 5 * rng.standard_normal(shape, np.float32)
    values[:, rng.random((rows, columns)) < 0.3] = np.nan
    time = pd.date_range("2000", periods=months, freq="MS")
    coords = {"time": time, "lat": np.linspace(-89.5, 89.5, rows), "lon": np.arange(columns) * 360 / columns}
    return xr.DataArray(values, coords, name="sst", attrs={"units": "degC"})


def bands(side):
    rng = np.random.default_rng(0)
    variables = {name: (("y", "x"), rng.integers(1, 10_000, (side, side), np.uint16)) for name in BANDS}
    return xr.Dataset(variables, {"y": np.arange(side)[::-1] * 10.0, "x": np.arange(side) * 10.0})


def anomaly(sst):
    departure = sst - sst.mean("time")
    departure = departure.where(abs(departure) < 3 * departure.std("time"))
    return departure.weighted(np.cos(np.deg2rad(sst.lat))).mean(("lat", "lon"))


def vegetation(scene):
    red, nir = scene.red * 1e-4, scene.nir * 1e-4
    index = ((nir - red) / (nir + red)).where((scene.quality & 0b1000) == 0)
    return index.clip(-1, 1).coarsen(y=4, x=4).mean()


def rolling(sst):
    smooth = sst.rolling(time=5, center=True).mean()
    return (smooth - smooth.shift(time=1)).diff("lon")


def masked_variance(sst):
    return sst.var(axis=0)


def enhanced_index(scene):
    blue, red, nir = (scene[name] * 2.75e-5 - 0.2 for name in BANDS[:3])
    index = 2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1)
    return index.where((scene.quality & 0b1000) == 0).clip(-1, 1).astype(np.float32).rename("evi")


JOBS = {
    "anomaly": lambda: (anomaly, temperatures(96, 180, 360)),
    "vegetation index": lambda: (vegetation, bands(1800)),
    "rolling mean": lambda: (rolling, temperatures(96, 180, 360)),
    "masked variance": lambda: (masked_variance, np.ma.masked_invalid(temperatures(96, 180, 360).values)),
}


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def _forget_peak():
    """Gives the memory in use, after what is free has gone back to the system."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _megabytes("VmRSS")


def peak_of(call):
    before = _forget_peak()
    call()
    return _megabytes("VmHWM") - before


def measure(name, rounds, warm_seconds):
    function, data = JOBS[name]()
    plain, fused = lambda: function(data), lambda fused=rs.fuse(function): fused(data)  # noqa: B008
    race.warm_up(fused, warm_seconds)
    got, expected = fused(), plain()
    if isinstance(expected, xr.DataArray):
        xr.testing.assert_identical(got.copy(data=expected.data), expected)
    np.testing.assert_allclose(np.ma.filled(got, np.nan), np.ma.filled(expected, np.nan), rtol=1e-4, atol=1e-4)
    ratios, ours = race.race({"plain": plain}, fused, rounds)
    race.print_row(name, ratios["plain"] * ours * 1e3, ratios["plain"], peak_of(plain), peak_of(fused))


def measure_on_dask(scenes, rounds):
    """From Zarr to Zarr, on two worker processes. The peak is the larger of theirs."""
    from distributed import Client

    with (
        tempfile.TemporaryDirectory() as folder,
        Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client,
    ):
        source, target = Path(folder, "bands.zarr"), Path(folder, "index.zarr")
        stack = bands(1800).chunk().expand_dims(time=scenes).chunk(time=1)
        stack.to_zarr(source, encoding={name: {"compressors": None} for name in BANDS})

        def write(function):
            shutil.rmtree(target, ignore_errors=True)
            before, start = client.run(_forget_peak), time.perf_counter()
            function(xr.open_zarr(source)).to_zarr(target, encoding={"evi": {"compressors": None}})
            seconds, after = time.perf_counter() - start, client.run(_megabytes, "VmHWM")
            np.testing.assert_allclose(xr.open_zarr(target).evi[-1], expected, atol=1e-6)
            return seconds, max(after[worker] - before[worker] for worker in after)

        fused, expected = rs.fuse(enhanced_index), enhanced_index(bands(1800))
        write(fused)
        turns = np.array([[write(enhanced_index), write(fused)] for _ in range(rounds)])
    (seconds, peak), (_, our_peak) = np.median(turns, 0)
    gain = np.median(turns[:, 0, 0] / turns[:, 1, 0])
    race.print_row(f"Dask, {scenes} scenes", seconds * 1e3, gain, peak, our_peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[*JOBS, "Dask"], help="the beginnings of names")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm-seconds", type=float, default=6)
    parser.add_argument("--scenes", type=int, nargs="+", default=[8, 80], help="the sizes of the job on Dask")
    parser.add_argument("--accelerators", nargs="*", default=[], choices=["bottleneck", "numbagg"])
    options = race.parse_options(parser)
    warnings.simplefilter("ignore")
    xr.set_options(**{f"use_{name}": name in options.accelerators for name in ("bottleneck", "numbagg")})
    race.print_row("job", "plain, ms", "gain", "plain peak, MB", "fused peak, MB", header=True)
    for name in [name for name in JOBS if name.startswith(tuple(options.only))]:
        measure(name, options.rounds, options.warm_seconds)
    for scenes in options.scenes if "Dask" in options.only else ():
        measure_on_dask(scenes, min(options.rounds, 3))


if __name__ == "__main__":
    main()
