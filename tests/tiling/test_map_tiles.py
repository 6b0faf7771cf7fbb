import random
import tracemalloc

import chains
import h5py
import numpy as np
import pytest
import tiled
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs
from restride.runtime import job

EXAMPLES = {"numpy": 80, "llvm": 12, "opencl": 1, "cuda": 10}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def same(batch):
    return batch


def mirror(batch):
    return batch[..., ::-1] * 2


def image(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_random_cases_equal_a_loop_over_tiles(backend, scale):
    @settings(max_examples=EXAMPLES[backend] * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        fn, x, options, expected = tiled.random_case(rng)
        held = chains.as_users_hold_it(rng, x.copy())
        given = rng.choice([held if np.array_equal(held, x) else x, tiled.Recording(x), rs.flip(rs.lazy(np.flip(x)))])
        result = rs.map_tiles(fn, given, batch_size=rng.choice([1, 2, 5, 100]), **options)
        assert_same(result, expected, (x.shape, options))
        assert result.flags.c_contiguous

    check()


def test_random_cases_on_torch_tensors(scale):
    @settings(max_examples=20 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        fn, x, options, expected = tiled.random_case(random.Random(seed))
        result = rs.map_tiles(lambda b: fn(b.numpy()), torch.from_numpy(x), batch_size=3, **options)
        assert_same(result.numpy(), expected, (x.shape, options))

    with rs.config(backend="numpy"):
        check()


@pytest.mark.parametrize("weights", ["gaussian", "hann"])
@pytest.mark.opencl_cases(1)
def test_a_weighted_mean_has_the_bits_of_fold(backend, weights):
    # OpenCL compiles a kernel for each way in which a tile lies on a block, so its grid has few.
    x, options = image(2, *((12, 6) if backend == "opencl" else (14, 11))), {"axis": (2, 1), "edge": "shift"}
    with rs.config(backend="numpy"):
        windows = rs.unfold(x, (6, 8), (3, 4), **options)[..., ::-1, :] * 2
        expected = rs.fold(windows, x.shape[:0:-1], (3, 4), reduce="mean", weights=weights, **options)
    assert_same(rs.map_tiles(mirror, x, (6, 8), overlap=0.5, weights=weights, **options), expected)


def test_batches_come_in_c_order_and_only_the_last_is_short():
    x, seen = np.arange(2 * 6 * 9).reshape(6, 2, 9), []
    rs.map_tiles(lambda b: seen.append(b) or b, x, (3, 2), axis=(2, 0), batch_size=4)
    assert [batch.shape for batch in seen] == [(4, 2, 2, 3), (4, 2, 2, 3), (1, 2, 2, 3)]
    assert all(batch.flags.c_contiguous for batch in seen)
    assert_same(np.concatenate(seen), [x[i : i + 2, :, j : j + 3] for i in (0, 2, 4) for j in (0, 3, 6)])


@pytest.mark.parametrize(
    ("window", "overlap", "starts"),
    [(5, 3, [0, 2, 3]), (1, 0.5, [*range(8)]), (4, 0.25, [0, 3, 4]), (4, 0.0, [0, 4]), (4, np.int8(1), [0, 3, 4])],
)
def test_overlap_in_cells_or_as_a_fraction(window, overlap, starts):
    seen = []
    result = rs.map_tiles(lambda b: seen.append(b[0, 0] - 1) or b, list(range(1, 9)), window, overlap=overlap)
    assert seen == starts
    assert_same(result, np.arange(1, 9))


@pytest.mark.parametrize("edge", ["shift", "pad", "drop"])
def test_a_short_axis_is_padded_on_both_sides_with_the_odd_cell_last(edge):
    seen = []
    assert_same(rs.map_tiles(lambda b: seen.append(b) or b, [1, 2, 3], 6, edge=edge), [1, 2, 3])
    assert_same(seen[0], [[0, 1, 2, 3, 0, 0]])


@pytest.mark.opencl_cases(0)
def test_float16_does_not_overflow_and_zero_weight_gives_zero(backend):
    x = np.full(6, 40000, np.float16)
    assert_same(rs.map_tiles(same, x, 4, overlap=2), x)
    result = rs.map_tiles(same, np.float16([np.inf, 1, 2, 3]), 2, weights=[0, 1])
    assert_same(result, np.float16([0, 1, 0, 3]))


def box_filter(x):
    return sum(x[..., i : x.shape[-2] - 2 + i, j : x.shape[-1] - 2 + j] for i in range(3) for j in range(3))


@pytest.mark.parametrize("edge", ["shift", "pad"])
def test_a_valid_convolution_equals_the_whole(edge):
    x = (image(2, 23, 6) * 100).astype(np.int32)
    assert_same(rs.map_tiles(box_filter, x, (8, 9), overlap=2, margin=1, edge=edge), box_filter(x))


def test_margins_hide_a_filters_own_padding():
    def padded_filter(x):
        return box_filter(np.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, 1)] * 2, "reflect"))

    x = (image(23, 17) * 100).astype(np.int32)
    assert_same(rs.map_tiles(padded_filter, x, (8, 9), overlap=2, margin=1), padded_filter(x))


def test_a_function_may_scale_down_and_change_the_other_axes():
    def pool(x):
        return np.stack([x[..., 0, ::2, ::4], x[..., 2, 1::2, ::4]], -3).astype(np.float64)

    x = image(3, 22, 20)
    assert_same(rs.map_tiles(pool, x, (8, 8), overlap=4), pool(x))
    with pytest.raises(rs.ShapeError, match=r"axis 1.*one is 5"):
        rs.map_tiles(pool, x, (8, 8), overlap=(3, 4))


def test_weights_of_the_window_follow_a_scale_or_a_crop():
    x, weights = image(14), np.float32([1, 2, 3, 4, 5, 6])
    for fn, margin, made in [
        (lambda b: mirror(b).repeat(2, 1), 0, weights.repeat(2)),
        (lambda b: mirror(b)[:, 1:-1], 1, weights[1:-1]),
    ]:
        expected = tiled.map_tiles(fn, x, [6], [4], [0], weights=made, margin=[margin])
        assert_same(rs.map_tiles(fn, x, 6, overlap=4, weights=weights, margin=margin), expected)


@pytest.mark.parametrize("dtype", ["U3", "datetime64[s]", object, bool])
def test_labels_of_any_dtype(dtype):
    x = np.arange(14).reshape(2, 7).astype(dtype)
    assert_same(rs.map_tiles(same, x, (3, 4), overlap=1, reduce="last", edge="pad"), x)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("rows", [0, 21])
def test_finish_gets_whole_slabs(keepdims, rows):
    x, slabs = image(3, rows, 10), []

    def finish(slab):
        slabs.append(slab)
        return slab.argmax(0, keepdims=keepdims)

    scores = tiled.map_tiles(mirror, x, [6, 4], [2, 2], [1, 2])
    assert_same(rs.map_tiles(mirror, x, (6, 4), overlap=2, finish=finish), scores.argmax(0, keepdims=keepdims))
    assert_same(np.concatenate(slabs, 1), scores)
    assert all(slab.shape[1] <= 8 for slab in slabs)


def test_a_model_may_reuse_its_buffer_and_change_its_input():
    x, buffer = image(13, 9), np.empty((1, 4, 4), np.float32)

    def model(batch):
        buffer[...] = mirror(batch)
        batch[...] = np.nan
        return buffer

    assert_same(rs.map_tiles(model, x, (4, 4), overlap=2), tiled.map_tiles(mirror, x, [4, 4], [2, 2], [0, 1]))
    assert_same(x, image(13, 9))


@pytest.fixture(params=["memmap", "zarr", "hdf5"])
def on_disk(request, tmp_path):
    """Puts an array on disk, under a name."""
    with h5py.File(tmp_path / "file.h5", "w") as file:

        def store(name, values):
            if request.param == "memmap":
                array = np.memmap(tmp_path / name, values.dtype, "w+", shape=values.shape)
            elif request.param == "zarr":
                array = zarr.create_array(tmp_path / name, shape=values.shape, dtype=values.dtype, chunks=(7, 16))
            else:
                array = file.create_dataset(name, values.shape, values.dtype, chunks=(7, 8))
            array[...] = values
            return array

        yield store


OPTIONS = {"window": [8, 6], "overlap": [4, 2], "axis": [0, 1], "margin": [2, 1]}


def test_from_disk_to_disk(on_disk):
    x = image(37, 11)
    out = on_disk("out", np.zeros(x.shape, bool))
    assert rs.map_tiles(mirror, on_disk("x", x), finish=lambda slab: slab > 1, out=out, **OPTIONS) is out
    assert_same(out[...], tiled.map_tiles(mirror, x, **OPTIONS) > 1)


@pytest.mark.parametrize("flipped", [False, True])
def test_out_may_be_the_array_on_disk_that_is_read(on_disk, flipped):
    x = image(37, 11)
    stored = on_disk("x", x)
    rs.map_tiles(mirror, rs.lazy(stored)[::-1] if flipped else stored, out=stored, **OPTIONS)
    assert_same(stored[...], tiled.map_tiles(mirror, x[::-1] if flipped else x, **OPTIONS))


def test_out_may_be_a_second_handle_of_a_zarr_array(tmp_path):
    x = image(37, 11)
    out = zarr.create_array(tmp_path / "x", data=x, chunks=(4, 11))
    rs.map_tiles(mirror, rs.lazy(zarr.open_array(tmp_path / "x" / ".." / "x", mode="r"))[::-1], out=out, **OPTIONS)
    assert_same(out[...], tiled.map_tiles(mirror, x[::-1], **OPTIONS))


@pytest.mark.parametrize("wrap", [same, torch.from_numpy])
@pytest.mark.parametrize("view", [lambda a: a[:30], lambda a: a[5:], lambda a: a[5:].T])
def test_out_may_overlap_x(view, wrap):
    memory = image(35, 30)
    expected = tiled.map_tiles(lambda b: b + 1, memory[:30], **OPTIONS)
    rs.map_tiles(lambda b: b + 1, wrap(memory[:30]), out=wrap(view(memory)), **OPTIONS)
    assert_same(view(memory), expected)


@pytest.mark.parametrize("wrap", [same, lambda source: rs.lazy(source) * 1])
def test_with_one_thread_only_the_current_batch_is_read(wrap):
    source = tiled.Recording(np.arange(20 * 18).reshape(20, 18))

    def fn(batch):
        assert_same(np.flatnonzero(source.mask()), np.unique(batch))
        source.reads.clear()
        return batch

    with rs.config(threads=1):
        assert_same(rs.map_tiles(fn, wrap(source), (8, 8), overlap=3, batch_size=2), source.array)


def test_pages_of_a_private_map_are_kept(tmp_path):
    np.zeros((6, 1 << 20), np.float32).tofile(tmp_path / "x")
    x, out = (
        np.memmap(tmp_path / "x", np.float32, "c", shape=(6, 1 << 20)),
        np.memmap(tmp_path / "out", np.float32, "w+", shape=(6, 1 << 20)),
    )
    x[...] = 1
    rs.map_tiles(same, x, 1, axis=0, out=out)
    assert (x == 1).all()
    assert (out == 1).all()


def test_memory_does_not_grow_with_the_first_axis():
    def peak(rows):
        x, out = image(rows, 512), np.empty((rows, 512), np.float32)
        tracemalloc.start()
        with rs.config(backend="numpy"):
            rs.map_tiles(same, x, (64, 512), overlap=(32, 0), weights="hann", out=out)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(256)
    assert peak(2560) < 1.2 * peak(256)


@pytest.mark.parametrize("wrap", [same, tiled.Recording, lambda x: rs.lazy(x) * 2])
def test_more_tiles_need_no_more_plans(monkeypatch, wrap):
    plans, make_plan = [], job.make_plan
    monkeypatch.setattr(job, "make_plan", lambda *args: plans.append(1) or make_plan(*args))
    rs.map_tiles(same, wrap(image(3000)), 31, overlap=9, weights="hann", edge="pad")
    assert len(plans) < 25


def test_an_error_in_fn_keeps_its_type_and_gains_the_position():
    def fn(batch):
        if batch[0, 0, 0] == 4 * 12 + 8:
            raise KeyError("mine")
        return batch

    with pytest.raises(KeyError, match=r"position \(4, 8\) on axes \(0, 1\)") as caught:
        rs.map_tiles(fn, np.arange(144).reshape(12, 12), (4, 4))
    assert caught.value.args == ("mine",)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 0}, rs.ShapeError, "window on axis 1"),
        ({"window": (2, 2, 2)}, rs.ShapeError, "3 axes"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"overlap": 4}, rs.ShapeError, "below the window 4, not 4"),
        ({"overlap": -1}, rs.ShapeError, "not -1"),
        ({"overlap": 1.0}, rs.ShapeError, "fractional"),
        ({"overlap": "half"}, TypeError, "overlap"),
        ({"overlap": 1, "margin": 1}, rs.ShapeError, "twice the margin"),
        ({"batch_size": 0}, rs.ShapeError, "batch_size"),
        ({"edge": "wrap"}, ValueError, "edge"),
        ({"reduce": "median"}, ValueError, "reduce"),
        ({"reduce": "max", "weights": "hann"}, ValueError, "weights"),
        ({"weights": [1, 2]}, rs.ShapeError, "window's shape"),
        ({"fn": lambda b: b.astype(int), "reduce": "sum", "weights": "hann", "out": None}, ValueError, "int64"),
        ({"fn": lambda b: b.astype(str), "out": None}, TypeError, "labels"),
        ({"fn": lambda b: b[0]}, rs.ShapeError, "keep the rank"),
        ({"fn": lambda b: (b, b)}, TypeError, "one array"),
        ({"fn": lambda b: b[:, :2]}, rs.ShapeError, "out= has shape"),
        ({"fn": lambda b: b.astype(int)}, TypeError, "out= has dtype"),
        ({"finish": lambda slab: slab[:, :1]}, rs.ShapeError, "finish"),
        ({"finish": lambda slab: slab > 0}, TypeError, "out= has dtype"),
        ({"x": rs.input((3, 8))}, TypeError, "needs data"),
    ],
)
def test_bad_arguments_are_refused_before_any_write(options, error, message):
    out = np.full((3, 8), -1, np.float32)
    with pytest.raises(error, match=message):
        rs.map_tiles(**{"fn": same, "x": image(3, 8), "window": 4, "out": out} | options)
    assert (out == -1).all()


def test_results_must_not_change_from_batch_to_batch():
    with pytest.raises(TypeError, match=r"float64.*\(4,\)"):
        rs.map_tiles(lambda b: b.astype(float) if b[0, 0] else b, np.arange(8), 4)


def test_progress_counts_tiles(capsys):
    rs.map_tiles(same, image(20), 4, batch_size=2, progress=True)
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_stays_torch_and_on_its_device(device, dtype):
    x = torch.from_numpy(image(3, 5, 21)).to(device, dtype)
    options = {"window": [6, 8], "overlap": [0, 4], "axis": [1, 2], "weights": 1 + image(6, 8)}

    def checked(tensor):
        assert (tensor.device, tensor.dtype) == (x.device, dtype)
        return tensor

    with torch.inference_mode():
        result = rs.map_tiles(lambda b: checked(b).flip(-1) * 2, x, finish=checked, batch_size=3, **options)
    expected = tiled.map_tiles(mirror, x.float().cpu().numpy(), **options)
    assert torch.equal(checked(result).cpu(), torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_a_torch_model_on_numpy_data_gives_numpy(device):
    x, gain = image(9, 9), torch.tensor(2.0, requires_grad=True, device=device)
    assert_same(rs.map_tiles(lambda b: torch.from_numpy(b).to(device) * gain, x, (4, 4), overlap=1), x * 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options", [{"weights": "hann", "margin": 1}, {"reduce": "max", "edge": "drop"}, {"reduce": "last", "edge": "pad"}]
)
def test_gradients_reach_the_input_and_the_model(device, options):
    x = torch.from_numpy(image(9, 3)).to(device, torch.float64).requires_grad_()
    gain = torch.from_numpy(image(4, 4)).to(device, torch.float64).requires_grad_()

    def run(x, gain):
        return rs.map_tiles(lambda b: b * gain, x, (4, 4), overlap=2, finish=torch.sin, **options)

    assert torch.autograd.gradcheck(run, (x, gain), fast_mode=True)


def test_torch_compile_leaves_the_loop_alone():
    x = torch.from_numpy(image(6, 6))
    compiled = torch.compile(lambda x: rs.map_tiles(torch.neg, x + 1, (4, 4), overlap=2), backend="eager")
    assert torch.equal(compiled(x), -(x + 1))


def test_jax_stays_jax():
    import jax

    x = jax.numpy.asarray(image(9, 5))
    result = rs.map_tiles(lambda b: b.at[...].multiply(2), x, (4, 6), overlap=2)
    assert isinstance(result, jax.Array)
    assert_same(result, image(9, 5) * 2)
