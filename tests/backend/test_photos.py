"""The kernel that resizes photos, against PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from restride.backend.llvm import photos

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif("+avx2" not in photos.host().features, reason="the kernel needs AVX2")

MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
extents = st.integers(32, 200)


def laid_out(array, is_planar):
    return (
        np.ascontiguousarray(array) if is_planar else np.ascontiguousarray(array.transpose(1, 2, 0)).transpose(2, 0, 1)
    )


@given(st.sampled_from([*MODES]), st.sampled_from([1, 3, 4]), st.tuples(*[extents] * 4), st.integers(0, 2), st.data())
def test_any_part_has_pytorchs_bits(method, channels, sizes, planar, data):
    height, width, *size = sizes
    random = np.random.default_rng(sizes)
    source = laid_out(random.integers(0, 256, (channels, height + 2, width + 3), np.uint8), planar == 2)[:, 1:-1, 3:]
    whole = torch.nn.functional.interpolate(
        torch.from_numpy(source)[None], size, mode=MODES[method], antialias=method != "nearest"
    )[0].numpy()
    rows, columns = data.draw(st.integers(1, size[0])), data.draw(st.integers(32, size[1]))
    top, left = data.draw(st.integers(0, size[0] - rows)), data.draw(st.integers(0, size[1] - columns))
    is_mirrored = data.draw(st.booleans())
    frame = laid_out(np.full((channels, rows + 2, columns + 2), 7, np.uint8), planar > 0)
    expected = frame.copy()
    expected[:, 1:-1, 1:-1] = whole[:, top : top + rows, left : left + columns][..., :: -1 if is_mirrored else 1]
    assert photos.resize(source, frame[:, 1:-1, 1:-1], method, size, (top, left), is_mirrored)
    np.testing.assert_array_equal(frame, expected)


@pytest.mark.parametrize("part", [np.s_[:, :31], np.s_[:, :, :15], np.s_[:, :, ::2]])
def test_what_does_not_suit_is_left_untouched(part):
    dest = np.ones((3, 40, 40), np.uint8)
    assert not photos.resize(np.zeros((3, 64, 64), np.uint8)[part], dest, "linear", (40, 40), (0, 0), False)
    assert dest.all()
