"""Tiled inference beside MONAI, growth on disk, and random crops: `python -m benchmarks.tiling`.

Every measurement runs in a fresh process, and this one imports nothing large, so that peak memory is the job's own.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLASSES = 16
FULL = {"volume": (384, 384, 256), "tile": 96, "disk": (256, 256, 256), "disk_tile": 64, "crops": 1024}
SMALL = {"volume": (64, 56, 40), "tile": 16, "disk": (32, 64, 64), "disk_tile": 16, "crops": 64}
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


def inference_job(sizes):
    """A volume, and a model whose scores depend a little on the tile, so that blending matters."""
    import torch

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    gain, bias = torch.randn(2, 1, CLASSES, 1, 1, 1)
    return torch.rand(1, *sizes["volume"]), lambda batch: torch.addcmul(bias * batch.mean(), batch, gain)


def monai_inference(sizes):
    from monai.inferers import sliding_window_inference

    def run(model, volume, finish):
        window = (sizes["tile"],) * 3
        return finish(sliding_window_inference(volume[None], window, 1, model, overlap=0.5, mode="gaussian")[0])

    return run


def our_inference(sizes):
    import restride as rs

    def run(model, volume, finish):
        return rs.map_tiles(model, volume, (sizes["tile"],) * 3, overlap=0.5, weights="gaussian", finish=finish)

    return run


def score_difference(sizes):
    volume, model = inference_job(sizes)
    ours, theirs = (make(sizes)(model, volume, lambda scores: scores) for make in (our_inference, monai_inference))
    assert ours.shape == theirs.shape
    return max((a - b).abs().max().item() for a, b in zip(ours, theirs))


def inference(sizes, contender):
    volume, model = inference_job(sizes)
    model, argmax = Timed(model), Timed(lambda scores: scores.argmax(0))
    run = Timed({"restride": our_inference, "MONAI": monai_inference}[contender](sizes))
    run(model, volume, argmax)
    return run.seconds - model.seconds - argmax.seconds, peak_bytes()


def on_disk(sizes, storage, factor, folder):
    import numpy as np
    import zarr

    import restride as rs

    (rows, *plane), tile = sizes["disk"], sizes["disk_tile"]
    shape, paths = (rows * factor, *plane), [Path(folder, name) for name in ("x", "out")]
    block = np.random.default_rng(0).random((tile // 2, *plane), np.float32)
    firsts = range(0, shape[0], len(block))
    if storage == "Zarr":
        chunks = (len(block), 2 * tile, 2 * tile)
        x, out = (zarr.create_array(p, shape=shape, dtype="float32", chunks=chunks, compressors=None) for p in paths)
        for first in firsts:
            x[first : first + len(block)] = block + first
    else:
        with paths[0].open("wb") as file:
            file.writelines((block + first).tobytes() for first in firsts)
        x, out = (np.memmap(path, "float32", mode, shape=shape) for path, mode in zip(paths, ("r", "w+")))
    run = Timed(lambda: rs.map_tiles(np.negative, x, (tile,) * 3, overlap=0.5, weights="gaussian", out=out))
    run()
    peak = peak_bytes()
    for first in firsts:
        np.testing.assert_allclose(out[first : first + len(block)], -(block + first), rtol=1e-5)
    return run.seconds, peak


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


MEASUREMENTS = {function.__name__: function for function in (score_difference, inference, on_disk, crops)}


def fresh(function, *args):
    command = [sys.executable, "-m", "benchmarks.tiling", "--measure", json.dumps([function.__name__, *args])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def medians(runs):
    return [statistics.median(column) for column in zip(*runs)]


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def report_inference(sizes, repeats):
    difference = fresh(score_difference, sizes)
    assert difference <= 1e-5, f"the scores differ from MONAI's by {difference}"
    runs = [[*fresh(inference, sizes, "restride"), *fresh(inference, sizes, "MONAI")] for _ in range(repeats)]
    our_time, our_peak, time_, peak = medians(runs)
    job = f"Inference on {'x'.join(map(str, sizes['volume']))}"
    row(f"{job}: largest difference of scores", f"{difference:.1e}", "MONAI", "", "at most 1e-5")
    ratio = f"{our_time / time_:.2f}"
    row(f"{job}: time outside model and argmax", f"{our_time:.2f} s", f"MONAI {time_:.2f} s", ratio, "at most 0.5")
    ratio = f"{our_peak / peak:.2f}"
    row(f"{job}: peak memory", f"{our_peak / 1e9:.2f} GB", f"MONAI {peak / 1e9:.2f} GB", ratio, "at most 0.5")


def report_on_disk(sizes, repeats):
    def measure(storage, factor):
        with tempfile.TemporaryDirectory() as folder:
            return fresh(on_disk, sizes, storage, factor, folder)

    rows = sizes["disk"][0]
    for storage in ("Zarr", "Memory map"):
        runs = [[*measure(storage, 1), *measure(storage, 10)] for _ in range(repeats)]
        short, low, long, high = medians(runs)
        job, base = f"{storage} to disk, {10 * rows} rows", f"{rows} rows"
        row(f"{job}: peak memory", f"{high / 1e6:.0f} MB", f"{base} {low / 1e6:.0f} MB", f"{high / low:.2f}", "about 1")
        row(f"{job}: time", f"{long:.2f} s", f"{base} {short:.2f} s", f"{long / short:.1f}", "at most 10")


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
    parser.add_argument("--repeats", type=int, default=3, help="runs of which the median is reported")
    parser.add_argument("--only", choices=["inference", "disk", "crops"])
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        name, *args = options.measure
        print(json.dumps(MEASUREMENTS[name](*args)))
        return
    sizes, repeats = (SMALL, 1) if options.small else (FULL, options.repeats)
    row("job", "restride", "beside", "ratio", "target")
    row(*["---"] * 5)
    if options.only in (None, "inference"):
        report_inference(sizes, repeats)
    if options.only in (None, "disk"):
        report_on_disk(sizes, repeats)
    if options.only in (None, "crops"):
        report_crops(sizes)


if __name__ == "__main__":
    main()
