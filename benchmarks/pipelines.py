"""Augmentation pipelines as their users write them, and inputs for each."""

import numpy as np
import torch

from tests.support.vision import import_torchvision

import_torchvision()

from torchvision import tv_tensors  # noqa: E402
from torchvision.transforms import v2  # noqa: E402

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def pixels(random, height=None, width=None):
    """A smooth picture with some noise, with its channels last. Sizes vary as those of photos on the web do."""
    long, short = int(random.integers(400, 641)), int(random.integers(300, 481))
    height, width = (height, width) if height else (short, long) if random.random() < 0.75 else (long, short)
    rows, columns = np.arange(height)[:, None, None], np.arange(width)[:, None]
    waves = np.sin(rows * random.uniform(0, 0.05, 3)) * np.cos(columns * random.uniform(0, 0.05, 3) + 1)
    return (waves * 110 + 112 + random.integers(0, 32, (height, width, 3))).astype(np.uint8)


def photo(random):
    return (tv_tensors.Image(torch.from_numpy(pixels(random)).permute(2, 0, 1)),)


def photo_and_mask(random):
    (image,) = photo(random)
    return image, tv_tensors.Mask((image[:1] // 16).contiguous())


def batch(random):
    return torch.from_numpy(random.random((64, 3, 224, 224), np.float32)), torch.from_numpy(random.integers(0, 100, 64))


def volumes(random):
    from monai.data import MetaTensor

    image = torch.from_numpy(random.normal(0, 300, (1, 160, 160, 128)).astype(np.float32))
    return ({"image": MetaTensor(image), "label": MetaTensor((image > 200).float())},)


def _finish():
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def _classifying(*middle, after=()):
    return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *middle, *_finish(), *after])


def _segmenting_volumes():
    from monai import transforms

    both = ["image", "label"]
    return transforms.Compose(
        [
            transforms.ScaleIntensityRanged("image", -175, 250, 0.0, 1.0, clip=True),
            transforms.RandSpatialCropd(both, (96, 96, 96), random_size=False),
            *[transforms.RandFlipd(both, 0.5, axis) for axis in range(3)],
            transforms.RandRotate90d(both, 0.5),
            transforms.RandScaleIntensityd("image", 0.1, prob=1.0),
            transforms.RandShiftIntensityd("image", 0.1, prob=1.0),
        ]
    )


def _warping_volumes():
    from monai import transforms

    both, modes = ["image", "label"], ["bilinear", "nearest"]
    warp = transforms.RandAffined(both, (96, 96, 96), 1.0, (0.3, 0.3, 0.3), scale_range=(0.1, 0.1, 0.1), mode=modes)
    return transforms.Compose([transforms.ScaleIntensityRanged("image", -175, 250, 0.0, 1.0, clip=True), warp])


PIPELINES = {
    "crop": (_classifying, photo),
    "colour": (lambda: _classifying(v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.RandomGrayscale(0.2)), photo),
    "blur": (lambda: _classifying(v2.GaussianBlur(9), v2.RandomSolarize(128, 0.2), after=[v2.RandomErasing()]), photo),
    "affine": (
        lambda: v2.Compose(
            [
                v2.RandomAffine(15, (0.1, 0.1), (0.8, 1.2), interpolation=v2.InterpolationMode.BILINEAR),
                v2.CenterCrop(224),
                *_finish(),
            ]
        ),
        photo,
    ),
    "mask": (
        lambda: v2.Compose([v2.RandomResize(520, 1040), v2.RandomCrop(480), v2.RandomHorizontalFlip(), *_finish()]),
        photo_and_mask,
    ),
    "monai": (_segmenting_volumes, volumes),
    "monai_affine": (_warping_volumes, volumes),
    "mixup": (lambda: v2.Compose([v2.MixUp(num_classes=100), v2.Normalize(MEAN, STD)]), batch),
    "randaugment": (lambda: _classifying(v2.RandAugment()), photo),
    "trivial": (lambda: _classifying(v2.TrivialAugmentWide()), photo),
}
"""For each name: what makes the pipeline, and what makes its arguments from a generator."""
