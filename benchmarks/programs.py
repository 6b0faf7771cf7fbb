"""Whole NumPy programs under one `fuse`, beside their plain selves: `python -m benchmarks.programs`."""

import argparse
import random
import statistics
import subprocess
import sys
import time

import numpy as np

import restride as rs
from benchmarks import race

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def augment(photo):
    height, width, _ = photo.shape
    top, left = np.random.randint(height - 319), np.random.randint(width - 319)
    image = photo[top : top + 320, left : left + 320]
    if random.random() < 0.5:
        image = image[:, ::-1]
    image = np.rot90(image, random.randrange(4)).astype(np.float32) / 255
    image = np.clip(image * random.uniform(0.8, 1.2) + np.random.uniform(-0.1, 0.1), 0, 1)
    return np.ascontiguousarray(((image - MEAN) / STD).transpose(2, 0, 1))


def heat(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return u


def diffused(u):
    new = u.copy()
    new[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return new


class Simulation:
    def __init__(self, u):
        self.u, self.time = u, 0.0

    def step(self):
        self.u = diffused(self.u)
        self.time += 0.1
        return self.u


def edges_of_blurred(image):
    import cv2

    grey = (
        image[..., 0] * np.float32(0.299) + image[..., 1] * np.float32(0.587) + image[..., 2] * np.float32(0.114)
    ) / 255
    blurred = cv2.blur(grey, (3, 3))
    strength = np.sqrt((blurred[2:, 1:-1] - blurred[:-2, 1:-1]) ** 2 + (blurred[1:-1, 2:] - blurred[1:-1, :-2]) ** 2)
    return (np.clip(strength * 4, 0, 1) * 255).astype(np.uint8)


def log_mel(audio):
    import librosa

    return librosa.power_to_db(librosa.feature.melspectrogram(y=audio, sr=16_000, n_fft=512, hop_length=160, n_mels=80))


def denoise(image):
    from skimage.restoration import denoise_tv_chambolle

    return denoise_tv_chambolle(image, weight=0.2)


def _grid():
    return np.random.default_rng(0).random((1200, 1600), np.float32)


def _photo(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def _noisy():
    from skimage import data

    return data.camera() / 255 + np.random.default_rng(0).normal(0, 0.1, (512, 512))


JOBS = {
    "augmentation": lambda: (augment, [_photo(400, 500)]),
    "heat, 60 steps": lambda: (heat, [_grid(), 60]),
    "a pure step": lambda: (diffused, [_grid()]),
    "a simulation's step": lambda: (Simulation(_grid()).step, []),
    "denoise_tv_chambolle": lambda: (denoise, [_noisy()]),
    "around an OpenCV call": lambda: (edges_of_blurred, [_photo(1200, 1600)]),
    "librosa's log-mel": lambda: (log_mel, [np.random.default_rng(0).normal(size=60 * 16_000).astype(np.float32)]),
}
"""Each gives a callable and its arguments."""

ONE_THREAD = {"augmentation"}


def seeded(function, arguments):
    random.seed(0)
    np.random.seed(0)
    return function(*arguments)


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(name, rounds, warm_seconds):
    """The plain time, the gain once warm, and the time of calls after which the fused side was ahead for good."""
    (plain, arguments), (function, own) = JOBS[name](), JOBS[name]()
    fused = rs.fuse(function)
    seeded(plain, arguments)
    each = statistics.median(seconds_of(lambda: plain(*arguments)) for _ in range(3))
    spent = calls = caught_up = 0
    while spent < warm_seconds or calls < 3:
        spent, calls = spent + seconds_of(lambda: fused(*own)), calls + 1
        caught_up = spent if spent > calls * each else caught_up
    (plain, arguments), (function, own) = JOBS[name](), JOBS[name]()
    if own:
        np.testing.assert_allclose(seeded(fused, own), seeded(plain, arguments), rtol=1e-4, atol=1e-4)
    ratios, ours = race.race({"plain": lambda: plain(*arguments)}, lambda: fused(*own), rounds, _mean_seconds)
    return ratios["plain"] * ours, ratios["plain"], caught_up


def _mean_seconds(call):
    time.sleep(0.02)
    call()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < 0.1:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def first_and_only_call(steps):
    """The gain of one call in a new process."""
    code = "from benchmarks.programs import _grid, heat, rs, seconds_of; u = _grid()\n"
    code += "print(seconds_of(lambda: {}(u, {})))"
    plain, ours = (
        float(subprocess.check_output([sys.executable, "-c", code.format(f, steps)])) for f in ("heat", "rs.fuse(heat)")
    )
    return plain, plain / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[*JOBS, "first"], help="the beginnings of names")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm-seconds", type=float, default=4)
    options = race.parse_options(parser)
    race.print_row("job", "plain, ms", "gain", "caught up after, s", header=True)
    for name in [name for name in JOBS if name.startswith(tuple(options.only))]:
        with rs.config(threads=1 if name in ONE_THREAD else None):
            seconds, gain, caught_up = measure(name, options.rounds, options.warm_seconds)
        race.print_row(name, seconds * 1e3, gain, float(caught_up))
    if "first" in options.only:
        seconds, gain = first_and_only_call(2000)
        race.print_row("heat, a first and only call of 2,000 steps", seconds * 1e3, gain, "")


if __name__ == "__main__":
    main()
