"""Sequences of calls on which `fuse` could lose. `benchmarks.never_slower` runs each in a new process."""

import functools
import gc
import importlib
import json
import random
import re
import sys
import time
from pathlib import Path

import numpy as np

import restride as rs
from benchmarks.programs import MEAN, STD, denoise, heat

draw = random.Random(0).randint
generator = np.random.default_rng(0)


def levinson_durbin(correlation):
    order = len(correlation) - 1
    weights, error = np.zeros(order + 1), correlation[0]
    weights[0] = 1
    for step in range(1, order + 1):
        reflection = -np.dot(weights[:step], correlation[step:0:-1]) / error
        weights[1 : step + 1] += reflection * weights[:step][::-1]
        error *= 1 - reflection * reflection
    return weights


def recurrent(state, matrix):
    for _ in range(100):
        state = np.tanh(state @ matrix) * 0.9 + 0.1 * state
    return state


def relaxed(x, steps):
    for _ in range(steps):
        x = x[::-1] * 0.5 + 1
    return x


def logistic_map(x):
    total = 0.0
    for _ in range(200_000):
        x = 3.9 * x * (1 - x)
        total += x
    return total


def smoothed_by_element(x):
    result = x * 0.1
    for at in range(1, len(x)):
        result[at] += 0.9 * result[at - 1]
    return result


def onto_canvas(images, zeros=np.zeros):
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    canvas = zeros((len(images), 3, height, width), dtype=images[0].dtype)
    for place, image in enumerate(images):
        canvas[place, :, : image.shape[1], : image.shape[2]] = image
    return canvas


def letterboxed(image):
    canvas = np.full((1024, 1024, 3), 114, np.uint8)
    top, left = (1024 - image.shape[0]) // 2, (1024 - image.shape[1]) // 2
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas


def to_model_input(image, top, left, flip):
    image = np.asarray(image)[top : top + 224, left : left + 224]
    image = image[:, ::-1] if flip else image
    return np.ascontiguousarray(((image.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1))


def floats(*shape):
    return generator.random(shape, np.float32)


def pixels(*shape):
    return generator.integers(0, 256, shape, np.uint8)


def images():
    return [floats(3, draw(200, 400), draw(200, 400)) for _ in range(8)]


def corner():
    return [draw(0, 32), draw(0, 32), draw(0, 1) == 1]


def of_numpy():
    """For each name: the function, a maker of the arguments of call `n`, and the number of calls."""
    photo = pixels(256, 256, 3)
    loops = {
        f"{steps:,} steps on {side}x{side}": (relaxed, lambda _, n=side, steps=steps: [floats(n, n), steps], calls)
        for steps, calls in ((100, 30), (1000, 5), (10_000, 1))
        for side in (16, 256)
    }
    return loops | {
        "Levinson-Durbin, 1,000 steps": (levinson_durbin, lambda _: [0.9 ** np.arange(1001)], 10),
        "100 steps with a small product": (recurrent, lambda _: [floats(4096, 8), floats(8, 8)], 10),
        "heat, 50 steps, once": (heat, lambda _: [floats(1200, 1600), 50], 1),
        "denoise_tv_chambolle": (denoise, lambda _: [floats(256, 256)], 4),
        "a loop on Python's floats": (logistic_map, lambda _: [0.3], 10),
        "a loop on elements": (smoothed_by_element, lambda _: [floats(100_000)], 5),
        "new sizes onto a canvas": (letterboxed, lambda _: [pixels(draw(500, 1024), draw(500, 1024), 3)], 30),
        "8 images of new sizes onto a canvas": (onto_canvas, lambda _: [images()], 100),
        "a random crop, normalised": (to_model_input, lambda _: [photo, *corner()], 1000),
        "50 MB, once": (
            lambda x: x[:, :, ::-1, 8:-8].transpose(0, 2, 3, 1) * 2,
            lambda _: [floats(16, 3, 512, 512)],
            1,
        ),
        "a view": (lambda x: x.T[1:], lambda _: [photo], 50_000),
        "a small call": (lambda x: np.pad(x, 1).T * 2, lambda _: [np.ones((16, 16))], 10_000),
    }


def of_torch():
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    photo, frame = torch.from_numpy(pixels(3, 256, 256)), torch.from_numpy(pixels(800, 800, 3))
    mean, std = (torch.from_numpy(each).view(3, 1, 1) for each in (MEAN, STD))

    def pad_and_stack(sequences):
        longest = max(len(sequence) for sequence in sequences)
        return torch.stack([torch.cat([x, x.new_zeros(longest - len(x))]) for x in sequences])

    def crop_and_flip(image, top, left, flip):
        image = image.narrow(1, top, 224).narrow(2, left, 224)
        return image.flip(-1) if flip else image.contiguous()

    def small_work(x):
        return torch.cat([x[:, 8:], x[:, :8]], 1).permute(1, 0) * 2

    return {
        "tokens": (pad_and_stack, lambda _: [[torch.randint(30_000, (draw(16, 512),)) for _ in range(32)]], 500),
        "cache": (
            lambda cache, step: torch.cat([cache, step], dim=2),
            lambda n: [torch.rand(1, 8, 16 + n, 64), torch.rand(1, 8, 1, 64)],
            500,
        ),
        "canvas": (
            functools.partial(onto_canvas, zeros=torch.zeros),
            lambda _: [[*map(torch.from_numpy, images())]],
            50,
        ),
        "crop": (crop_and_flip, lambda _: [photo, *corner()], 5000),
        "planes": (
            lambda image: (image.permute(2, 0, 1).float().contiguous() / 255 - mean) / std,
            lambda _: [frame[: draw(400, 800), : draw(400, 800)].contiguous()],
            300,
        ),
        "view": (lambda x: x.permute(1, 0)[1:], lambda _: [photo[0]], 20_000),
        "gradient": (small_work, lambda _: [torch.rand(16, 16, requires_grad=True)], 10_000),
    }


SUITES = {"NumPy": of_numpy, "PyTorch": of_torch}


def main(suite, name, side):
    """Prints the seconds of each call, the peak memory, a digest of the last result, and the time at which it ends."""
    function, make_arguments, calls = SUITES[suite]()[name]
    if function is denoise:
        denoise(floats(8, 8))  # imports scikit-image
    function = rs.fuse(function) if side == "fused" else function
    gc.freeze()  # a full collection of the libraries' objects would fall on any one call
    seconds = []
    for number in range(calls):
        arguments, result = make_arguments(number), None
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    digest = np.abs(result.detach().numpy() if suite == "PyTorch" else result).sum(dtype=float)
    print(json.dumps({"seconds": seconds, "peak": peak, "digest": digest}))
    print(time.time(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
