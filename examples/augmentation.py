"""A torchvision pipeline, unchanged, in the workers of a data loader: `python examples/augmentation.py [folder]`.

The folder has a subfolder of pictures for each class. Without one, the pictures are noise.
"""

import sys

import torch
from torchvision import datasets
from torchvision.transforms import v2

import restride as rs


def main(folder=None):
    transform = rs.fuse(
        v2.Compose(
            [
                v2.ToImage(),
                v2.RandomResizedCrop(224),
                v2.RandomHorizontalFlip(),
                v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )
    )
    if folder is None:
        dataset = datasets.FakeData(64, (3, 375, 500), transform=transform)
    else:
        dataset = datasets.ImageFolder(folder, transform)
    loader = torch.utils.data.DataLoader(dataset, 32, shuffle=True, num_workers=2, persistent_workers=True)
    for images, labels in loader:
        print(tuple(images.shape), images.dtype, labels[:4].tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
