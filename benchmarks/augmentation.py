"""Augmentation pipelines on one thread, and through a data loader: `python -m benchmarks.augmentation`.

The first table is warm. In the second, each epoch has fresh workers, so warm-up counts. albumentations is optional.
"""

import argparse
import importlib.util
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

import restride as rs
from benchmarks import race
from benchmarks.pipelines import MEAN, PIPELINES, STD, pixels, v2

SAMPLES = {"monai": 4, "monai_affine": 2, "mixup": 4}
PHOTOS, FILES = 48, 64


def run(function, samples, seed):
    torch.manual_seed(seed)
    if hasattr(function, "set_random_state"):
        function.set_random_state(seed)
    start = time.perf_counter()
    for sample in samples:
        result = function(*sample)
    return (time.perf_counter() - start) / len(samples), result


def measure(name, rounds, warm_seconds):
    make, make_sample = PIPELINES[name]
    plain, random = make(), np.random.default_rng(0)
    fused, samples = rs.fuse(plain), [make_sample(random) for _ in range(SAMPLES.get(name, PHOTOS))]
    start, seed = time.perf_counter(), rounds
    while time.perf_counter() - start < warm_seconds:
        run(fused, samples, seed := seed + 1)
    times = []
    for seed in range(rounds):
        (theirs, expected), (ours, result) = run(plain, samples, seed), run(fused, samples, seed)
        for got, wanted in zip(tree_leaves(result), tree_leaves(expected), strict=True):
            assert (got.double() - wanted.double()).abs().mean() < 1e-3, name
        times.append((theirs, theirs / ours))
    return [statistics.median(column) for column in zip(*times)]


class Files(torch.utils.data.Dataset):
    """Without a transform it only decodes."""

    def __init__(self, paths, length, transform, takes_arrays=False):
        self.paths, self.length, self.transform, self.takes_arrays = paths, length, transform, takes_arrays

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        with Image.open(self.paths[index % len(self.paths)]) as file:
            array = np.array(file)
        if self.transform is None:
            return 0
        if self.takes_arrays:
            return torch.from_numpy(self.transform(image=array)["image"]).permute(2, 0, 1)
        return self.transform(torch.from_numpy(array).permute(2, 0, 1))


def albumentations_like(name):
    if not importlib.util.find_spec("albumentations"):
        return None
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations
    import cv2

    cv2.setNumThreads(1)
    colour = [albumentations.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1), albumentations.ToGray(p=0.2)] * (name == "colour")
    crop = [albumentations.RandomResizedCrop((224, 224)), albumentations.HorizontalFlip()]
    return albumentations.Compose([*crop, *colour, albumentations.Normalize(MEAN, STD)])


def images_a_second(dataset, options):
    loader = torch.utils.data.DataLoader(
        dataset, 32, num_workers=options.workers, multiprocessing_context=options.start_method
    )
    start = time.perf_counter()
    for _ in loader:
        pass
    return len(dataset) / (time.perf_counter() - start)


def race_loaders(options):
    with tempfile.TemporaryDirectory() as folder:
        random, paths = np.random.default_rng(0), [Path(folder, f"{number}.jpg") for number in range(FILES)]
        for path in paths:
            Image.fromarray(pixels(random)).save(path, quality=90)
        decoding = images_a_second(Files(paths, options.images, None), options)
        race.print_row("pipeline", "run by", "images a second", "with decoding left out", header=True)
        race.print_row("decoding alone", "Pillow", round(decoding), "")
        for name in ("crop", "colour"):
            plain = v2.Compose([v2.ToImage(), *PIPELINES[name][0]().transforms])
            peers = {"torchvision": plain, "restride": rs.fuse(plain), "albumentations": albumentations_like(name)}
            for peer, transform in peers.items():
                if transform is not None:
                    rate = images_a_second(Files(paths, options.images, transform, peer == "albumentations"), options)
                    race.print_row(
                        name, peer, round(rate), round(1 / (1 / rate - 1 / decoding)) if rate < decoding else ""
                    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[*PIPELINES, "loader"], choices=[*PIPELINES, "loader"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm-seconds", type=float, default=5)
    parser.add_argument("--images", type=int, default=2000, help="in an epoch")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--start-method", default="fork", choices=["fork", "spawn", "forkserver"])
    options = race.parse_options(parser)
    torch.set_num_threads(1)
    if "loader" in options.only:  # first, so that its workers inherit no kernel
        race_loaders(options)
        print()
    race.print_row("pipeline", "plain, ms", "gain", header=True)
    for name in [name for name in PIPELINES if name in options.only]:
        seconds, gain = measure(name, options.rounds, options.warm_seconds)
        race.print_row(name, seconds * 1e3, gain)


if __name__ == "__main__":
    main()
