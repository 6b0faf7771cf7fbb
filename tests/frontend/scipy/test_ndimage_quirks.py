"""Where SciPy's result is not that of a plain window, a fused call leaves the work to it."""

import numpy as np
import pytest

import restride as rs

ndimage = pytest.importorskip("scipy.ndimage")

pytestmark = pytest.mark.usefixtures("without_compiling")

X = np.random.default_rng(0).random((20, 24))
ONE_VALUE = np.broadcast_to(5.0, X.shape)
TIMES = (X * 1e6).astype(np.int64) + 1_700_000_000_000_000_000


@pytest.mark.parametrize(
    ("job", "x", "reason"),
    [
        (lambda x: ndimage.correlate(x, np.ones((3, 3)), cval=2), ONE_VALUE, "broadcast value"),
        (lambda x: ndimage.minimum_filter(x, footprint=np.eye(3)), ONE_VALUE, "broadcast value"),
        (lambda x: ndimage.binary_dilation(x > 0.95, iterations=3, mask=x), X, "mask"),
        (lambda x: ndimage.binary_dilation(x > 0.95, iterations=2, mask=(x > 0.2) * 256), X, "mask"),
        (lambda x: ndimage.uniform_filter(x, 3), TIMES, "running sum"),
        (lambda x: ndimage.uniform_filter(-x, 3), TIMES, "running sum"),
    ],
)
def test_a_quirk_is_a_break(job, x, reason):
    np.testing.assert_array_equal(rs.fuse(job)(x), job(x), strict=True)
    with pytest.raises(rs.FusionError, match=reason):
        rs.fuse(job, strict=True)(x)


@pytest.mark.parametrize(
    "job",
    [
        lambda x: ndimage.correlate(np.broadcast_to(x[0], x.shape), np.ones((3, 3)), np.int16),
        lambda x: ndimage.binary_dilation(x > 0.95, mask=x),
        lambda x: ndimage.binary_dilation(x > 0.95, iterations=3, mask=(x * 255).astype(np.uint8) & 129),
        lambda x: ndimage.uniform_filter((x * 1e12).astype(np.int64), 3),
    ],
)
def test_its_neighbours_still_fuse(job):
    np.testing.assert_array_equal(rs.fuse(job, strict=True)(X), job(X), strict=True)
