"""Pipelines that resize, beside OpenCV, Pillow, PyTorch and torchvision: `python -m benchmarks.resizing`.

Each figure is a peer's time as a multiple of restride's, with the same threads.
"""

import argparse
import functools
import importlib

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import restride as rs
from benchmarks import race
from tests.support.vision import import_torchvision

import_torchvision()
vision = importlib.import_module("torchvision.transforms.v2.functional")

MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
PATCH = 14


def photo(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def planes(image):
    return torch.from_numpy(image).permute(2, 0, 1)


def letterbox(shrink):
    frame, side, height = photo(1080 // shrink, 1920 // shrink), 640 // shrink, 360 // shrink
    top = (side - height) // 2
    bottom = side - height - top

    @rs.fuse(strict=True, views=False)
    def ours(frame):
        x = rs.resize(frame[..., ::-1], (height, side), axis=(0, 1))
        x = np.pad(x, ((top, bottom), (0, 0), (0, 0)), constant_values=114)
        return x.transpose(2, 0, 1).astype(np.float32) / 255

    def with_opencv():
        x = cv2.copyMakeBorder(
            cv2.resize(frame, (side, height)), top, bottom, 0, 0, cv2.BORDER_CONSTANT, value=[114] * 3
        )
        return cv2.dnn.blobFromImage(x, 1 / 255, swapRB=True)[0]

    def with_torch():
        x = F.interpolate(planes(frame)[None], (height, side), mode="bilinear")[0]
        return F.pad(x.flip(0), (0, 0, top, bottom), value=114).contiguous().float().div_(255)

    return lambda: ours(frame), {"OpenCV": with_opencv, "PyTorch": with_torch}


def random_crop(shrink):
    image, side = photo(375 // shrink, 500 // shrink), 224 // shrink
    picture, mean, std = Image.fromarray(image), MEAN[:, None, None], STD[:, None, None]

    def on_new_crops(function):
        rng = np.random.default_rng(0)

        def call():
            height, width = (int(rng.integers(extent // 3, extent + 1)) for extent in image.shape[:2])
            top, left = (int(rng.integers(extent - n + 1)) for extent, n in zip(image.shape, (height, width)))
            return function(top, left, height, width)

        return call

    @rs.fuse(strict=True, views=False)
    def prepare(crop):
        x = rs.resize(crop, (side, side), axis=(0, 1), antialias=True)
        return (x[:, ::-1].transpose(2, 0, 1).astype(np.float32) - mean) / std

    def ours(top, left, height, width):
        return prepare(image[top : top + height, left : left + width])

    def with_pillow(top, left, height, width):
        x = picture.crop((left, top, left + width, top + height)).resize((side, side), Image.Resampling.BILINEAR)
        return (np.asarray(x)[:, ::-1].transpose(2, 0, 1).astype(np.float32, order="C") - mean) / std

    def with_torchvision(*crop):
        x = vision.horizontal_flip(vision.resized_crop(planes(image), *crop, [side, side], antialias=True))
        return vision.normalize(x.contiguous().float(), MEAN.tolist(), STD.tolist(), inplace=True)

    return on_new_crops(ours), {"Pillow": on_new_crops(with_pillow), "torchvision": on_new_crops(with_torchvision)}


def patches(shrink):
    image, rows, columns = photo(3000 // shrink, 4000 // shrink), 48 // shrink, 64 // shrink
    picture, size = Image.fromarray(image), (rows * PATCH, columns * PATCH)

    def cut(x):
        x = ((x.astype(np.float32) - MEAN) / STD).reshape(rows, PATCH, columns, PATCH, 3)
        return x.transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)

    @rs.fuse(strict=True, views=False)
    def ours(image):
        return cut(rs.resize(image, size, axis=(0, 1), method="cubic", antialias=True))

    def with_torch():
        x = F.interpolate(planes(image)[None], size, mode="bicubic", antialias=True)[0]
        x = vision.normalize(x.float(), MEAN.tolist(), STD.tolist(), inplace=True)
        return x.reshape(3, rows, PATCH, columns, PATCH).permute(1, 3, 0, 2, 4).reshape(rows * columns, -1)

    def with_pillow():
        return cut(np.asarray(picture.resize(size[::-1], Image.Resampling.BICUBIC)))

    return lambda: ours(image), {"Pillow": with_pillow, "PyTorch": with_torch}


def volume(shrink):
    side, depth = 256 // shrink, 300 // shrink
    scan = np.random.default_rng(0).integers(-1024, 3072, (2 * side, 2 * side, depth), np.int16)

    @rs.fuse(strict=True, views=False)
    def ours(scan):
        return np.clip(rs.resize(scan.astype(np.float32), (side, side, depth)), -1000, 1000) / 1000

    def with_torch():
        x = F.interpolate(torch.from_numpy(scan)[None, None].float(), (side, side, depth), mode="trilinear")
        return x[0, 0].clamp_(-1000, 1000).div_(1000)

    return lambda: ours(scan), {"PyTorch": with_torch}


def alone(shrink):
    frame, size = photo(1080 // shrink, 1920 // shrink), (720 // shrink, 1280 // shrink)
    peers = {
        "OpenCV": functools.partial(cv2.resize, frame, size[::-1]),
        "PyTorch": lambda: F.interpolate(planes(frame)[None], size, mode="bilinear")[0].permute(1, 2, 0),
    }
    return functools.partial(rs.resize, frame, size, axis=(0, 1)), peers


JOBS = {job.__name__: job for job in (letterbox, random_crop, patches, volume, alone)}
PEERS = "OpenCV", "Pillow", "PyTorch", "torchvision"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--shrink", type=int, default=1, help="divide every side by this, for a quick check")
    options = race.parse_options(parser)
    cv2.setNumThreads(race.THREADS)
    torch.set_num_threads(race.THREADS)
    race.print_row("job", "restride, ms", *PEERS, header=True)
    for name in options.only:
        ours, peers = JOBS[name](options.shrink)
        result = ours().astype(np.float32)
        for peer, call in peers.items():  # the libraries round differently, by a level or two
            error = abs(np.asarray(call()) - result).mean()
            assert error < 0.01 * np.ptp(result), f"{name}: {peer} differs by {error} on average"
        race.warm_up(ours, 3.0 / options.shrink)  # long enough for most sizes of a crop to have come once
        ratios, seconds = race.race(peers, ours, options.rounds)
        race.print_row(name, seconds * 1e3, *[ratios.get(peer, "-") for peer in PEERS])


if __name__ == "__main__":
    main()
