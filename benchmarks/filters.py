"""Filters, warps and scans under `fuse`, beside their plain selves and OpenCV: `python -m benchmarks.filters`."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage
from skimage.color import rgb2lab
from skimage.metrics import structural_similarity

import restride as rs
from benchmarks import race

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIGMA, BOX = 2, 15


def edges(image):
    smooth = ndimage.gaussian_filter(image, SIGMA)
    return np.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))


def edges_in_opencv(image):
    border = cv2.BORDER_REFLECT
    smooth = cv2.GaussianBlur(image, (8 * SIGMA + 1,) * 2, SIGMA, borderType=border)
    return cv2.magnitude(*[cv2.Sobel(smooth, -1, *order, borderType=border) for order in ((0, 1), (1, 0))])


def top_hat(volume):
    return volume - ndimage.grey_opening(volume, size=5)


def rotated(volume):
    return np.clip(ndimage.rotate(volume, 20, reshape=False, order=1), 0.1, 0.9)


def similarity(first, second):
    return structural_similarity(first, second, data_range=1.0)


def box_mean(image):
    table = np.pad(image, ((1, 0), (1, 0))).cumsum(0, dtype=np.float64).cumsum(1)
    total = table[BOX:, BOX:] - table[:-BOX, BOX:] - table[BOX:, :-BOX] + table[:-BOX, :-BOX]
    return (total / BOX**2).astype(np.float32)


def box_mean_in_opencv(image):
    return cv2.blur(image, (BOX, BOX))[BOX // 2 : -(BOX // 2), BOX // 2 : -(BOX // 2)]


def to_planes(photo, matrix):
    warped = rs.warp(photo, matrix, axis=(0, 1))
    return np.ascontiguousarray(((warped.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1))


def to_planes_in_opencv(photo, matrix):
    columns_first = matrix[[1, 0]][:, [1, 0, 2]]
    warped = cv2.warpAffine(photo, columns_first, photo.shape[1::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    planes = np.empty((3, *photo.shape[:2]), np.float32)
    for plane, channel, mean, std in zip(planes, cv2.split(warped), MEAN.tolist(), STD.tolist()):
        cv2.addWeighted(channel, 1 / (255 * std), channel, 0, -mean / std, plane, cv2.CV_32F)
    return planes


def _floats(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def _photo():
    return cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (1200, 1600, 3), np.uint8), (5, 5), 1)


def _turn(degrees):
    cosine, sine, centre = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.array([599.5, 799.5])
    matrix = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
    matrix[:2, 2] = centre - matrix[:2, :2] @ centre
    return matrix


class Job(NamedTuple):
    """OpenCV's result may be `tolerance` away from the function's."""

    function: Callable
    arguments: Callable
    opencv: Callable | None = None
    tolerance: float = 1e-4


JOBS = {
    "edges: a Gaussian, two Sobel filters and hypot": Job(edges, lambda: [_floats(1200, 1600)], edges_in_opencv),
    "opening: a volume minus its grey opening of 5": Job(top_hat, lambda: [_floats(128, 128, 128)]),
    "rotation: a volume at order 1, then clipped": Job(rotated, lambda: [_floats(128, 128, 128)]),
    "structural_similarity": Job(similarity, lambda: [_floats(1200, 1600), _floats(1200, 1600, seed=1)]),
    "rgb2lab": Job(rgb2lab, lambda: [_floats(1200, 1600, 3)], lambda rgb: cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab), 1),
    "box mean through an integral image": Job(box_mean, lambda: [_floats(1200, 1600)], box_mean_in_opencv),
    "warp: a uint8 photo to normalised planes": Job(to_planes, lambda: [_photo(), _turn(15)], to_planes_in_opencv, 0.1),
}


def measure(job, rounds, warm_seconds):
    """The fused time in seconds, and the others as multiples of it."""
    arguments, fused = job.arguments(), rs.fuse(job.function)
    expected = job.function(*arguments)
    contenders = {"plain": lambda: job.function(*arguments)}
    if job.opencv:
        np.testing.assert_allclose(job.opencv(*arguments), expected, rtol=0, atol=job.tolerance)
        contenders["OpenCV"] = lambda: job.opencv(*arguments)
    race.warm_up(lambda: fused(*arguments), warm_seconds)
    np.testing.assert_allclose(fused(*arguments), expected, rtol=1e-5, atol=1e-4)
    ratios, seconds = race.race(contenders, lambda: fused(*arguments), rounds)
    return seconds, ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[*JOBS], help="the beginnings of names")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--warm-seconds", type=float, default=5)
    options = race.parse_options(parser)
    cv2.setNumThreads(race.THREADS)
    race.print_row("job", "fused, ms", "gain over plain", "gain over OpenCV", header=True)
    for name in [name for name in JOBS if name.startswith(tuple(options.only))]:
        seconds, ratios = measure(JOBS[name], options.rounds, options.warm_seconds)
        race.print_row(name, seconds * 1e3, ratios["plain"], ratios.get("OpenCV", ""))


if __name__ == "__main__":
    main()
