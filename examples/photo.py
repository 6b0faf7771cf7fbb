"""A photo made ready for a vision transformer: resized as Pillow does it, padded, normalised and cut, in one pass."""

import timeit

import numpy as np
from PIL import Image
from skimage import data

import restride as rs
from restride.dialects import pillow

MEAN = np.float32([123.675, 116.28, 103.53]).reshape(3, 1, 1)
STD = np.float32([58.395, 57.12, 57.375]).reshape(3, 1, 1)
SIDE, PATCH = 448, 16


def fitted(photo):
    """The width and height at which the longer side is `SIDE`."""
    height, width, _ = photo.shape
    return width * SIDE // max(height, width), height * SIDE // max(height, width)


def to_patches(image):
    height, width, _ = image.shape
    x = np.pad(image, ((0, SIDE - height), (0, SIDE - width), (0, 0)), constant_values=114)
    x = (x.transpose(2, 0, 1).astype(np.float32) - MEAN) / STD
    x = x.reshape(3, SIDE // PATCH, PATCH, SIDE // PATCH, PATCH)
    return x.transpose(1, 3, 0, 2, 4).reshape(-1, 3 * PATCH * PATCH)


def usual(photo):
    return to_patches(np.asarray(Image.fromarray(photo).resize(fitted(photo), Image.Resampling.BICUBIC)))


@rs.fuse(strict=True)
def fused(photo):
    return to_patches(pillow.resize(photo, fitted(photo), Image.Resampling.BICUBIC))


def main():
    photo = data.hubble_deep_field()  # NASA, public domain
    patches = fused(photo)
    assert patches.tobytes() == usual(photo).tobytes()
    print(f"{photo.dtype}{list(photo.shape)} -> {patches.dtype}{list(patches.shape)}, bit-equal to NumPy and Pillow")
    theirs, ours = (min(timeit.repeat(lambda f=f: f(photo), number=1, repeat=30)) for f in (usual, fused))
    print(fused.explain(photo))
    print(f"Pillow and NumPy {theirs * 1e3:.2f} ms, restride {ours * 1e3:.2f} ms: {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
