import collections
import dataclasses
import inspect
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import assert_same

import restride as rs

X = np.arange(12, dtype=np.int16).reshape(3, 4)
X.flags.writeable = False
Pair = collections.namedtuple("Pair", "left right")


def test_equal_numbers_of_other_types_are_told_apart():
    values = [1, 1.0, True, 0.0, -0.0, 0, np.float32(1), np.float64(1), np.float64(-0.0), 1 + 0j, float("nan")]
    fused, x = rs.fuse(lambda x, factor: x * factor[0], strict=True), np.array([True, False])
    for value in values * 2:
        assert_same(fused(x, (value,)), x * value)


def test_one_function_takes_several_layouts():
    fused, arrays = rs.fuse(lambda x: x.T + 1, strict=True), [X, np.asfortranarray(X), X.astype(">i2"), X[0]]
    for x in [*arrays, X + 1]:
        for _ in range(6):
            assert_same(fused(x), x.T + 1)


def test_repeated_operations_follow_their_arguments():
    for _ in range(6):
        for x in (X, X[::-1], X.astype(">i2")):
            for axis in (0, 1):
                assert_same(rs.roll(x, 1, axis), np.roll(x, 1, axis).astype("i2"))


def test_an_array_that_changes_during_the_call_is_read_as_it_was():
    def function(x):
        offset = np.zeros(4, np.int16)
        for _ in range(3):
            offset += 1
            x = x * offset + offset
        return x

    assert_same(rs.fuse(function)(X), function(X))


def test_nested_arguments_and_results():
    @rs.fuse
    def function(batch, *, pair):
        return {"sum": batch["a"][0] + pair.left, "rest": [Pair(batch["a"][1].T, "text"), None]}

    for mapping in (dict, collections.OrderedDict):
        result = function(mapping(a=[X, X * 2]), pair=Pair(X[0], 3))
        assert_same(result["sum"], X + X[0])
        assert_same(result["rest"][0].left, X.T * 2)
        assert (result["rest"][0].right, result["rest"][1]) == ("text", None)


def test_without_views_results_never_alias():
    constant = np.ones(2)
    fused = rs.fuse(lambda x: (x, x, constant), views=False)
    first, second, third = fused(X)
    assert not np.shares_memory(first, X) and not np.shares_memory(first, second)
    third[:] = 7
    assert fused(X)[2].tolist() == constant.tolist() == [1, 1]


def test_nested_fuse_is_one_pass():
    inner = rs.fuse(lambda x: x.T)
    outer = rs.fuse(lambda x: rs.fuse(lambda y: inner(x) * y)(np.arange(3)) + inner(X))
    assert_same(outer(X), X.T * np.arange(3) + X.T)
    assert outer.explain(X).passes == 1
    assert rs.fuse(inner) is inner and isinstance(inner(rs.lazy(X)), rs.Tensor)


@dataclasses.dataclass
class Shifter:
    shift: int

    @rs.fuse
    def apply(self, x):
        return np.roll(x, self.shift)


@rs.fuse
def decorated(x):
    """Upside down."""
    return x[::-1]


def plain(x):
    return x.T


def test_methods():
    one, two = Shifter(1), Shifter(2)
    assert_same(one.apply(X), np.roll(X, 1))
    assert_same(two.apply(x=X), np.roll(X, 2))
    one.shift = 3
    assert_same(one.apply(X, out=np.empty_like(X)), np.roll(X, 3))
    assert one.apply.explain(X).passes == 1


def test_pickling():
    for function in (decorated, rs.fuse(plain), Shifter(2).apply, rs.flip):
        expected = function(X)
        assert_same(pickle.loads(pickle.dumps(function))(X), expected)
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Upside down.")


def test_threads_share_a_function():
    fused, inputs = rs.fuse(lambda x: np.pad(x, 1) * 2), [np.arange(n % 7 + 1) for n in range(100)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(fused, inputs)):
            assert_same(result, np.pad(x, 1) * 2)


def test_out_may_be_strided_mapped_or_overlapping(backend, tmp_path):
    canvas = np.zeros((6, 4), np.int16)
    out = canvas[::-2]
    assert decorated(X, out=out) is out
    assert_same(canvas[1::2], X)
    assert not canvas[::2].any()
    mapped = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", X.dtype, X.shape)
    assert decorated(X, out=mapped) is mapped
    assert_same(np.load(tmp_path / "out.npy"), X[::-1])
    assert_same(decorated(mapped, out=mapped), X)


@pytest.mark.parametrize(
    ("out", "error"),
    [
        (np.zeros((4, 3), np.int16), rs.ShapeError),
        (np.zeros((1, 3, 4), np.int16), rs.ShapeError),
        (np.zeros((3, 4), np.int32), TypeError),
        (np.broadcast_to(np.int16(0), (3, 4)), ValueError),
        ([np.zeros((3, 4), np.int16)] * 2, ValueError),
        (0, TypeError),
    ],
)
def test_a_wrong_out_is_refused_and_untouched(out, error):
    with pytest.raises(error, match="out="):
        decorated(X, out=out)
    assert not np.any(out)


def test_out_for_several_results():
    a, b = np.empty_like(X), np.empty_like(X)
    rs.fuse(lambda x: (x + 1, "text", x + 2))(X, out=(a, b))
    assert (a[0, 0], b[0, 0]) == (1, 2)
    named = rs.fuse(lambda x: {"a": x + 3, "b": x + 4})
    named(X, out={"b": b, "a": a})
    assert (a[0, 0], b[0, 0]) == (3, 4)
    with pytest.raises(ValueError, match="keys"):
        named(X, out={"a": a, "c": b})
    rs.fuse(lambda a, b: (b, a))(a, b, out=(a, b))
    assert (a[0, 0], b[0, 0]) == (4, 3)


def test_only_operations_with_one_result_take_out():
    for operation in (rs.split, rs.array_split, rs.unstack):
        assert "out" not in inspect.signature(operation).parameters
    assert inspect.signature(rs.pad).parameters["out"].kind is inspect.Parameter.KEYWORD_ONLY
    with pytest.raises(TypeError, match="split returns several"):
        rs.split(X, 3, out=[X] * 3)


def test_lists_and_numpy_scalars():
    assert_same(rs.pad([1, 2], np.int64(1), constant_values=np.uint8(7)), np.array([7, 1, 2, 7]))
    assert_same(rs.broadcast_to(np.float32(2), np.array([2])), np.full(2, 2, np.float32))
    assert_same(rs.stack([np.int8(1), np.int8(2)]), np.array([1, 2], np.int8))
    assert_same(rs.fuse(lambda x, i: np.float32(2) * x[i])(X, np.int8(1)), np.float32(2) * X[1])
    assert_same(rs.fuse(lambda x: x + 1)(np.float32(2)), np.array(3, np.float32))


def test_a_function_keeps_its_own_out():
    def doubled(x, out=None):
        return np.multiply(x, 2, out=out)

    out = np.zeros(X.shape)
    assert_same(rs.fuse(doubled, strict=True)(X, out=out), X * 2.0)
    assert_same(out, X * 2.0)


def test_importing_loads_no_framework_and_no_compiler():
    code = "import sys, restride; print(*{name.partition('.')[0] for name in sys.modules})"
    found = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=True,
    ).stdout.split()
    optional = {"torch", "jax", "dask", "onnx", "einops", "llvmlite", "ml_dtypes", "pyopencl", "cuda", "tqdm"}
    assert "restride" in found and optional.isdisjoint(found)


@pytest.mark.parametrize("case", ["opencv", "pillow", "pillow, on an image"])
def test_another_librarys_resize_runs_on_finished_arrays(case):
    cv2, image = pytest.importorskip("cv2"), pytest.importorskip("PIL.Image")
    x = np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    function, argument = {
        "opencv": (lambda x: cv2.resize(x + 1, (4, 3)) / 2, x),
        "pillow": (lambda x: np.asarray(image.fromarray(x + 1).resize((4, 3))) / 2, x),
        "pillow, on an image": (lambda x: np.asarray(x.resize((4, 3))) / 2, image.fromarray(x)),
    }[case]
    with rs.config(backend="numpy"):
        assert_same(rs.fuse(function)(argument), function(argument))


def test_repeated_calls_tell_their_options_and_targets_apart(on_llvm):
    x, flipped = np.arange(12.0).reshape(3, 4), rs.fuse(lambda x: x[::-1] * 2)
    for _ in range(4):
        for width, mode in ((0, "edge"), (1, "edge"), (1, "wrap")):
            assert_same(rs.pad(x, width, mode), np.pad(x, width, mode))
        same = x.copy()
        for source, out in ((x, np.empty_like(x)), (x, np.empty_like(x, order="F")), (same, same)):
            assert flipped(source, out=out) is out
            assert_same(out, x[::-1] * 2)
        with pytest.raises(ValueError, match="read-only"):
            flipped(x, out=np.broadcast_to(x.copy(), x.shape))
