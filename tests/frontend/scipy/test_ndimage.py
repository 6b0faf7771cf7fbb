"""SciPy's filters and warps under `fuse`, against SciPy itself."""

import random
import warnings

import numpy as np
import pytest
from capturing import captured, wait_for_the_compiler
from chains import as_users_hold_it

import restride as rs
from restride.frontend.log import programs
from restride.runtime import warmup

ndimage = pytest.importorskip("scipy.ndimage")

FILTER_MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
WARP_MODES = [*FILTER_MODES, "grid-constant", "grid-wrap", "grid-mirror"]
DTYPES = [*map(np.dtype, ("float32", "float32", "float64", "uint8", "uint8", "int8", "int16", "uint16"))]
DTYPES += map(np.dtype, ("int32", "uint32", "int64"))


def image(rng, *, dtypes=DTYPES, odd_values=True, least_rank=1):
    generator, dtype = np.random.default_rng(rng.randrange(2**32)), np.dtype(rng.choice(dtypes))
    shape = [rng.choice([1, 2, 3, 5, 8, 11, 20]) for _ in range(rng.choice([least_rank, 2, 2, 3]))]
    if dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return generator.integers(max(low, -30_000), min(high, 60_000), shape, dtype, endpoint=True)
    x = generator.uniform(-100, 100, shape).astype(dtype)
    if odd_values and rng.random() < 0.3:
        x.flat[generator.integers(0, x.size, 3)] = rng.choices([np.nan, np.inf, -np.inf], k=3)
    return x


def border(rng, x, modes=FILTER_MODES, *, whole=False):
    is_whole = whole and x.dtype.kind != "f"
    cval = rng.choice([0, 1] if x.dtype.kind == "b" else [0, 7] if is_whole else [0, 7, -2.5])
    return {"mode": rng.choice(modes), "cval": cval}


def origin(rng, width):
    return rng.randint(-(width // 2), (width - 1) // 2)


def window(rng, x, widths=(1, 2, 3, 3, 4, 5)):
    shape = [rng.choice(widths) for _ in x.shape]
    cells = np.random.default_rng(rng.randrange(999)).random(shape) < rng.choice([0.4, 0.9])
    cells.flat[rng.randrange(cells.size)] = True
    return cells, [origin(rng, width) for width in shape]


def output(rng, x):
    """Sums of what is not finite have no integer."""
    return rng.choice([None, None, np.float32, np.float64, *[np.int16] * bool(np.isfinite(x).all())])


def along_an_axis(rng):
    x, width = image(rng), rng.choice([1, 2, 3, 3, 4, 5, 7, 8, 9, 13, 24])
    weights = np.array([rng.choice([0, 1, rng.uniform(-1, 1), rng.uniform(-1, 1)]) for _ in range(width)])
    weights = weights + rng.choice([0, 1, -1]) * weights[::-1]
    options = {"axis": rng.randrange(-x.ndim, x.ndim), "origin": origin(rng, width), "output": output(rng, x)}
    return rng.choice(["correlate1d", "convolve1d"]), x, [weights], options | border(rng, x)


def in_a_window(rng):
    x = image(rng)
    cells, origins = window(rng, x)
    weights = cells * np.random.default_rng(1).uniform(-1, 1, cells.shape)
    return (
        rng.choice(["correlate", "convolve"]),
        x,
        [weights],
        {"origin": origins, "output": output(rng, x)} | border(rng, x),
    )


def named_filters(rng):
    x = image(rng)
    name, arguments = rng.choice(
        [
            ("gaussian_filter", [rng.choice([0.5, 1, 2.2]), rng.choice([0, 0, 1, 2])]),
            ("gaussian_laplace", [0.7]),
            ("sobel", [rng.randrange(x.ndim)]),
            ("prewitt", []),
            ("laplace", []),
        ]
    )
    return name, x, arguments, border(rng, x)


def means(rng):
    x = image(rng)
    sizes = [rng.choice([1, 2, 3, 4, 7, 13, 31, 70]) for _ in x.shape]
    options = {"origin": [origin(rng, size) for size in sizes], "output": rng.choice([None, np.float64])}
    return "uniform_filter", x, [sizes], options | border(rng, x, whole=True)


def flat_extremes(rng):
    x = image(rng, dtypes=[*DTYPES, bool], odd_values=False)
    sizes = [rng.choice([1, 2, 3, 4, 5, 13, 31, 70]) for _ in x.shape]
    name = rng.choice(["minimum_filter", "maximum_filter", "grey_erosion", "grey_dilation", "grey_opening"])
    options = {"origin": [origin(rng, size) for size in sizes], "output": rng.choice([None, None, np.float64])}
    return name, x, [sizes], options | border(rng, x, whole=True)


def shaped_extremes(rng):
    x = image(rng, dtypes=[*DTYPES, bool])
    cells, origins = window(rng, x, (1, 2, 3, 4, 7, 9) if x.ndim < 3 else (1, 2, 3, 5))
    options = {"footprint": cells, "origin": origins} | border(rng, x, whole=True)
    if cells.all() or (x.dtype.kind != "b" and rng.random() < 0.4):
        x = x.astype(np.uint8) if x.dtype.kind == "b" else x
        options["structure"] = np.random.default_rng(2).uniform(-9, 9, cells.shape)
    return rng.choice(["grey_erosion", "grey_dilation"]), x, [], options


def binary(rng):
    x = image(rng, dtypes=[bool, bool, np.uint8, np.float32])
    generator = np.random.default_rng(rng.randrange(999))
    x[generator.random(x.shape) < rng.choice([0.05, 0.9])] = 0
    cells, origins = window(rng, x, (1, 2, 3, 3, 4, 7))
    options = {"iterations": rng.choice([1, 1, 2, 3]), "border_value": rng.randrange(2)}
    options |= rng.choice([{}, {"structure": cells, "origin": origins}])
    options |= rng.choice([{}, {}, {"mask": generator.random(x.shape) < 0.7}])
    if options["iterations"] > 1 and "structure" in options:  # SciPy's other way reads outside a narrow array
        options["brute_force"] = any(np.less(x.shape, cells.shape))
    return rng.choice(["binary_erosion", "binary_dilation", "binary_opening"]), x, [], options


def sampling(rng, x):
    kinds = [None, None, np.float64, np.float32, np.uint8, np.int16, np.int32]
    return {"order": rng.randrange(2), "output": rng.choice(kinds)} | border(rng, x, WARP_MODES)


def position(rng):
    return rng.choice([rng.randint(-45, 45), rng.randint(-45, 45) / 2, rng.uniform(-3, 12), rng.randint(-30, 90) / 10])


def at_coordinates(rng):
    x, shape = image(rng), rng.choice([(40,), (5, 9), (2, 3, 4)])
    options = sampling(rng, x)
    odd = [np.nan, -1e30, -np.inf] + [np.inf, 1e30] * (options["mode"] in ("constant", "nearest", "mirror"))
    values = [rng.choice(odd) if rng.random() < 0.03 else position(rng) for _ in range(x.ndim * np.prod(shape))]
    return "map_coordinates", x, [np.reshape(values, (x.ndim, *shape)).astype(rng.choice("fd"))], options


def by_a_matrix(rng):
    x = image(rng)
    entries = [rng.choice([0, 1, -1, 0.1, 0.3, rng.uniform(-2, 2)]) for _ in range(x.ndim**2)]
    arguments = [np.reshape(entries, (x.ndim, x.ndim)), [position(rng) for _ in x.shape]]
    return "affine_transform", x, [*arguments, tuple([rng.randint(1, 17) for _ in x.shape])], sampling(rng, x)


def named_warps(rng):
    x = image(rng, least_rank=2)
    name, arguments, options = rng.choice(
        [
            ("shift", [[position(rng) for _ in x.shape]], {}),
            ("zoom", [[rng.choice([0.6, 1.0, 1.7, 2, 3]) for _ in x.shape]], {"grid_mode": rng.random() < 0.5}),
            ("rotate", [rng.choice([90, 45, -20.5, 180]), rng.sample(range(x.ndim), 2), rng.random() < 0.5], {}),
        ]
    )
    return name, x, arguments, options | sampling(rng, x)


KINDS = [along_an_axis, in_a_window, named_filters, means, flat_extremes, shaped_extremes, binary]
KINDS += [at_coordinates, by_a_matrix, named_warps]


def assert_like(got, expected, note=""):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
    if expected.dtype.kind == "f":
        scale = abs(expected[np.isfinite(expected)]).max(initial=1)
        tolerance = np.finfo(expected.dtype).eps * (1 if expected.dtype == np.float32 else 64)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, err_msg=note)
    else:
        np.testing.assert_array_equal(got, expected, err_msg=note)


def check_draw(kind, seed, strict=True):
    rng = random.Random(seed)
    name, x, arguments, options = kind(rng)
    if (held := as_users_hold_it(rng, x)).dtype.isnative and any(held.strides):
        x = held
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(ndimage, name)(x, *arguments, **options)
        got = rs.fuse(lambda x: getattr(ndimage, name)(x, *arguments, **options), strict=strict)(x)
    assert_like(got, expected, f"seed {seed}: {name} of {x.dtype}{x.shape}, {arguments}, {options}")


def test_random_calls_give_scipys_values(backend, scale):
    for seed in range({"numpy": 40, "llvm": len(KINDS)}.get(backend, 1) * scale):
        check_draw(KINDS[seed % len(KINDS)], seed + 1000 * len(backend))


@pytest.mark.parametrize("kind", KINDS)
def test_scipy_runs_the_lines_of_a_cold_program(kind, scale):
    for seed in range(2 * scale):
        with captured("tiny"):
            check_draw(kind, seed, strict=False)


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_a_chain_is_one_plan_whose_passes_are_its_filters():
    def edges(x):
        smooth = ndimage.gaussian_filter(x, 0.7)
        return np.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))

    explanation = rs.fuse(edges).explain(noise(200, 300))
    assert not explanation.breaks and explanation.passes <= 5


@pytest.mark.parametrize("axes", [(0, 1), (1, 2), (0, 2)])
def test_a_volume_is_rotated_and_clipped_in_one_pass(axes):
    explanation = rs.fuse(lambda x: ndimage.rotate(x, 20, axes, order=1).clip(0.2, 0.8)).explain(noise(40, 50, 60))
    assert not explanation.breaks and explanation.passes == 1


@pytest.mark.parametrize("name", ["uniform_filter1d", "maximum_filter1d"])
def test_a_wide_window_takes_few_passes(name):
    assert rs.fuse(lambda x: getattr(ndimage, name)(x, 501)).explain(noise(20, 2000)).passes <= 5


def test_new_weights_and_matrices_make_no_program(without_compiling):
    @rs.fuse
    def job(x, sigma, angle):
        return ndimage.rotate(ndimage.gaussian_filter(x, sigma, radius=2), angle, reshape=False, order=1, cval=angle)

    job(noise(9, 8), 1.0, 10.0)
    count = len(programs._programs)
    assert_like(job(noise(9, 8), 0.8, 33.0), job.__wrapped__(noise(9, 8), 0.8, 33.0))
    assert len(programs._programs) == count


def test_arguments_that_scipy_looks_at_are_no_break(without_compiling):
    def job(x, footprint, matrix):
        return ndimage.affine_transform(ndimage.grey_dilation(x, footprint=footprint), matrix, order=1)

    arguments = noise(9, 8), np.eye(3, dtype=bool), np.array([[1, 0.2, -1], [0, 0.9, 2], [0, 0, 1]])
    assert_like(rs.fuse(job, strict=True)(*arguments), job(*arguments))


def _spoilt(x):
    x[3, 2] = np.nan
    return x


@pytest.mark.parametrize("name", ["uniform_filter", "minimum_filter"])
@pytest.mark.parametrize(
    "before",
    [
        lambda x: np.log(x - 0.1),
        lambda x: np.sqrt(x - 0.1),
        lambda x: x / np.floor(x * 5) * 0,
        lambda x: x * 1e30 * 1e9 - x * 1e30 * 1e9,
        lambda x: _spoilt(x * 2),
        _spoilt,
        lambda x: ndimage.shift(x, 2, order=0, cval=np.nan),
        lambda x: ndimage.map_coordinates(x, np.where(np.indices(x.shape) == 3, np.nan, 1), order=1, mode="nearest"),
        lambda x: ndimage.correlate1d(x, [3e38, 3e38]) * 0,
    ],
)
def test_nan_that_a_chain_makes_spreads_as_in_scipy(name, before, without_compiling):
    def job(x):
        return getattr(ndimage, name)(before(x), 3)

    with np.errstate(all="ignore"):
        expected = job(noise(12, 14))
        assert np.isnan(before(noise(12, 14))).any()
        assert_like(rs.fuse(job)(noise(12, 14)), expected)


def test_nan_that_is_written_between_two_filters_is_seen(without_compiling):
    def job(x):
        first = ndimage.uniform_filter(x, 3)
        return first, ndimage.uniform_filter(_spoilt(x), 3)

    for got, expected in zip(rs.fuse(job)(noise(12, 14)), job(noise(12, 14))):
        assert_like(got, expected)


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (lambda x: ndimage.zoom(x, 2, order=3, prefilter=False), "splines"),
        (lambda x: ndimage.rotate(x[None], 20, (1, 2), order=0, output=np.uint64), "uint64"),
        (lambda x: ndimage.median_filter(x, 3), "not an operation"),
        (lambda x: ndimage.minimum_filter(_spoilt(x), 3), "NaN"),
        (lambda x: ndimage.uniform_filter(x * 99, 3, np.uint8), "running sum"),
        (lambda x: ndimage.binary_dilation(x > 0.9, iterations=0), "repeats"),
        (lambda x: ndimage.binary_fill_holes(x > 0.3), "repeats"),
        (lambda x: ndimage.shift(x, 1.5, output=x, order=1), "writes into one of its operands"),
        (lambda x: ndimage.correlate1d(x[1:], [1, 2, 3], 0, output=x[:-1]), "writes into one of its operands"),
    ],
)
def test_what_is_not_supported_is_a_break(job, reason, without_compiling):
    assert_like(rs.fuse(job)(noise(12, 14)), job(noise(12, 14)))
    with pytest.raises(rs.FusionError, match=reason):
        rs.fuse(job, strict=True)(noise(12, 14))


@pytest.mark.parametrize(
    "job",
    [
        lambda x: ndimage.gaussian_filter(x.astype(np.float16), 1),
        lambda x: ndimage.correlate1d(x, [1, 2], cval="a"),
        lambda x: ndimage.correlate1d(x, [1, 2], origin=0.0),
        lambda x: ndimage.sobel(x, output=np.broadcast_to(x[0], x.shape)),
        lambda x: ndimage.rotate(x[None], 20, (1, 2), order=1, mode="none"),
        lambda x: ndimage.rotate(x[None], 20, (1, 2), order=1.0),
        lambda x: ndimage.uniform_filter(x, 3, mode="grid-wrap", origin=2),
    ],
)
def test_errors_are_scipys(job, without_compiling):
    with pytest.raises(Exception) as expected:
        job(noise(12, 14))
    with pytest.raises(expected.type):
        rs.fuse(job)(noise(12, 14))


@pytest.mark.parametrize(
    "job",
    [
        lambda x: ndimage.gaussian_filter(x[:0], 1),
        lambda x: ndimage.affine_transform(x, np.zeros((2, 2)), 1.5, order=1),
        lambda x: ndimage.affine_transform(x, np.eye(2), output_shape=(0, 3), order=1),
        lambda x: ndimage.gaussian_filter(x.astype(">f4"), 1),
        lambda x: ndimage.sobel(x + 1j * x).imag,
        lambda x: ndimage.maximum_filter(x, 3, output=x),
        lambda x: ndimage.laplace(x, output=np.empty((14, 24), np.float32)[:, ::2].T),
        lambda x: ndimage.gaussian_filter1d(x, 20),
    ],
)
def test_odd_arrays(job, without_compiling):
    assert_like(rs.fuse(job)(noise(12, 14)), job(noise(12, 14)))


def test_under_default_settings_scipy_runs_the_lines_and_then_a_kernel_does():
    def job(x):
        turned = ndimage.rotate(x * 2, 30, (1, 2), reshape=False, order=0)
        return ndimage.binary_dilation(ndimage.uniform_filter1d(turned, 3) > 1, np.ones((1, 1, 2)), iterations=2)

    x, fused = noise(4, 100, 100), rs.fuse(job)
    assert warmup.can_compile()
    for _ in range(2):
        with captured("compiled"):
            assert_like(fused(x), job(x))
            wait_for_the_compiler()
    assert [program.kernel is not None for program in programs._programs.values()] == [True]


@pytest.mark.parametrize("name", ["similarity", "gaussian", "sobel", "resize", "opening"])
def test_scikit_image_fuses_through_its_own_code(name, without_compiling):
    skimage = pytest.importorskip("skimage")
    job = {
        "similarity": lambda x: skimage.metrics.structural_similarity(x, x * x, data_range=1.0, full=True)[1],
        "gaussian": lambda x: skimage.filters.gaussian(x, 1.5),
        "sobel": skimage.filters.sobel,
        "resize": lambda x: skimage.transform.resize(x, (11, 13), clip=False),
        "opening": lambda x: skimage.morphology.opening(x, skimage.morphology.disk(3)),
    }[name]
    expected = job(noise(30, 40))
    np.testing.assert_allclose(rs.fuse(job, strict=True)(noise(30, 40)), expected, atol=1e-6)
