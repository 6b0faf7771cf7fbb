"""`vjp`: the exact adjoint of every linear chain, and PyTorch's or finite differences' slope for the rest."""

import random

import chains
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs
from restride.testing import check_grad
from tests.support.fusing import fuse_to_new

EXAMPLES = {"numpy": 40, "llvm": 8, "opencl": 1, "cuda": 10}
FLOAT64 = np.dtype("float64")


def whole(*shape, dtype="float64"):
    return np.random.default_rng([len(shape), *shape]).integers(-9, 10, shape).astype(dtype)


def noise(*shape):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape)


def linear_chain(rng, largest):
    """A chain, and its linear part by NumPy: a constant border makes the chain itself affine."""
    chain = chains.random_chain(rng, [FLOAT64], chains.LINEAR, largest=largest, whole=True)

    def by_numpy(x):
        for step in chain.steps:
            x = np.asarray(step.theirs(x))
        return x

    return chain, lambda x: by_numpy(x) - by_numpy(np.zeros_like(x))


def test_the_adjoint_identity_is_exact(backend, scale):
    @settings(max_examples=EXAMPLES[backend] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        chain, linear = linear_chain(rng, 4000)
        numbers = np.random.default_rng(seed)
        cotangent, probe = (
            np.asarray(numbers.integers(-999, 1000, a.shape), float) for a in (chain.expected, chain.input)
        )
        result, pullback = rs.vjp(chain.apply, chain.input)
        (gradient,) = pullback(cotangent)
        np.testing.assert_array_equal(result, chain.expected, err_msg=repr(chain))
        assert (gradient.shape, gradient.dtype) == (chain.input.shape, FLOAT64), chain
        assert np.sum(gradient * probe) == np.sum(cotangent * linear(probe)), chain

    check()


@pytest.mark.usefixtures("without_compiling")
def test_the_gradient_of_a_pullback_is_the_chain_itself(scale):
    for rng in map(random.Random, range(15 * scale)):
        chain, linear = linear_chain(rng, 1000)
        cotangent, probe = (chains.values(rng, a.shape, FLOAT64, whole=True) for a in (chain.expected, chain.input))
        _, twice = rs.vjp(lambda g, chain=chain: rs.vjp(chain.apply, chain.input)[1](g)[0], cotangent)
        np.testing.assert_array_equal(twice(probe)[0], linear(probe), err_msg=repr(chain))


def test_a_broadcast_to_nothing_has_a_zero_gradient():
    assert_same(rs.vjp(lambda x: rs.broadcast_to(x, (0, 3)), whole(3))[1](whole(0, 3))[0], np.zeros(3))


@pytest.mark.usefixtures("without_compiling")
def test_gradients_with_unknown_extents(scale):
    for rng in map(random.Random, [805, *range(15 * scale)]):
        chain, _ = linear_chain(rng, 1000)
        arrays = {"x": chain.input, "g": chains.values(rng, chain.expected.shape, FLOAT64, whole=True)}
        x, g = (rs.input([None] * array.ndim, FLOAT64, name) for name, array in arrays.items())
        (symbolic,) = rs.vjp(chain.apply, x)[1](g)
        assert symbolic.shape == x.shape
        (expected,) = rs.vjp(chain.apply, chain.input)[1](arrays["g"])
        np.testing.assert_array_equal(symbolic.compute(**arrays), expected, err_msg=repr(chain))


STARTS = np.array([[0, 1], [-1, 2], [1, 1], [0, 1]])
WEIGHTS = noise(2, 3) ** 2 + 0.5
NONLINEAR = {
    "arithmetic": (lambda x, y: -(x - y) * x / (y * y + 1) + 2 / (x * x + 1), [(3, 1, 2), (4, 1)]),
    "clip": (lambda x, low, high: np.clip(x, low, high), [(4, 5), (5,), ()]),
    "extremes": (lambda x, y: np.maximum(x, y) * np.minimum(x, 0.1), [(4, 5), (4, 1)]),
    "rint": (lambda x: np.rint(x) * x, [(7,)]),
    "casts": (lambda x: (x.astype(np.float32) * x).astype(np.complex128) * 1j + x.astype(np.int8), [(7,)]),
    "pad with a traced constant": (lambda x, c: rs.pad(x, 2, constant_values=c), [(2, 2), ()]),
    "unfold with a traced fill": (lambda x, c: rs.unfold(x, 3, 2, padding=2, fill=c), [(4,), ()]),
    "fold with traced weights": (
        lambda x, w: rs.fold(x, (3, 4), reduce="mean", weights=w * w + 1),
        [(2, 2, 2, 3), (2, 3)],
    ),
    **{
        f"fold {reduce} {edge}": (
            lambda x, reduce=reduce, edge=edge: rs.fold(
                x, (3, 5), (1, 2), padding=[0, (1, 0)], edge=edge, reduce=reduce
            ),
            [(2, 2 + (edge != "drop"), 2, 3)],
        )
        for reduce in ("mean", "max", "min", "last")
        for edge in ("drop", "shift")
    },
    **{
        f"paste {reduce}": (lambda x, reduce=reduce: rs.paste(x, STARTS, (3, 4), reduce=reduce, fill=5), [(4, 2, 3)])
        for reduce in ("sum", "mean", "max", "min", "last")
    },
    "paste with weights": (lambda x: rs.paste(x, STARTS, (3, 4), reduce="mean", weights=WEIGHTS), [(4, 2, 3)]),
    "fold with a window function": (
        lambda x: rs.fold(x, 9, 2, weights="hann") * rs.fold(x, 9, 2, reduce="mean", weights="gaussian"),
        [(3, 4)],
    ),
    "crops": (
        lambda x: rs.crops(x, STARTS, (2, 2), bounds="pad") * rs.crops(x, STARTS, (2, 2), bounds="clamp"),
        [(3, 3)],
    ),
    "batched crops": (lambda x: rs.crops(x * x, STARTS, (2, 2), bounds="pad", batched=True), [(4, 3, 3)]),
    "take": (lambda x: np.take(x, [7, -9, 1, 1], mode="wrap") * np.take(x, [7, -9, 1, 1], mode="clip"), [(2, 2)]),
}


@pytest.mark.usefixtures("without_compiling")
@pytest.mark.parametrize("name", NONLINEAR)
def test_against_finite_differences(name, scale):
    function, shapes = NONLINEAR[name]
    arrays = [np.asarray(noise(*shape)) for shape in shapes]
    check_grad(function, arrays)

    def gradient(*arrays):
        result, pullback = rs.vjp(function, *arrays)
        return pullback(result)

    if scale > 1 or [*NONLINEAR].index(name) % 3 == 0:  # second derivatives cost most, and share their rules
        check_grad(fuse_to_new(gradient), arrays)


def test_ties_and_bounds_as_in_torch():
    torch = pytest.importorskip("torch")
    x, cotangent = whole(5, 3).clip(-1, 2), whole(7) * 6
    cells = torch.from_numpy(np.add.outer(range(5), range(3)).ravel())
    for ours, theirs in [
        (
            lambda x: rs.fold(x, 7, reduce="max"),
            lambda x: torch.full((7,), -9.0).double().scatter_reduce(0, cells, x.ravel(), "amax"),
        ),
        (lambda x: x.clip(-1, 1).ravel()[:7], lambda x: x.where(x.abs() <= 1, x.sign()).ravel()[:7]),
    ]:
        leaf = torch.from_numpy(x).requires_grad_()
        (expected,) = torch.autograd.grad((theirs(leaf) * torch.from_numpy(cotangent)).sum(), leaf)
        np.testing.assert_array_equal(rs.vjp(ours, x)[1](cotangent)[0], expected)


@pytest.mark.usefixtures("without_compiling")
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "complex64", "int32", "uint8"])
@pytest.mark.parametrize(
    "function",
    [lambda x: rs.broadcast_to(x, (4096, 1)), lambda x: x[np.zeros(4096, int)], lambda x: rs.pad(x, (0, 4095), "edge")],
)
def test_long_sums_keep_the_dtype_and_lose_nothing(function, dtype):
    result, pullback = rs.vjp(function, np.ones(1, dtype))
    assert_same(pullback(np.ones_like(result))[0], np.array([4096]).astype(dtype))


def test_each_gradient_has_its_arrays_dtype():
    arrays = (
        whole(3, dtype="float16"),
        whole(3, dtype="float32"),
        whole(3, dtype="uint8"),
        np.array([1, 1, 0]),
        whole(2),
    )
    _, pullback = rs.vjp(lambda a, b, c, index, unused: (a * b + c)[index], *arrays)
    spread = np.array([1, 2, 0])
    expected = spread * arrays[1], spread * arrays[0], np.zeros(3), np.zeros(3), np.zeros(2)
    for gradient, values, array in zip(pullback(np.ones(3, np.float32)), expected, arrays, strict=True):
        assert gradient.dtype == array.dtype
        np.testing.assert_array_equal(gradient, values)


def test_cells_that_are_not_read_get_zero_whatever_the_others_hold():
    cotangent = np.array([np.inf, np.nan])
    assert_same(rs.vjp(lambda x: x[3::-2], whole(5))[1](cotangent)[0], np.array([0, np.nan, 0, np.inf, 0]))
    assert_same(rs.vjp(lambda x: x.clip(0, 1), np.array([2.0, -1]))[1](cotangent)[0], np.zeros(2))


def test_several_results_and_repeated_arguments():
    x = whole(4)
    result, pullback = rs.vjp(lambda a, b: {"sum": a + 2 * b, "same": a, "halves": np.split(b, 2)}, x, x)
    first, second = pullback({"halves": result["halves"], "same": x, "sum": np.ones(4)})
    assert_same(first, x + 1)
    assert_same(second, x + 2)


def test_a_wrong_cotangent_is_refused():
    _, pullback = rs.vjp(lambda x: x[1:], whole(4))
    for cotangent in (whole(4), whole(1), whole(3, 1)):
        with pytest.raises(rs.ShapeError, match="vjp"):
            pullback(cotangent)
    with pytest.raises(TypeError):
        pullback(whole(3, dtype="complex128"))


def test_run_time_bounds():
    x, function = whole(6), fuse_to_new(lambda x, v: rs.slice(x, v[:1], v[1:2], steps=v[2:]))
    for bounds in [(1, 6, 2), (-1, 0, -3), (4, 2, 1), (2, 9, 2**63 - 1), (9, -9, -(2**63))]:
        result, pullback = rs.vjp(function, x, np.array(bounds))
        expected = np.zeros(6)
        expected[slice(*bounds)] = result
        assert_same(pullback(result)[0], expected)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x[:, 1::2, ::-3, 5:-5:2], (4, 33, 64, 65)),
        (lambda x: (np.pad(x, ((4, 4), (0, 0), (0, 0)))[..., ::-1].transpose(2, 0, 1) - 3) / 7, (60, 80, 3)),
        (lambda x: x.reshape(2, 4, 2, 2, 30, 30).transpose(0, 1, 4, 2, 5, 3).reshape(2, 4, 60, 60), (2, 16, 30, 30)),
        (lambda x: np.roll(x, (-3, -3), (0, 1)).reshape(8, 7, 8, 7, 5).swapaxes(1, 2), (56, 56, 5)),
        (lambda x: rs.unfold(x, (3, 3), padding=1), (3, 50, 60)),
        (lambda x: rs.unfold(x, (16, 16), 8, edge="shift"), (100, 70)),
        (lambda x: rs.unfold(rs.pad(x, {1: 200}, "reflect"), 400, 160), (2, 16000)),
        (lambda x: rs.fold(x, (72, 72), 8, reduce="mean"), (8, 8, 16, 16)),
        (lambda x: np.pad(x, 3, "reflect"), (50, 60)),
        (lambda x: np.pad(x, 3, "wrap"), (50, 60)),
        (lambda x: np.pad(x, 3, "edge"), (50, 60)),
        (lambda x: x.repeat(2, 0).repeat(2, 1), (50, 60)),
        (lambda x: x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] + x[:-2, 1:-1], (50, 60)),
        (lambda x: np.concatenate([x[i::2, j::2] for i in (0, 1) for j in (0, 1)], -1), (50, 60, 3)),
        (lambda x: x[np.array([5, 1, 5])], (50, 60)),
        (lambda x: x[:, np.array([5, 1, 5])], (50, 60)),
        (lambda x: rs.crops(x, STARTS, (8, 8), bounds="clamp"), (3, 50, 60)),
    ],
)
def test_a_gradient_is_one_pass_like_its_chain(function, shape):
    x = np.zeros(shape, np.float32)
    result, pullback = rs.vjp(function, x)
    assert fuse_to_new(function).explain(x).passes == 1
    assert pullback.explain(result).passes == 1, pullback.explain(result)


@pytest.mark.usefixtures("without_compiling")
@pytest.mark.parametrize(
    ("cut", "extent"),
    [
        (lambda x: np.split(x, 1000), 2000),
        (lambda x: np.array_split(x, 300), None),
        (lambda x: [x[phase::200] for phase in range(200)], 2000),
        (lambda x: [x[i : i + 200, j : j + 2] for i in range(0, 2000, 200) for j in range(0, 40, 2)], 2000),
    ],
)
def test_the_gradient_of_many_parts_reads_each_element_once(cut, extent):
    x = whole(2000, 40)
    parts, pullback = rs.vjp(cut, rs.input((extent, 40), FLOAT64, "x"))
    (gradient,) = pullback(parts)
    explanation = gradient.explain(x=x)
    assert (explanation.passes, explanation.bytes_read) == (1, x.nbytes)
    assert_same(gradient.compute(x=x), x)


@pytest.mark.usefixtures("without_compiling")
def test_any_set_of_slices_of_one_array(scale):
    rng = random.Random(0)
    for _ in range(100 * scale):
        x, steps = whole(rng.randint(0, 12), 2), rng.sample([1, -1, 2, -2, 3, 20], 3)
        keys = [
            slice(rng.randint(-13, 13), rng.choice([None, rng.randint(-13, 13)]), rng.choice(steps)) for _ in range(6)
        ]
        parts, pullback = rs.vjp(lambda x, keys=keys: [x[key] for key in keys + keys[:1]], x)
        expected = np.zeros_like(x)
        for key, part in zip(keys + keys[:1], parts):
            expected[key] += part
        assert_same(pullback(parts)[0], expected, keys)


def test_dicts_of_gradients_match_by_key_at_any_depth():
    _, pullback = rs.vjp(lambda x: [{"a": x, "b": x * 10}], np.ones(1))
    assert pullback([{"b": np.array([1.0]), "a": np.array([2.0])}])[0].tolist() == [12]
    with pytest.raises(ValueError, match="the gradient has the keys"):
        pullback([{"a": np.ones(1), "c": np.ones(1)}])


def test_an_array_may_change_before_the_pullback_is_called():
    x, gain = np.arange(4.0), np.full(4, 3.0)
    _, pullback = rs.vjp(lambda x: x * x * gain, x)
    x[...] = gain[...] = 0
    assert_same(pullback(np.ones(4))[0], np.arange(4.0) * 6)
