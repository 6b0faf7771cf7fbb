"""Draws docs/images/resize_weights.svg, by resizing the rows of an identity matrix in each dialect."""

from pathlib import Path

import numpy as np

import restride as rs
from restride.dialects import opencv, pillow, torch

CELLS, RESULTS = 10, 4
IMPULSES = np.eye(CELLS, dtype=np.float32)
SIZE = RESULTS, CELLS
LIBRARIES = {
    "rs.resize": [lambda m=m: rs.resize(IMPULSES, RESULTS, method=m) for m in ("nearest", "linear", "cubic", "area")],
    "Pillow": [lambda m=m: pillow.resize(IMPULSES, SIZE, m) for m in (0, 2, 3, 4)],
    "OpenCV": [lambda m=m: opencv.resize(IMPULSES, SIZE, interpolation=m) for m in (0, 1, 2, 3)],
    "PyTorch": [
        lambda m=m: torch.interpolate(IMPULSES[None, None], SIZE[::-1], mode=m)[0, 0]
        for m in ("nearest", "bilinear", "bicubic", "area")
    ],
}
LEFT, COLUMN, ROW, CELL, HEIGHT = 80, 170, 66, 15, 46
COLOURS = "#3f8fd8", "#e88a2b"


def panel(weights, x, y):
    yield f'<path d="M{x} {y}h{CELLS * CELL}" stroke="#888"/>'
    for result, colour in enumerate(COLOURS):
        for cell in np.flatnonzero(weights[:, result]):
            left, length = x + cell * CELL + 4 + 6 * result, -HEIGHT * weights[cell, result]
            yield f'<path d="M{left} {y}v{length:.1f}" stroke="{colour}" stroke-width="6"/>'


def main():
    marks = [
        f'<text x="{LEFT + column * COLUMN}" y="16">{name}</text>'
        for column, name in enumerate(("nearest", "linear", "cubic", "area"))
    ]
    for row, (name, resizes) in enumerate(LIBRARIES.items(), 1):
        marks.append(f'<text x="4" y="{10 + row * ROW}">{name}</text>')
        for column, resize in enumerate(resizes):
            marks += panel(resize(), LEFT + column * COLUMN, 10 + row * ROW)
    size = f'width="{LEFT + 4 * COLUMN}" height="{24 + 4 * ROW}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14" fill="#888">'
    (Path(__file__).parents[1] / "docs/images/resize_weights.svg").write_text("\n".join([opening, *marks, "</svg>\n"]))


if __name__ == "__main__":
    main()
