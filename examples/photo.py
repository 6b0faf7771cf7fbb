"""A photo made ready for a vision transformer: ordinary NumPy code, run as one pass."""

import timeit

import numpy as np
from skimage import data

import restride as rs

MEAN = np.float32([123.675, 116.28, 103.53]).reshape(3, 1, 1)
STD = np.float32([58.395, 57.12, 57.375]).reshape(3, 1, 1)
PATCH = 16


def to_patches(photo):
    height, width, _ = photo.shape
    x = np.pad(photo, ((0, -height % PATCH), (0, -width % PATCH), (0, 0)), constant_values=114)
    x = (x[..., ::-1].transpose(2, 0, 1).astype(np.float32) - MEAN) / STD
    x = x.reshape(3, x.shape[1] // PATCH, PATCH, x.shape[2] // PATCH, PATCH)
    return x.transpose(1, 3, 0, 2, 4).reshape(-1, 3 * PATCH * PATCH)


def main():
    photo = data.hubble_deep_field()  # NASA, public domain
    fused = rs.fuse(to_patches)
    patches = fused(photo)
    assert patches.tobytes() == to_patches(photo).tobytes()
    print(f"{photo.dtype}{list(photo.shape)} -> {patches.dtype}{list(patches.shape)}, bit-equal to NumPy")
    print(fused.explain(photo))
    theirs, ours = (min(timeit.repeat(lambda f=f: f(photo), number=1, repeat=30)) for f in (to_patches, fused))
    print(f"NumPy {theirs * 1e3:.2f} ms, restride {ours * 1e3:.2f} ms: {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
