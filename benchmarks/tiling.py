"""Tiled inference beside MONAI, a filter beside Dask, jobs on disk, and random crops: `python -m benchmarks.tiling`.

Without `--only`, it runs the races against Dask and MONAI.
Every measurement runs in a fresh process, and this one imports nothing large, so that peak memory is the job's own.
"""

import argparse
import collections
import functools
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FULL = {"volume": (384, 384, 256), "tile": 96, "disk": (256, 256, 256), "disk_tile": 64, "crops": 1024, "shard": 2048}
QUICK = {"volume": (256, 192, 192), "tile": 64, "disk": (64, 128, 128), "disk_tile": 32, "crops": 1024, "shard": 1024}
SMALL = {"volume": (64, 56, 40), "tile": 16, "disk": (32, 64, 64), "disk_tile": 16, "crops": 64, "shard": 128}
INFERENCE = {"argmax": (16, True, 0.3), "blend": (4, False, 0.5)}  # the classes, whether to finish, and the target
RACES = ["gaussian", *INFERENCE]
SIGMA, RADIUS = 2, 8
CROPS = [  # the array, its dtype, the cropped axes and the window
    ((3, 2048, 2048), "float32", (1, 2), (64, 64)),
    ((2048, 2048, 3), "uint8", (0, 1), (64, 64)),
    ((256, 256, 256), "float32", (0, 1, 2), (16, 16, 16)),
]


class Timed:
    """A function that adds up the time spent in it."""

    def __init__(self, function):
        self.function, self.seconds = function, 0.0

    def __call__(self, *args):
        start = time.perf_counter()
        result = self.function(*args)
        self.seconds += time.perf_counter() - start
        return result


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def inference_job(sizes, classes):
    """A volume, and a model whose scores depend a little on the tile, so that blending matters."""
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    gain, bias = torch.randn(2, 1, classes, 1, 1, 1)
    return torch.rand(1, *sizes["volume"]), lambda batch: torch.addcmul(bias * batch.mean(), batch, gain)


def monai_inference(sizes):
    from monai.inferers import sliding_window_inference

    def run(model, volume, finish):
        window = (sizes["tile"],) * 3
        scores = sliding_window_inference(volume[None], window, 1, model, overlap=0.5, mode="gaussian")[0]
        return finish(scores) if finish else scores

    return run


def our_inference(sizes):
    from restride import map_tiles

    def run(model, volume, finish):
        return map_tiles(model, volume, (sizes["tile"],) * 3, overlap=0.5, weights="gaussian", finish=finish)

    return run


def score_difference(sizes, name):
    """On a part of the volume. Labels must be those of a score within that difference of the greatest."""
    classes, finishes, _ = INFERENCE[name]
    sizes = sizes | {"volume": [min(extent, sizes["tile"] * 5 // 3) for extent in sizes["volume"]]}
    volume, model = inference_job(sizes, classes)
    theirs = monai_inference(sizes)(model, volume, None)
    if finishes:
        labels = our_inference(sizes)(model, volume, lambda scores: scores.argmax(0))
        return (theirs.amax(0) - theirs.gather(0, labels[None])[0]).max().item()
    ours = our_inference(sizes)(model, volume, None)
    assert ours.shape == theirs.shape
    return (ours - theirs).abs().max().item()


def inference(sizes, name, contender):
    """The time outside the model, with any argmax, which restride fuses; and the peak memory."""
    classes, finishes, _ = INFERENCE[name]
    volume, model = inference_job(sizes, classes)
    model = Timed(model)
    run = Timed({"restride": our_inference, "MONAI": monai_inference}[contender](sizes))
    run(model, volume, (lambda scores: scores.argmax(0)) if finishes else None)
    return run.seconds - model.seconds, peak_bytes()


def gaussian(sizes, repeats, folder):
    """A filter from one sharded Zarr array to another. Each contender's time in each round."""
    import dask.array as da
    import numpy as np
    import zarr
    from scipy.ndimage import gaussian_filter

    import restride as rs
    from benchmarks.race import THREADS

    extent, shard = sizes["shard"] * 7 // 2, sizes["shard"]
    layout = {"shape": (extent,) * 2, "dtype": "f4", "chunks": (shard // 8,) * 2, "shards": (shard,) * 2}
    values = np.random.default_rng(0).random((extent, extent), np.float32)
    x = zarr.create_array(Path(folder, "x"), **layout)
    x[...] = values

    def smooth(array):
        return gaussian_filter(array, SIGMA, radius=RADIUS, axes=(-2, -1))

    def ours(out, workers):
        window = (shard // 4 + 2 * RADIUS,) * 2
        rs.map_tiles(smooth, x, window, overlap=2 * RADIUS, margin=RADIUS, reduce="last", out=out, workers=workers)

    def dask(out):
        smoothed = da.from_array(x, shard).map_overlap(smooth, RADIUS, "none", dtype="f4")
        da.store(smoothed, out, lock=False, num_workers=THREADS)

    contenders = [functools.partial(ours, workers=THREADS), functools.partial(ours, workers=1), dask]
    corner, rounds = min(shard + shard // 2, extent), []
    expected = smooth(values[-corner - RADIUS :, -corner - RADIUS :])[-corner:, -corner:]
    for _ in range(repeats):
        runs = [Timed(contender) for contender in contenders]
        for run in runs:
            run(out := zarr.create_array(Path(folder, "out"), overwrite=True, **layout))
            np.testing.assert_array_equal(out[-corner:, -corner:], expected)
        rounds.append([run.seconds for run in runs])
    return rounds


def on_disk(sizes, storage, axis, factor, folder):
    """A job from disk to disk, on a volume that is `factor` times as long on `axis`."""
    import numpy as np
    import zarr

    import restride as rs

    tile, paths = sizes["disk_tile"], [Path(folder, name) for name in ("x", "out")]
    shape = tuple(extent * (factor if position == axis else 1) for position, extent in enumerate(sizes["disk"]))
    chunks = (tile // 2, 2 * tile, 2 * tile)
    block = np.random.default_rng(0).random(chunks, np.float32)
    corners = list(itertools.product(*map(range, [0] * 3, shape, chunks)))

    def key(corner):
        return tuple(slice(at, at + extent) for at, extent in zip(corner, chunks))

    if storage == "Zarr":
        x, out = (zarr.create_array(p, shape=shape, dtype="float32", chunks=chunks, compressors=None) for p in paths)
        for corner in corners:
            x[key(corner)] = block + sum(corner)
    else:
        np.memmap(paths[0], "float32", "w+", shape=shape)
        for corner in corners:  # a map for each, so that the pages written here do not count as the job's
            np.memmap(paths[0], "float32", "r+", shape=shape)[key(corner)] = block + sum(corner)
        x, out = (np.memmap(path, "float32", mode, shape=shape) for path, mode in zip(paths, ("r", "w+")))
    run = Timed(lambda: rs.map_tiles(np.negative, x, (tile,) * 3, overlap=0.5, weights="gaussian", out=out))
    run()
    peak = peak_bytes()
    for corner in corners:
        np.testing.assert_allclose(out[key(corner)], -(block + sum(corner)), rtol=1e-5)
    return run.seconds, peak


class Remote:
    """A Zarr array that is slow to reach. It adds up its time, and counts how often each chunk is used."""

    def __init__(self, array, seconds_per_chunk):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, array.chunks
        self.uses, self.timed, self._delay = collections.Counter(), Timed(self._use), seconds_per_chunk

    def _use(self, method, key, *values):
        spans = [range(cells.start // n, -(-cells.stop // n)) for cells, n in zip(key, self.chunks)]
        self.uses.update(chunks := list(itertools.product(*spans)))
        time.sleep(self._delay * len(chunks))
        return method(key, *values)

    def __getitem__(self, key):
        return self.timed(self.array.__getitem__, key)

    def __setitem__(self, key, values):
        self.timed(self.array.__setitem__, key, values)


def overlapped(sizes, model_seconds, chunk_seconds, folder):
    """A model that waits, as for a GPU, between compressed arrays. The second run counts, when kernels are compiled."""
    import numpy as np
    import zarr

    import restride as rs

    tile = 4 * sizes["disk_tile"]
    values = np.random.default_rng(0).integers(0, 16, (12 * tile, 4 * tile)).astype(np.float32)
    arrays = [zarr.create_array(Path(folder, name), data=values, chunks=(tile, tile)) for name in ("x", "out")]
    for slowness in (0, 1):
        x, out = (Remote(array, slowness * chunk_seconds) for array in arrays)
        model = Timed(lambda batch, seconds=slowness * model_seconds: time.sleep(seconds) or -batch)
        run = Timed(functools.partial(rs.map_tiles, model, x, (tile, tile), overlap=0.5, weights="gaussian", out=out))
        run()
    np.testing.assert_allclose(arrays[1][:], -values, rtol=1e-5)
    return run.seconds, model.seconds, x.timed.seconds + out.timed.seconds, max(x.uses.values())


def crops(sizes, case):
    import numpy as np
    import torch
    from numpy.lib.stride_tricks import sliding_window_view

    import restride as rs
    from benchmarks import race

    race.reuse_memory()
    shape, dtype, axes, window = CROPS[case]
    generator = np.random.default_rng(0)
    x = (generator.random(shape, np.float32) * 255).astype(dtype)
    tensor = torch.from_numpy(x)
    # Every window as a view, laid out like the result, with the positions in front.
    every = sliding_window_view(x, [dict(zip(axes, window)).get(axis, n) for axis, n in enumerate(shape)])
    every = every.squeeze(tuple(axis for axis in range(x.ndim) if axis not in axes))
    every_tensor = tensor.as_strided(every.shape, [stride // x.itemsize for stride in every.strides])

    def slices(start):
        return (*[slice(None)] * axes[0], *[slice(at, at + extent) for at, extent in zip(start, window)])

    contenders = {
        "restride": lambda starts: rs.crops(x, starts, window, axis=axes),
        "NumPy": lambda starts: np.ascontiguousarray(every[tuple(starts.T)]),
        "PyTorch index": lambda starts: every_tensor[tuple(torch.from_numpy(starts).T)].contiguous(),
        "PyTorch stack": lambda starts: torch.stack([tensor[slices(start)] for start in starts.tolist()]),
    }

    def new_starts():
        return generator.integers(0, every.shape[: len(axes)], (sizes["crops"], len(axes)))

    for function in contenders.values():
        starts = new_starts()
        np.testing.assert_array_equal(function(starts), np.stack([x[slices(start)] for start in starts.tolist()]))
    calls = {name: lambda function=function: function(new_starts()) for name, function in contenders.items()}
    ratios, ours = race.race(calls, calls.pop("restride"), 9)
    return {"restride": ours} | {name: ratio * ours for name, ratio in ratios.items()}


MEASUREMENTS = {f.__name__: f for f in (score_difference, inference, gaussian, on_disk, overlapped, crops)}


def fresh(function, *args):
    command = [sys.executable, "-m", "benchmarks.tiling", "--measure", json.dumps([function.__name__, *args])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def medians(runs):
    return [statistics.median(column) for column in zip(*runs)]


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def report_inference(sizes, repeats, name):
    classes, finishes, target = INFERENCE[name]
    difference = fresh(score_difference, sizes, name)
    assert difference <= 1e-5, f"the scores differ from MONAI's by {difference}"
    runs = [[x for who in ("restride", "MONAI") for x in fresh(inference, sizes, name, who)] for _ in range(repeats)]
    our_time, our_peak, time_, peak = medians(runs)
    job = f"{classes} classes{' and an argmax' * finishes} on {'x'.join(map(str, sizes['volume']))}"
    row(f"{job}: largest difference of scores", f"{difference:.1e}", "MONAI", "", "at most 1e-5")
    ratio = f"{our_time / time_:.2f}"
    row(f"{job}: time outside the model", f"{our_time:.2f} s", f"MONAI {time_:.2f} s", ratio, f"at most {target}")
    ratio, target = f"{our_peak / peak:.2f}", "at most 0.25" if finishes else ""
    row(f"{job}: peak memory", f"{our_peak / 1e9:.2f} GB", f"MONAI {peak / 1e9:.2f} GB", ratio, target)


def report_gaussian(sizes, repeats):
    several, one, dask = medians(in_folder(gaussian, sizes, repeats))
    job = f"A Gaussian filter on {(sizes['shard'] * 3.5) ** 2 * 4 / 1e6:.0f} MB of sharded Zarr"
    row(f"{job}, a worker for each core", f"{several:.2f} s", f"Dask {dask:.2f} s", f"{several / dask:.2f}", "below 1")
    row(f"{job}, one worker", f"{one:.2f} s", f"Dask {dask:.2f} s", f"{one / dask:.2f}", "")


def in_folder(function, *args):
    with tempfile.TemporaryDirectory() as folder:
        return fresh(function, *args, folder)


def report_on_disk(sizes, repeats, storages):
    base = "x".join(map(str, sizes["disk"]))
    for storage in storages:
        short, low = medians([in_folder(on_disk, sizes, storage, 0, 1) for _ in range(repeats)])
        for axis in range(3):
            long, high = medians([in_folder(on_disk, sizes, storage, axis, 10) for _ in range(repeats)])
            job, ratio = f"{storage} to disk, ten times axis {axis}", f"{high / low:.2f}"
            row(f"{job}: peak memory", f"{high / 1e6:.0f} MB", f"{base} {low / 1e6:.0f} MB", ratio, "about 1")
            row(f"{job}: time", f"{long:.2f} s", f"{base} {short:.2f} s", f"{long / short:.1f}", "at most 10")


def report_overlap(sizes, repeats):
    for job, delays in [("A slow model", (0.015, 0.01)), ("Slow storage", (0.005, 0.02))]:
        total, model, storage, decodes = medians([in_folder(overlapped, sizes, *delays) for _ in range(repeats)])
        beside, ratio = f"model {model:.2f} s, storage {storage:.2f} s", f"{total / max(model, storage):.2f}"
        row(f"{job}: time", f"{total:.2f} s", beside, ratio, "at most 1.15")
        row(f"{job}: most decodes of one chunk", f"{decodes:g}", "", "", "at most 2")


def report_crops(sizes):
    for case, (shape, dtype, _, window) in enumerate(CROPS):
        seconds = fresh(crops, sizes, case)
        ours = seconds.pop("restride")
        job = f"{sizes['crops']} crops of {'x'.join(map(str, window))} from {dtype} {'x'.join(map(str, shape))}"
        peers = ", ".join(f"{name} {value * 1e3:.2f} ms" for name, value in seconds.items())
        row(job, f"{ours * 1e3:.2f} ms", peers, f"{ours / min(seconds.values()):.2f}", "at most 0.5")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes and one run, to see that it works")
    parser.add_argument("--quick", action="store_true", help="middling sizes and one run; no memory maps")
    parser.add_argument("--repeats", type=int, default=1, help="runs of which the median is reported")
    parser.add_argument("--only", nargs="+", choices=[*RACES, "disk", "overlap", "crops"], default=RACES)
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        name, *args = options.measure
        print(json.dumps(MEASUREMENTS[name](*args)))
        return
    sizes, repeats = (SMALL, 1) if options.small else (QUICK, 1) if options.quick else (FULL, options.repeats)
    row("job", "restride", "beside", "ratio", "target")
    row(*["---"] * 5)
    if "gaussian" in options.only:
        report_gaussian(sizes, repeats)
    for name in INFERENCE:
        if name in options.only:
            report_inference(sizes, repeats, name)
    if "disk" in options.only:
        report_on_disk(sizes, repeats, ["Zarr"] if options.quick else ["Zarr", "Memory map"])
    if "overlap" in options.only:
        report_overlap(sizes, repeats)
    if "crops" in options.only:
        report_crops(sizes)


if __name__ == "__main__":
    main()
