"""Measure a stain on the tissue of a tiled TIFF slide, into a Zarr array, in a job that can be stopped and resumed.

python examples/tissue_slide.py [slide.tif]

The default slide is made from scikit-image's CC0 micrograph of colon glands, saved on blank glass as a pyramid.
"""

import sys

import numpy as np
import tifffile
import zarr
from scipy import ndimage
from skimage import color, data

import restride as rs

WINDOW, RADIUS = 128, 4
GLASS = 240


def stain(tiles):
    """The amount of the brown stain, smoothed."""
    brown = color.rgb2hed(tiles)[..., 2:].astype(np.float32)
    return ndimage.uniform_filter(brown, 2 * RADIUS + 1, axes=(1, 2))


def save_slide(path):
    pixels = np.pad(data.immunohistochemistry(), ((200, 312), (400, 624), (0, 0)), constant_values=255)
    layout = {"tile": (128, 128), "compression": "zlib", "photometric": "rgb"}
    with tifffile.TiffWriter(path) as writer:
        writer.write(pixels, subifds=1, **layout)
        writer.write(pixels[::8, ::8], subfiletype=1, **layout)
    return path


with tifffile.TiffFile(sys.argv[1] if len(sys.argv) > 1 else save_slide("slide.tif")) as file:
    slide = file.series[0]
    tissue = slide.levels[-1].asarray().min(-1) < GLASS
    out = zarr.open_array("stain.zarr", mode="a", shape=slide.shape[:2], chunks=(256, 256), dtype="float32")
    rs.map_tiles(
        stain,
        slide,
        (WINDOW, WINDOW),
        axis=(0, 1),
        overlap=2 * RADIUS,
        margin=RADIUS,
        where=tissue,
        batch_size=8,
        finish=lambda block: block[..., 0],
        out=out,
        resume="stain.progress",
    )
    if len(sys.argv) == 1:
        np.testing.assert_allclose(out[:], stain(slide.asarray()[None])[0, ..., 0], atol=1e-6)
print(f"stain.zarr has {out.shape} pixels, of which {tissue.mean():.0%} are tissue")
