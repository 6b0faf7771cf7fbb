"""The test kit passes right operators, and fails wrong ones."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import restride as rs
from restride import dialects
from restride.dialects import acl, megengine, mnn, onnx, onnxruntime, paddle, tensorflow
from restride.frontend.capture.sites import active
from restride.runtime import current_settings
from restride.testing import check_grad, check_output, conform

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
NOISE = np.random.default_rng(0).standard_normal((3, 4))
REFERENCES = [
    getattr(module, name)
    for module in (getattr(dialects, name) for name in dialects.__all__ if name != "mnn")
    for name in module.__all__
    if name not in ("Status", "validate")
]


def flip(x):
    return x[::-1]


def test_check_output_takes_inputs_and_results_in_any_form():
    check_output(flip, [X], X[::-1])
    check_output(flip, X, X[::-1].tolist())
    check_output(lambda x, axis: {"a": rs.flip(x, axis), "b": x}, {"x": X, "axis": 0}, {"b": X, "a": X[::-1]})
    check_output(lambda x: rs.unstack(x), [X], list(X))
    check_output(flip, [np.array([None, "a"])], np.array(["a", None]))
    check_output(flip, [np.array([np.nan, 1], ml_dtypes.bfloat16)], np.array([1, np.nan], ml_dtypes.bfloat16))


def test_check_output_pairs_nested_results_by_key():
    def nested(x):
        return {"a": x, "b": x * 2}, x[0]

    check_output(nested, rs.lazy(X), ({"b": X * 2, "a": X}, [1, 2, 3, 4]))
    with pytest.raises(AssertionError, match="values differ"):
        check_output(nested, X, ({"b": X, "a": X * 2}, X[0]))
    with pytest.raises(AssertionError, match="dtype"):
        check_output(nested, X, ({"a": X.astype(np.int16), "b": X * 2}, [1, 2, 3, 4]))


def test_check_output_lends_its_dtype_to_plain_values_that_fit():
    check_output(flip, np.array([1j, 0.1], np.complex64), [0.1, 1j])
    check_output(lambda x: x[:1], np.array(["a", "bb"]), ["a"])
    for x, expected in [(np.float32([np.inf]), [1e40]), (np.uint8([44]), [300]), (np.array(["a"]), ["ab"])]:
        with pytest.raises(AssertionError, match="dtype"):
            check_output(flip, x, expected)


@pytest.mark.parametrize("dtype", [np.longdouble, ml_dtypes.float8_e4m3fn])
def test_check_output_passes_over_backends_that_decline_a_dtype(dtype):
    x = X.astype(dtype)
    check_output(lambda x: x + x, x, x + x)
    with pytest.raises(AssertionError, match="values differ"):
        check_output(lambda x: x + x, x, x)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x, r"8 of 12 values differ; at \(0, 0\) it is 1.0, not 9.0"),
        (lambda x: x[::-1] * np.float32(1 + 2**-23), "values differ"),
        (lambda x: x[::-1, None], "shape"),
        (lambda x: x[::-1].astype(np.float64), "dtype"),
        (lambda x: (x[::-1], x), "2 results"),
        (lambda x: x[7], "raised IndexError"),
        (lambda x: x[::-1] if active.get(None) is None else x, "fused"),
        (lambda x: x[::-1] if x.shape[0] == 3 else x[1:], "shape inference"),
    ],
)
def test_check_output_fails(wrong, message):
    with pytest.raises(AssertionError, match=message):
        check_output(wrong, [X], X[::-1])


def test_check_output_reaches_every_backend():
    last = rs.backends()[-1]
    with pytest.raises(AssertionError, match=f"on the {last} backend"):
        check_output(lambda x: x if current_settings().backend == last else x[::-1], [X], X[::-1])


def test_check_output_allows_rounding_in_sums_alone():
    windows = NOISE.astype(np.float32)
    exact = np.zeros(6)
    for start, window in enumerate(windows):
        exact[start : start + 4] += window
    check_output(lambda w: rs.fold(w, 6), [windows], np.nextafter(exact.astype(np.float32), np.float32(9)))
    with pytest.raises(AssertionError):
        check_output(lambda w: rs.fold(w, 6), [windows], exact.astype(np.float32) + np.float32(1e-4))
    check_output(flip, [X], X[::-1] + np.float32(1e-4), atol=1e-3)


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (lambda x, y: np.pad(x, 2, "reflect")[1:4, :4] / y, [NOISE, X]),
        (lambda x, index: x[index] * x[index], [NOISE, np.array([0, 2, 0])]),
        (lambda x: (x * x).astype(np.float16), [NOISE]),
        (lambda x: (x * 1000).astype(np.float32)[::2], [X]),
        (lambda x: np.clip(x, 2, 5), [X]),
        (lambda x: x * x[::-1], [NOISE + 1j * X]),
        (lambda x: (x[::2], x.T * 2), [np.arange(600).reshape(20, 30)]),
        (lambda x: x * x, [np.array(3.0)]),
        (lambda x: np.pad(x * x, 1, constant_values=-np.inf), [np.array([1, np.nan, 2, -np.inf])]),
    ],
)
def test_check_grad_passes(fn, inputs):
    check_grad(fn, inputs)


def differently_on_tensors(on_tensors, on_arrays):
    return lambda x: on_tensors(x) if isinstance(x, rs.Tensor) else on_arrays(x)


@pytest.mark.parametrize(
    ("wrong", "x"),
    [
        (lambda x: np.rint(x * 2**40) / 2**40, NOISE),
        (lambda x: x.astype(np.int32).astype(np.float64), X),
        (differently_on_tensors(lambda x: x, flip), X),
        (differently_on_tensors(lambda x: x * 1.001, lambda x: x), X),
        (differently_on_tensors(lambda x: np.pad(x[1:], (1, 0)), lambda x: x), np.ones(5000)),
        (differently_on_tensors(lambda x: x * (1 + 1j), lambda x: x * (1 - 1j)), X),
        (differently_on_tensors(lambda x: x * 2, lambda x: x), np.array([np.nan, 1])),
    ],
)
def test_check_grad_fails(wrong, x):
    with pytest.raises(AssertionError, match="finite differences"):
        check_grad(wrong, [x])


def test_check_grad_refuses_what_it_cannot_measure():
    with pytest.raises(ValueError, match="step"):
        check_grad(flip, X, step=0)
    with pytest.raises(TypeError, match="return"):
        check_grad(rs.unstack, X[:0])


@pytest.mark.parametrize("reference", REFERENCES, ids=lambda function: f"{function.__module__}.{function.__name__}")
def test_conform_knows_every_dialect_function(reference, scale):
    answers = []

    def lazily(x, *args):
        answers.append(None)
        answers[-1] = reference(rs.input([None] * x.ndim, x.dtype, "x"), *args).compute(x=x)
        while reference is acl.strided_slice and answers[-1].ndim > 1 and len(answers[-1]) == 1:
            answers[-1] = answers[-1][0]
        return answers[-1]

    conform(lazily, reference, cases=50 * scale)
    assert sum(answer is None for answer in answers) >= 1
    assert sum(answer is not None and answer.size > 0 for answer in answers) >= 5

    def never_refuses(x, *args):
        try:
            return reference(x, *args)
        except (ValueError, IndexError, TypeError):
            return x

    with pytest.raises(AssertionError, match="only one of them refuses"):
        conform(never_refuses, reference, cases=100)
    with pytest.raises(AssertionError, match="values differ"):
        conform(lambda *args: np.flip(reference(*args)), reference, cases=100)


def numpy_slice(data, starts, ends, axes=None, steps=None):
    axes, steps = range(len(starts)) if axes is None else axes, [1] * len(starts) if steps is None else steps
    key = [slice(None)] * data.ndim
    for axis, *bounds in zip(
        np.lib.array_utils.normalize_axis_tuple(axes, data.ndim), starts, ends, steps, strict=True
    ):
        key[axis] = slice(*bounds)
    return data[tuple(key)]


@pytest.mark.parametrize("seed", range(3))
def test_conform_reports_the_smallest_disagreement(seed):
    with pytest.raises(AssertionError) as report:
        conform(numpy_slice, onnx.slice, seed=seed)
    assert str(report.value).splitlines()[1:3] == [
        "  data = [1.0] (float32, shape (1,))",
        "  starts=[-2], ends=[-2], axes=None, steps=[-1]",
    ]


def test_conform_finds_sums_that_do_not_wrap():
    def saturating(x, *args):
        if x.dtype != np.uint8:
            return megengine.sliding_window_transpose(x, *args)
        return megengine.sliding_window_transpose(x.astype(np.int32), *args).clip(0, 255).astype(np.uint8)

    with pytest.raises(AssertionError, match="uint8"):
        conform(saturating, megengine.sliding_window_transpose, cases=300)


def test_conform_finds_a_mask_that_is_ignored():
    with pytest.raises(AssertionError, match="begin_mask=1"):
        conform(lambda x, b, e, s, _, *masks: tensorflow.strided_slice(x, b, e, s, 0, *masks), tensorflow.strided_slice)


def test_conform_finds_the_old_paddle_rule():
    def old(x, axes, starts, ends, strides):
        ends = [-(2**31) if end == -1 and stride < 0 else end for end, stride in zip(ends, strides)] + ends[
            len(strides) :
        ]
        return paddle.strided_slice(x, axes, starts, ends, strides)

    with pytest.raises(AssertionError, match=r"axes=\[0\], starts=\[0\], ends=\[-1\], strides=\[-1\]"):
        conform(old, paddle.strided_slice)


@pytest.mark.parametrize("reference", [np.flip, mnn.reshape, acl.validate])
def test_conform_names_the_references_that_it_knows(reference):
    with pytest.raises(TypeError, match=r"onnxruntime\.slice"):
        conform(flip, reference)


@pytest.mark.parametrize("name", dialects.torch.__all__)
def test_the_real_torch_conforms(name, scale):
    torch = pytest.importorskip("torch")
    real = getattr(torch.nn.functional, name)
    conform(lambda x, *args: real(torch.from_numpy(x), *args), getattr(dialects.torch, name), cases=100 * scale)


def test_the_real_onnxruntime_conforms(scale):
    pytest.importorskip("onnxruntime")
    from examples.conform_onnxruntime import runtime_slice

    conform(runtime_slice, onnxruntime.slice, cases=400 * scale)


def test_the_example_prints_where_onnxruntime_leaves_the_specification(capsys):
    pytest.importorskip("onnxruntime")
    runpy.run_path(Path(__file__).parents[2] / "examples/conform_onnxruntime.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "data = [1.0]" in printed
    assert "starts=[0], ends=[2147483647], axes=None, steps=[-1]" in printed
