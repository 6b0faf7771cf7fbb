"""The README's three jobs, plain and fused: an augmentation pipeline, an xarray formula and a simulation loop.

python examples/three_jobs.py

It needs xarray. The pipeline is torchvision's where that is installed, and otherwise one in NumPy.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import restride as rs

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
WARM_SECONDS, ROUNDS, ROUND_SECONDS = 3, 5, 0.2


class Job(NamedTuple):
    """`run` calls the function that it is given, in the same way each time. Results may differ by `tolerance`."""

    name: str
    function: Callable[..., Any]
    run: Callable[[Callable[..., Any]], Any]
    tolerance: float


def torchvision_job(scale):
    import torch
    from torchvision.transforms import v2

    pipeline = v2.Compose(
        [
            v2.RandomResizedCrop(int(224 * scale)),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    photo = torch.from_numpy(noise(375, 500, scale)).permute(2, 0, 1)

    def run(transform):
        torch.manual_seed(0)
        return [transform(photo) for _ in range(8)]

    # A byte that rounds the other way is 0.017 once normalised, and a change of hue may magnify that.
    return Job("augmentation, in torchvision", pipeline, run, 0.2)


def augment(photo, side, rng):
    top, left = (int(rng.integers(extent - side)) for extent in photo.shape[:2])
    x = photo[top : top + side, left : left + side]
    if rng.random() < 0.5:
        x = x[:, ::-1]
    x = np.clip(x.astype(np.float32) / 255 * rng.uniform(0.6, 1.4) + rng.uniform(-0.1, 0.1), 0, 1)
    return np.ascontiguousarray(((x - np.float32(MEAN)) / np.float32(STD)).transpose(2, 0, 1))


def numpy_job(scale):
    photo = noise(750, 1000, scale)

    def run(transform):
        rng = np.random.default_rng(0)
        return [transform(photo, int(512 * scale), rng) for _ in range(8)]

    return Job("augmentation, in NumPy", augment, run, 0)


def augmentation_job(scale):
    try:
        import torchvision  # noqa: F401
    except (ImportError, RuntimeError):  # the second, where it was built for another PyTorch
        return numpy_job(scale)
    return torchvision_job(scale)


def noise(height, width, scale):
    return np.random.default_rng(0).integers(0, 256, (int(height * scale), int(width * scale), 3), np.uint8)


def vegetation(scene):
    red, nir = scene.red * 1e-4, scene.nir * 1e-4
    return ((nir - red) / (nir + red)).where(scene.cloud < 2000).clip(-1, 1)


def xarray_job(scale):
    rng, side = np.random.default_rng(0), int(2000 * scale)
    bands = {name: (("y", "x"), rng.integers(1, 10_000, (side, side), np.uint16)) for name in ("red", "nir", "cloud")}
    scene = xr.Dataset(bands)
    return Job("an xarray formula", vegetation, lambda function: function(scene), 0)


def diffuse(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return u


def simulation_job(scale):
    plate = np.random.default_rng(0).random((int(1200 * scale), int(1600 * scale)))
    return Job("a simulation loop", diffuse, lambda function: function(plate.copy(), 32), 0)


def runs_for(seconds, job, function):
    """The mean time of a run."""
    start, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - start < seconds:
        job.run(function)
        runs += 1
    return (time.perf_counter() - start) / runs


def main(scale=1.0, warm_seconds=WARM_SECONDS, round_seconds=ROUND_SECONDS):
    jobs = [(job, rs.fuse(job.function)) for job in (augmentation_job(scale), xarray_job(scale), simulation_job(scale))]
    print(f"{'job':30}{'plain':>11}{'fused':>11}{'gain':>8}")
    for job, fused in jobs:
        runs_for(warm_seconds, job, fused)  # the first calls run in the library, while their kernels are compiled
        np.testing.assert_allclose(job.run(fused), job.run(job.function), rtol=0, atol=job.tolerance)
        rounds = [[runs_for(round_seconds, job, each) for each in (job.function, fused)] for _ in range(ROUNDS)]
        plain, ours = np.median(rounds, axis=0)
        print(f"{job.name:30}{plain * 1e3:8.1f} ms{ours * 1e3:8.1f} ms{plain / ours:7.1f}x", flush=True)

    with rs.profile() as report:
        for job, fused in jobs:
            job.run(fused)
    print("\nEach result matches the plain function's. This is rs.profile's report of one more run:\n")
    print(report)


if __name__ == "__main__":
    main()
