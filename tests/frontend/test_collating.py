import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride as rs
from restride._support.background import Task
from restride.arrays import aligned_empty
from restride.runtime import collating

torch = pytest.importorskip("torch")
pad_sequence = torch.nn.utils.rnn.pad_sequence
SIDES = ("right", "left", "center")


def by_index(arrays, fill=0, side="right", multiple=1, size=None):
    """The batch and the mask, from the position in its part of every cell of the batch."""
    ndim = arrays[0].ndim
    sides, multiples, sizes = (each if isinstance(each, tuple) else (each,) * ndim for each in (side, multiple, size))
    largest = [max(array.shape[axis] for array in arrays) for axis in range(ndim)]
    shape = [n + -n % step if fixed is None else fixed for n, step, fixed in zip(largest, multiples, sizes)]
    batch = np.full((len(arrays), *shape), fill, arrays[0].dtype.newbyteorder("="))
    mask = np.zeros(batch.shape, bool)
    for number, array in enumerate(arrays):
        gaps = [extent - own for extent, own in zip(shape, array.shape)]
        starts = [{"right": 0, "left": gap, "center": gap // 2}[name] for gap, name in zip(gaps, sides)]
        cells = (number, *[index + start for index, start in zip(np.indices(array.shape), starts)])
        batch[cells], mask[cells] = array, True
    return batch, mask


def check(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(result), wanted, strict=True)
        assert np.asarray(result).flags.c_contiguous


@st.composite
def calls(draw, longest=5, most_axes=3):
    ndim = draw(st.integers(0, most_axes))
    dtype = draw(st.sampled_from(["uint8", "int16", "float32", "int64", "complex128"]))
    extent = st.integers(0, longest)
    axes = [draw(st.sampled_from([extent, st.just(draw(extent))])) for _ in range(ndim)]
    random = np.random.default_rng(0)
    shapes = draw(st.lists(st.tuples(*axes), min_size=1, max_size=4))

    def option(values):
        return draw(values | st.tuples(*[values] * ndim)) if ndim else draw(values)

    return [random.integers(8, 200, shape).astype(dtype) for shape in shapes], {
        "fill": draw(st.sampled_from([0, 7])),
        "side": option(st.sampled_from(SIDES)),
        "multiple": option(st.sampled_from([1, 1, 2, 4])),
        "size": option(st.sampled_from([None, None, longest, longest + 3])),
    }


HOLDERS = {
    "numpy": lambda x: x,
    "fortran": lambda x: np.array(x, order="F"),
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "torch": torch.tensor,
    "torch_strided": lambda x: torch.tensor(np.stack([x, x], -1))[..., 0],
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("longest", [5, 40])
def test_agrees_with_index_arithmetic(holder, longest, scale):
    @settings(max_examples=15 * scale)
    @given(calls(longest))
    def run(call):
        arrays, options = call
        results = rs.collate([HOLDERS[holder](array) for array in arrays], mask=True, **options)
        assert {type(result) for result in results} == {torch.Tensor if "torch" in holder else np.ndarray}
        check(results, by_index(arrays, **options))

    run()


@pytest.mark.parametrize("holder", ["numpy", "unaligned", "swapped", "torch"])
@pytest.mark.parametrize("streams", [False, True])
def test_the_kernel(holder, streams, scale, monkeypatch):
    """With its sizes scaled down, so that small batches have many blocks, threads and streaming stores."""
    collating._kernel.load()
    kernel = collating._kernel.module
    sizes = {"smallest_chunk": 256, "streams_from": 0 if streams else 1 << 40}
    tuning = kernel.tuning_for(kernel.host())._replace(**sizes)
    monkeypatch.setattr(kernel, "tuning_for", lambda _: tuning)
    monkeypatch.setattr(kernel, "_BLOCK_BYTES", 3 * kernel.LINE)
    monkeypatch.setattr(collating, "_KERNEL_FROM_BYTES", 1)
    monkeypatch.setattr(collating, "_THREADED_FROM_BYTES", 1)

    @settings(max_examples=15 * scale)
    @given(calls(8, 4) | calls(40, 2))
    def run(call):
        arrays, options = call
        expected = by_index(arrays, **options)[0]
        memory = aligned_empty((expected.size + 64,), expected.dtype, 0)
        memory[:] = 1
        out = memory[: expected.size].reshape(expected.shape)
        check([rs.collate([HOLDERS[holder](array) for array in arrays], out=out, **options)], [expected])
        assert (memory[expected.size :] == 1).all()

    run()


def test_large_batches_move_to_the_kernel(monkeypatch):
    monkeypatch.setattr(collating, "_kernel", collating._Kernel())
    monkeypatch.setattr(collating, "thread_count", lambda _: 2)
    images = [np.random.default_rng(0).random((3, n, 1300 - n), np.float32) for n in (500, 777, 640)]
    expected = by_index(images, fill=-1, side="center")[:1]
    check([rs.collate(images, fill=-1, side="center")], expected)
    assert Task(lambda: None).wait(60) and collating._kernel.module
    check([rs.collate(images, fill=-1, side="center")], expected)


def test_on_a_named_backend(backend, scale):
    @settings(max_examples=(25 if backend == "numpy" else 4) * scale)
    @given(calls())
    def run(call):
        check(rs.collate(call[0], mask=True, **call[1]), by_index(call[0], **call[1]))

    run()


@settings(max_examples=25)
@given(calls())
def test_with_unknown_extents(call):
    arrays, options = call
    tensors = [rs.input([None] * array.ndim, array.dtype, f"x{n}") for n, array in enumerate(arrays)]
    fed = {f"x{n}": array for n, array in enumerate(arrays)}
    with rs.config(backend="numpy"):
        check([each.compute(**fed) for each in rs.collate(tensors, mask=True, **options)], by_index(arrays, **options))


def test_an_unknown_extent_is_checked_against_size():
    for tensor in rs.collate([rs.input(["n"], name="x")], size=3, mask=True):
        assert tensor.shape == (1, 3)
        with pytest.raises(rs.ShapeError, match="longer than size 3"):
            tensor.compute(x=np.ones(4, np.float32))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.sampled_from([(), (3,)]), st.sampled_from(SIDES[:2]))
def test_values_and_gradients_are_those_of_pad_sequence(lengths, trailing, side):
    tensors = [torch.rand(length, *trailing, requires_grad=True) for length in lengths]
    ours, mask = rs.collate(tensors, fill=-1, side=side, mask=True)
    theirs = pad_sequence(tensors, True, -1, side)
    assert torch.equal(ours, theirs) and torch.equal(mask, theirs >= 0)
    weights = torch.rand_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.mul_(2), tensors, weights) for y in (ours, theirs)))


def test_higher_and_forward_gradients_and_vmap():
    tensors = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 1), (1, 3)]]

    def squared(*parts):
        return rs.collate(parts, side="center") ** 2

    assert torch.autograd.gradcheck(squared, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(squared, tensors)
    assert torch.equal(torch.vmap(squared)(*[x[None] for x in tensors])[0], squared(*tensors))


@pytest.mark.parametrize("trailing", [(2, 2), (2, 3)])
def test_a_batch_of_tensors_is_no_view(trailing):
    torch = pytest.importorskip("torch")
    parts = [torch.ones(length, width, requires_grad=True) for length, width in zip((1, 2), trailing)]
    assert not rs.collate(parts).detach_().requires_grad
    with torch.no_grad():
        batch = rs.collate(parts)
    weight = torch.ones((), requires_grad=True)
    batch.mul_(weight).sum().backward()
    assert weight.grad == sum(part.numel() for part in parts)


def test_vjp():
    _, pullback = rs.vjp(lambda a, b: rs.collate([a, b], side="left"), np.ones(3), np.ones(1))
    check(pullback(np.arange(6.0).reshape(2, 3)), [np.float64([0, 1, 2]), np.float64([5])])


@pytest.mark.parametrize("holder", ["numpy", "torch"])
def test_inside_fuse(holder):
    def function(parts):
        batch, mask = rs.collate([part + 1 for part in parts], multiple=2, mask=True)
        return batch * 2, mask

    fused = rs.fuse(function, strict=True, semantics=holder)
    for lengths, first in [((3, 1), 0), ((3, 1), 5), ((2, 5, 4), 0)]:
        arrays = [np.arange(first, first + length, dtype=np.float32) for length in lengths]
        check(fused([HOLDERS[holder](x) for x in arrays]), by_index([(x + 1) * 2 for x in arrays], multiple=2))


@pytest.mark.parametrize(("module", "name"), [("jax.numpy", "asarray"), ("dask.array", "from_array")])
def test_other_libraries(module, name):
    convert = getattr(pytest.importorskip(module), name)
    arrays = [np.float32([1, 2, 3]), np.float32([4])]
    results = rs.collate(list(map(convert, arrays)), side="center", mask=True)
    assert isinstance(results[0], type(convert(arrays[0])))
    check(results, by_index(arrays, side="center"))


def test_lists_iterators_maps_and_unusual_dtypes(tmp_path):
    for name in ("auto", "numpy"):
        with rs.config(backend=name):
            check([rs.collate(iter([[], [1, 2], (3,)]))], [np.array([[0, 0], [1, 2], [3, 0]])])
            words = [np.array(["ab", "cd"]), np.array(["ef"])]
            assert rs.collate(words, fill="").tolist() == [["ab", "cd"], ["ef", ""]]
    assert rs.collate([np.array([{}, 1]), np.array([2], object)], fill=None).tolist() == [[{}, 1], [2, None]]
    assert rs.collate(np.ones((2, 1)), size=2).tolist() == [[1, 0], [1, 0]]
    np.save(tmp_path / "x.npy", np.arange(2))
    assert rs.collate([np.load(tmp_path / "x.npy", mmap_mode="r"), np.broadcast_to(7, 1)]).tolist() == [[0, 1], [7, 0]]
    halves = rs.collate([torch.ones(n, dtype=torch.bfloat16) for n in (1, 2)], fill=-np.inf)
    assert halves.dtype == torch.bfloat16 and halves.tolist() == [[1, -np.inf], [1, 1]]
    conjugate = torch.tensor([1 + 2j]).conj()
    assert rs.collate([conjugate]).item() == 1 - 2j and rs.collate([conjugate.imag]).item() == -2
    assert [np.signbit(rs.collate([np.ones(0)], size=1, fill=zero)).item() for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize("holder", ["numpy", "torch"])
@pytest.mark.parametrize("width", [4, 4000])
def test_out_may_be_strided_and_may_overlap_the_parts(holder, width):
    data = np.arange(3 * width).reshape(3, width)
    expected = by_index([data[2, :2], data[0], data[1, 1:]], side="left")
    out = HOLDERS[holder](data.copy()), HOLDERS[holder](np.ones((width, 3), bool)).T
    apart = HOLDERS[holder](np.ones((width, 3), np.int64)).T
    parts = [out[0][2, :2], out[0][0], out[0][1, 1:]]
    assert rs.collate(parts, side="left", out=apart) is apart
    assert rs.collate(parts, side="left", mask=True, out=out) is out
    for result, wanted in zip([*out, apart], [*expected, expected[0]]):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("name", ["auto", "numpy"])
@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        ([], {}, rs.ShapeError, "at least one"),
        ([[1], [[1]]], {}, rs.ShapeError, "array 1 has shape .* one rank"),
        ([[1], [1.5]], {}, TypeError, "array 1 has dtype float64"),
        ([[1], [1, 2, 3]], {"size": 2}, rs.ShapeError, "array 1 of shape .* longer than size 2"),
        ([[1], [1, 2]], {"size": -1}, rs.ShapeError, "negative"),
        ([[1], [1, 2]], {"size": (2, 2)}, rs.ShapeError, "one for each"),
        ([[1], [1, 2]], {"multiple": 0}, rs.ShapeError, "at least 1"),
        ([[1], [1, 2]], {"multiple": 1.5}, TypeError, "integers"),
        ([[1], [1, 2]], {"side": "top"}, ValueError, "side must be"),
        ([[1], [1, 2]], {"fill": 0.5}, ValueError, "cannot hold"),
        ([[1], [1, 2]], {"mask": True}, ValueError, "out="),
        ([[1], [1]], {}, rs.ShapeError, "out= has shape"),
        ([[1.0], [1.0, 2.0]], {}, TypeError, "out= has dtype"),
        ([[1], np.ma.array([1, 2], mask=[0, 1])], {}, TypeError, "masked"),
    ],
)
def test_errors_come_before_any_write(arrays, options, error, message, name):
    out = np.full((2, 2), 9)
    with rs.config(backend=name), pytest.raises(error, match=message):
        rs.collate(arrays, out=out, **options)
    assert (out == 9).all()


def test_a_first_call_neither_plans_nor_loads_llvm():
    code = """if True:
        import sys, numpy as np, restride as rs
        rs.runtime.job.Job.__init__ = None
        assert rs.collate([np.ones((n, 1000)) for n in (500, 700)]).sum() == 1_200_000
        assert len(rs.concatenate([np.ones(2)] * 10_000)) == 20_000
        assert "llvmlite" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
