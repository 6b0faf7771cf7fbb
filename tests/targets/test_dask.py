import os
import pickle
import random
import signal
import time

import chains
import dask
import dask.array as da
import numpy as np
import pytest
import tiled
import zarr
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

import restride as rs


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def random_chunks(rng, x):
    """Up to about 16 chunks of uneven sizes, some of them empty."""
    chunks = []
    for n in x.shape:
        edges = sorted(rng.randint(0, n) for _ in range(rng.randint(0, 3 if x.ndim < 3 else 1)))
        chunks.append(tuple(np.diff([0, *edges, n]).tolist()))
    return da.from_array(x, tuple(chunks), name=False)


def checked_chunk_by_chunk(array):
    """The values, with each chunk of the shape and dtype that the array claims."""

    def check(chunk, block_info):
        assert (chunk.shape, chunk.dtype) == (tuple(block_info[None]["chunk-shape"]), array.dtype)
        return chunk

    assert isinstance(array, da.Array)
    return array.map_blocks(check, meta=array._meta, dtype=array.dtype).compute()


def needed_chunks(result, index):
    """The source chunks on which the one task of a chunk depends."""
    return {key[1:] for key in result.dask.layers[result.name][(result.name, *index)].dependencies}


def test_random_chains_equal_numpy(scale):
    @settings(max_examples=40 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        chain = chains.random_chain(rng, chains.NUMBERS, largest=2000, layouts=False)
        with rs.config(backend="numpy"):
            result = rs.fuse(chain.apply)(random_chunks(rng, chain.input))
        if result.npartitions < 100:
            assert_same(checked_chunk_by_chunk(result), chain.expected, chain)

    check()


def test_random_tilings_equal_a_loop_over_tiles(scale):
    @settings(max_examples=15 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        fn, x, options, expected = tiled.random_case(rng)
        with rs.config(backend="numpy"):
            result = rs.map_tiles(fn, random_chunks(rng, x), batch_size=3, **options)
        assert_same(checked_chunk_by_chunk(result), expected, (x.shape, options))

    check()


def test_tasks_run_on_the_backend_that_was_named(backend):
    x = numbered(6, 8)
    result = rs.pad(da.from_array(x, (3, 8)), 2, "reflect")
    assert_same(result.compute(scheduler="threads"), np.pad(x, 2, "reflect"))


def test_building_computes_nothing():
    def refuse(chunk):
        raise AssertionError("a chunk was computed")

    x = da.zeros((40, 40), chunks=10).map_blocks(refuse, meta=np.empty((0, 0)))
    indices = da.zeros(9, chunks=3, dtype=int).map_blocks(refuse, meta=np.empty(0, int))
    results = [
        rs.unfold(x, (4, 4), 2),
        rs.take(x, indices, 0),
        rs.lazy(x).T[3:].compute(),
        rs.map_tiles(lambda b: b, rs.lazy(x).T, (8, 8), overlap=2),
        *rs.split(x, 2),
    ]
    for result in results:
        assert isinstance(result, da.Array)
        assert len(dict(result.dask.layers[result.name])) == result.npartitions > 1


LINE = numbered(40)
SHUFFLE = np.array([37, 1, 2, 38, 20, 21, 22, 9])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: rs.unfold(x, 11, 2),  # a halo wider than two chunks
        lambda x: rs.unfold(x, 3, dilation=13),
        lambda x: rs.pad(x, 9, "wrap"),
        lambda x: rs.pad(x, 50, "reflect"),
        lambda x: rs.roll(x, 2),
        lambda x: x[::-9],
        lambda x: x.reshape(4, 10).T,
        lambda x: rs.take(x, SHUFFLE),
        lambda x: rs.crops(x, SHUFFLE[:, None], 6, bounds="clamp"),
    ],
)
def test_a_chunk_depends_on_just_the_chunks_that_it_needs(function):
    result, expected = rs.fuse(function)(da.from_array(LINE, 4)), rs.fuse(function)(LINE)
    assert_same(result.compute(), expected)
    assert result.npartitions > 1
    for index, place in zip(np.ndindex(result.numblocks), da.core.slices_from_chunks(result.chunks)):
        assert needed_chunks(result, index) == {(int(cell) // 4,) for cell in expected[place].flat}, index


def test_merges_depend_on_the_windows_that_land():
    windows = da.from_array(numbered(10, 6), (1, 6))
    folded = rs.fold(windows, 24, 2)
    assert needed_chunks(folded, (5,)) == {(3, 0), (4, 0), (5, 0)}
    with dask.config.set({"array.chunk-size": 24}):
        pasted = rs.paste(windows, np.arange(10)[::-1, None] * 6, 60)
    assert needed_chunks(pasted, (2,)) == {(7, 0)}
    assert_same(pasted.compute(), numbered(10, 6)[::-1].ravel())


def test_indices_may_be_a_dask_array():
    table, indices = numbered(20_000, 2), np.arange(48).reshape(6, 8) * 97 - 500
    result = rs.take(table, da.from_array(indices, (2, 8)), 0)
    assert_same(result.compute(), table[indices])
    assert needed_chunks(rs.take(table[:, 0][:9], da.zeros(12, chunks=4, dtype=int)), (1,)) == {(1,)}


def test_many_known_indices_narrow_the_source_too():
    x, indices = numbered(4000), np.arange(3999, 0, -2)
    result = rs.take(da.from_array(x, 500), indices)
    assert_same(result.compute(), x[indices])
    assert needed_chunks(result, (0,)) == {(6,), (7,)}


def test_bad_known_positions_raise_at_once():
    with pytest.raises(IndexError, match="40"):
        rs.take(da.from_array(LINE, 4), [40])


def test_a_tiled_chunk_depends_on_the_tiles_that_land_on_it():
    result = rs.map_tiles(lambda b: b, da.from_array(LINE, 2), 8, overlap=4)
    assert result.chunks == ((8,) * 5,)
    assert needed_chunks(result, (2,)) == {(number,) for number in range(6, 14)}


def test_chunks_follow_the_data():
    x = da.zeros((30, 40), chunks=((7, 23), (10,) * 4))
    assert rs.transpose(x).chunks == x.T.chunks
    assert rs.astype(x, "int8").chunks == x.chunks
    assert rs.stack([x, x]).chunks == ((1, 1), *x.chunks)
    assert rs.unfold(x, 4, 2).chunks == ((7, 23), (5, 5, 5, 4), (4,))
    assert rs.reshape(x, (30, 8, 5)).chunks == ((7, 23), (2,) * 4, (5,))
    windows = rs.unfold(da.zeros((4096, 4096), chunks=2048), (64, 64))
    assert windows.chunksize[2:] == (64, 64)
    assert 8 * np.prod(windows.chunksize) < 1.1 * 2**27


def test_one_chunk_of_a_huge_array_plans_one_task():
    x = da.ones((10**6, 10**6), chunks=4000, dtype="uint8")
    windows = rs.unfold(rs.pad(x, 2), (4, 4), 4)
    assert_same(windows.blocks[0, 0].compute()[0, 0], np.pad(np.ones((2, 2), "uint8"), (2, 0)))
    assert not windows.dask.layers[windows.name].is_materialized()


def test_a_long_chain_can_be_sent_to_workers():
    x = rs.lazy(da.from_array(LINE, 20))
    for _ in range(500):
        x = x + 1
    result = x.compute()
    assert_same(result.compute(), LINE + 500)
    assert_same(pickle.loads(pickle.dumps(result)).compute(), LINE + 500)


def test_several_outputs_and_several_kinds_of_input(tmp_path):
    a, b = numbered(6, 8), numbered(8)
    stored = zarr.create_array(tmp_path, data=-a)
    results = rs.fuse(lambda a, b, c: {"sum": a * b + c, "b": b[::-1]})(da.from_array(a, 3), b, stored)
    expected = {"sum": a * b - a, "b": b[::-1].copy()}
    b[...] = 0
    for name, result in results.items():
        assert_same(checked_chunk_by_chunk(result), expected[name])


def test_out_is_filled_now_even_if_it_is_the_source(tmp_path):
    x = numbered(12, 8)
    stored = zarr.create_array(tmp_path, data=x, chunks=(3, 8))
    assert rs.flip(da.from_zarr(stored), 0, out=stored) is stored
    assert_same(stored[...], x[::-1])
    out = np.empty(12, np.intp)
    rs.map_tiles(lambda b: -b, da.from_array(x, 3), 4, axis=0, finish=lambda slab: slab.argmin(1), out=out)
    assert_same(out, np.full(12, 7))
    with pytest.raises(rs.ShapeError, match="out="):
        rs.flip(da.from_array(x, 3), out=out)


def test_unknown_chunk_sizes_and_masks_are_refused():
    x = da.from_array(LINE, 4)
    with pytest.raises(rs.ShapeError, match="compute_chunk_sizes"):
        rs.flip(x[x > 3])
    with pytest.raises(TypeError, match="mask"):
        rs.flip(da.ma.masked_greater(x, 3))


@pytest.mark.large
def test_zarr_to_zarr_on_a_cluster_that_loses_a_worker(tmp_path):
    x, gate = numbered(48, 40), tmp_path / "gate"
    zarr.create_array(tmp_path / "x", data=x, chunks=(8, 20))

    def model(batch):
        # The first task to get past the middle of the array waits here, and is killed with its worker.
        if batch.min() > x.size // 2 and not gate.exists():
            try:
                gate.symlink_to(tmp_path / "x")
            except FileExistsError:
                return batch[..., ::-1]
            (tmp_path / "victim.tmp").write_text(str(os.getpid()))
            (tmp_path / "victim.tmp").rename(tmp_path / "victim")
            time.sleep(120)
        return batch[..., ::-1]

    options = {"window": [12, 12], "overlap": [4, 4], "axis": [0, 1]}
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        env={"PYTHONPATH": os.path.dirname(rs.__path__[0])},
    )
    with cluster, Client(cluster) as client, rs.config(backend="numpy"):
        workers = set(client.run(os.getpid).values())
        result = rs.map_tiles(model, rs.pad(da.from_zarr(tmp_path / "x"), 10, "reflect"), **options)
        out = zarr.create_array(tmp_path / "out", shape=result.shape, dtype=result.dtype, chunks=result.chunksize)
        job = client.compute(da.store(result, out, lock=False, compute=False))
        deadline = time.monotonic() + 120
        while not (tmp_path / "victim").exists():
            assert time.monotonic() < deadline
            assert not job.done(), job.result()
            time.sleep(0.02)
        victim = int((tmp_path / "victim").read_text())
        assert victim in workers
        os.kill(victim, signal.SIGKILL)
        job.result(timeout=120)
    assert_same(out[...], tiled.map_tiles(lambda b: b[..., ::-1], np.pad(x, 10, "reflect"), **options))


@pytest.mark.parametrize("source", [np.asarray, da.from_array])
def test_map_tiles_writes_to_a_dask_array(source):
    x, out = numbered(9, 5) + 1, da.zeros((9, 5), dtype=np.float32, chunks=(4, 3))
    assert rs.map_tiles(np.negative, source(x), (2, 3), overlap=1, out=out) is out
    assert_same(out.compute(), -x)


def test_a_dask_array_that_is_closed_over_is_read_as_it_is_now():
    x = numbered(4, 3)
    offset = da.from_array(x, chunks=2)
    shifted = rs.fuse(lambda a: a + offset)
    shifted(x)
    offset[0] = -1
    assert_same(shifted(x).compute(), x + offset.compute())
