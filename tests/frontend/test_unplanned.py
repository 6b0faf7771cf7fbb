"""A call that skips the planner gives what a planned one gives: values, dtype, order and errors."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride as rs
from restride.frontend import unplanned
from restride.runtime.job import Job

torch = pytest.importorskip("torch")

NAMES = "array_split astype broadcast_to copy expand_dims flip moveaxis pad repeat reshape roll slice"
NAMES += " sliding_window_view split squeeze swapaxes take tile transpose unstack"
DTYPES = ["bool", "uint8", "int32", "float16", "float32", "complex64"]

integers = st.sampled_from([0, 0, 1, 1, 2, 2, -1, -1, 3, -2, 6])
rows = st.lists(integers, max_size=3)
odd = st.sampled_from([None, "edge", "1", "", 1.0, True, [None], int, 2**40])
numbers = integers | rows | rows.map(tuple) | st.lists(rows, max_size=2) | odd
OPTIONS = {
    "dtype": st.sampled_from([*DTYPES, None, float, ">f8", "U3", "nothing"]),
    "mode": st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap", "mean", ("edge",)]),
}


@st.composite
def arrays(draw, shape=None, dtype=None):
    shape = draw(st.lists(st.sampled_from([1, 2, 2, 3, 3, 0]), max_size=3)) if shape is None else shape
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype or draw(st.sampled_from(DTYPES)))
    return np.array(x, order=draw(st.sampled_from("CF")))


def outcome(function, data, args, kwargs):
    try:
        result = function(data, *args, **kwargs)
    except Exception as error:
        return type(error), str(error)
    results = list(result) if isinstance(result, list | tuple) else [result]
    views = [np.asarray(each) for each in results]
    sources = data if isinstance(data, list) else [data]
    assert all(view.flags.c_contiguous and view.flags.writeable for view in views)
    assert not any(np.shares_memory(view, np.asarray(source)) for view in views for source in sources)
    return type(result), [(type(each), x.shape, x.dtype, x.tolist()) for each, x in zip(results, views)]


def check(function, data, *args, **kwargs):
    unplanned._moved.clear()
    with rs.config(backend="numpy"):
        planned = outcome(function, data, args, kwargs)
    assert outcome(function, data, args, kwargs) == planned


@pytest.mark.parametrize("name", NAMES.split())
def test_an_operation_on_one_array(name, scale):
    function = getattr(rs, name)
    parameters = [each for each in list(inspect.signature(function).parameters.values())[1:] if each.name != "out"]

    @settings(max_examples=20 * scale)
    @given(arrays(), st.booleans(), st.data())
    def run(x, as_tensor, data):
        given = [each for each in parameters if each.default is each.empty or data.draw(st.booleans())]
        kwargs = {each.name: data.draw(OPTIONS.get(each.name, numbers)) for each in given}
        if str(2**40) not in repr(kwargs) or name not in ("pad", "repeat", "tile", "broadcast_to"):
            check(function, torch.from_numpy(x) if as_tensor else x, **kwargs)

    run()


@pytest.mark.parametrize("function", [rs.concatenate, rs.stack])
def test_a_join(function, scale):
    @settings(max_examples=50 * scale)
    @given(arrays(), st.booleans(), integers | numbers, st.none() | OPTIONS["dtype"], st.data())
    def run(first, as_tensors, axis, dtype, data):
        others = arrays(first.shape, first.dtype) | arrays(first.shape) | arrays(dtype=first.dtype)
        parts = [first, *data.draw(st.lists(others, max_size=3))]
        check(function, list(map(torch.from_numpy, parts)) if as_tensors else parts, axis, dtype=dtype)

    run()


@pytest.mark.parametrize("dtypes", [(">i4", ">i4"), ("U1", "U3"), ("U2", "U2"), ("O", "O"), ("m8[s]", "m8[ms]")])
def test_a_join_of_unusual_dtypes(dtypes):
    check(rs.concatenate, [np.arange(2).astype(dtype) for dtype in dtypes])


def test_gradients_pass_through_a_join():
    parts = [torch.ones(n, requires_grad=True) for n in (1, 2)]
    rs.concatenate(parts).backward(torch.arange(3.0))
    assert [part.grad.tolist() for part in parts] == [[0], [1, 2]]


def test_only_work_that_repeats_or_is_large_is_planned(monkeypatch):
    jobs, build = [], Job.__init__
    monkeypatch.setattr(Job, "__init__", lambda *args: jobs.append(build(*args)))
    unplanned._moved.clear()
    for n in range(2, 100):
        assert rs.pad(np.ones(n), 1).sum() == rs.stack([torch.ones(())] * n).sum() == n
    assert not jobs
    x = np.ones((57, 63))
    assert all(rs.transpose(x).shape == (63, 57) for _ in range(100))
    assert len(jobs) == 1
    assert rs.tile(np.ones(2), (600, 600)).size == rs.repeat(np.ones(2), 360_000).size == 720_000
    assert len(jobs) == 3
