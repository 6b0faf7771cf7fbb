"""Filter a photo of awkward size tile by tile, and draw the tile grid and the seams.

python examples/tiled_filter.py [picture.jpg]
"""

import itertools
import sys

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage import data, filters

import restride as rs

WINDOW, OVERLAP = 112, 44
SIGMA, RADIUS = 2.0, 8


def blur(images):
    return filters.gaussian(images, (0, SIGMA, SIGMA, 0), truncate=RADIUS / SIGMA)


def auto_levels(tiles):
    """Each tile gets its own levels, so neighbours disagree, as they do under a model with normalisation layers."""
    mean, spread = tiles.mean((1, 2), keepdims=True), tiles.std((1, 2), keepdims=True)
    return np.clip(0.5 + 0.2 * (tiles - mean) / spread, 0, 1)


def starts(extent):
    return rs.unfold(np.arange(extent), WINDOW, WINDOW - OVERLAP, edge="shift")[:, 0]


def roughness_at_seams(image):
    """The mean step in brightness across the left edges of the tiles."""
    columns = starts(image.shape[1])[1:]
    return np.abs(image[:, columns] - image[:, columns - 1]).mean()


def draw(path, photo, pictures):
    figure = Figure(figsize=(9, 6.3), layout="constrained")
    panels = figure.subplots(2, 2).flat
    grid = f"{photo.shape[0]} x {photo.shape[1]}, tiles of {WINDOW}, overlap {OVERLAP}"
    for panel, (title, picture) in zip(panels, ({grid: photo} | pictures).items()):
        panel.imshow(picture.clip(0, 1))
        panel.set_title(title)
        panel.set_axis_off()
    for row, column in itertools.product(*map(starts, photo.shape[:2])):
        corner = column - 0.5, row - 0.5
        figure.axes[0].add_patch(Rectangle(corner, WINDOW, WINDOW, facecolor="#ffffff1c", edgecolor="white"))
    figure.savefig(path, dpi=90)


def main(path="tiled_filter.jpg"):
    photo = data.chelsea()[:293].astype(np.float32) / 255  # 293 x 451
    tiling = {"window": (WINDOW, WINDOW), "overlap": OVERLAP, "axis": (0, 1), "batch_size": 4}

    # A filter that sees no further than the margin gives what it would on the whole photo.
    blurred = rs.map_tiles(blur, photo, margin=RADIUS, **tiling)
    np.testing.assert_allclose(blurred, blur(photo[None])[0], atol=1e-6)

    # One that sees the whole tile leaves seams, which weights hide.
    pictures = {
        'No blending: reduce="last"': rs.map_tiles(auto_levels, photo, reduce="last", **tiling),
        'Plain mean: reduce="mean"': rs.map_tiles(auto_levels, photo, **tiling),
        'Blended: weights="hann"': rs.map_tiles(auto_levels, photo, weights="hann", **tiling),
    }
    steps = [roughness_at_seams(picture) for picture in pictures.values()]
    assert steps == sorted(steps, reverse=True)
    for title, step in zip(pictures, steps):
        print(f"{title}: mean step across seams {step:.4f}")
    draw(path, photo, pictures)


if __name__ == "__main__":
    main(*sys.argv[1:])
