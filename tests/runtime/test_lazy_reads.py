"""Part of a lazy tensor reads only the part of its source that it needs."""

import itertools
import random

import chains
import h5py
import numpy as np
import oracle
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same
from tiled import Recording

import restride as rs
from restride.runtime import fetching

SIDE = 10_000  # a cube of this side holds a terabyte
KNOWN = 16
CORNERS = np.random.default_rng(0).integers(1, 256, (2 * KNOWN,) * 3, np.uint8)
ENDS = [(slice(0, KNOWN), slice(0, KNOWN)), (slice(SIDE - KNOWN, SIDE), slice(KNOWN, None))]


@pytest.fixture(scope="module", params=["zarr", "hdf5", "memmap"])
def terabyte(request, tmp_path_factory):
    """Zeros that take no room on disk, but for the eight corners, which side by side are `CORNERS`."""
    path, shape = tmp_path_factory.mktemp("terabyte") / "cube", (SIDE,) * 3
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        if request.param == "zarr":
            array = zarr.create_array(path, shape=shape, dtype="uint8", chunks=(80,) * 3)
        elif request.param == "hdf5":
            array = file.create_dataset("cube", shape, "uint8", chunks=(40,) * 3)
        else:
            array = np.memmap(path, "uint8", "w+", shape=shape)
        for corner in np.ndindex(2, 2, 2):
            there, here = zip(*[ENDS[end] for end in corner])
            array[there] = CORNERS[here]
        yield array
    if request.param == "memmap":
        path.unlink()


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_one_window_of_a_padded_terabyte(terabyte, mode):
    source = Recording(terabyte)
    expected = np.pad(CORNERS, 4, mode)[:8, -8:, 4:12]
    for array in (source, terabyte):
        windows = rs.unfold(rs.pad(rs.lazy(array), 4, mode), (8, 8, 8), 4)
        assert_same(windows[0, -1, 1].compute(), expected)
    assert 0 < source.cells_read <= expected.size


def test_every_backend_reads_regions(backend):
    source = Recording(np.broadcast_to(np.arange(SIDE, dtype=np.int32), (SIDE,) * 3))
    window = rs.unfold(rs.pad(rs.lazy(source), 2, "wrap"), (4, 4, 4), 4)[7, 7, 0]
    assert_same(window.compute(), np.broadcast_to(np.int32([SIDE - 2, SIDE - 1, 0, 1]), (4, 4, 4)))
    assert source.cells_read == 64


@pytest.mark.parametrize("bounds", ["clamp", "pad"])
def test_crops_of_a_padded_terabyte(terabyte, bounds):
    source, starts = Recording(terabyte), np.array([[-1, 2, 3], [SIDE + 1, 0, SIDE - 5]])
    near = np.where(starts > KNOWN, starts - SIDE + 2 * KNOWN, starts)
    expected = oracle.crops(np.pad(CORNERS, 2, "reflect"), near, (5, 6, 7), (0, 1, 2), bounds)
    for array in (source, terabyte):
        assert_same(
            rs.crops(rs.pad(rs.lazy(array), 2, "reflect"), starts, (5, 6, 7), bounds=bounds).compute(), expected
        )
    assert source.cells_read <= expected.size


def test_take_of_the_windows_of_a_terabyte(terabyte):
    source, picks = Recording(terabyte), np.array([-1, 0, 1, -1])
    expected = np.stack([CORNERS[start : start + 8, :8, -8:] for start in (24, 0, 4, 24)])
    for array in (source, terabyte):
        windows = rs.unfold(rs.lazy(array), (8, 8, 8), 4)
        assert_same(windows[:, 0, -1].take(picks, 0).compute(), expected)
        assert_same(windows.take(picks, 0)[:, 0, -1].compute(), expected)
    assert source.cells_read <= 2 * expected.size


def test_steps_are_left_to_the_storage(terabyte):
    source, key = Recording(terabyte), np.s_[:: -(SIDE - 1), 3 :: SIDE - 5, 2:9:3]
    assert_same(rs.lazy(source)[key].compute(), CORNERS[::-31, 3::27, 2:9:3])
    assert source.cells_read == 12


def test_part_of_a_fold_reads_the_windows_that_land_there():
    source = Recording(np.broadcast_to(np.float32(1), (10**9, 400)))
    part = rs.fold(rs.lazy(source), 10**10 + 390, 10)[10**9 : 10**9 + 5]
    assert_same(part.compute(), np.full(5, 40, np.float32))
    assert source.cells_read <= 40 * 400


class Numbered:
    """Each cell holds its flat index. A large read is refused."""

    dtype = np.dtype(np.int64)

    def __init__(self, *shape):
        self.shape = shape

    def __getitem__(self, key):
        cells = [range(extent)[part] for extent, part in zip(self.shape, key)]
        assert np.prod([*map(len, cells)], dtype=float) < 1e6, key
        return np.ravel_multi_index(np.ix_(*cells), self.shape)


SPARSE = {
    "over the end of a plane": (lambda x: x.reshape(-1)[SIDE**2 - 3 : SIDE**2 + 3], SIDE**2 + np.arange(-3, 3)),
    "far apart windows": (
        lambda x: rs.unfold(x[0], (2, 30), 3000),
        np.add.outer(*[np.add.outer(np.arange(n) * SIDE, np.arange(m)) * k for n, m, k in ((4, 4, 3000), (2, 30, 1))]),
    ),
    "two crops": (
        lambda x: rs.crops(x[0], [[0, 0], [9000, 7000]], (4, 4)),
        np.add.outer([0, 9000 * SIDE + 7000], np.add.outer(np.arange(4) * SIDE, np.arange(4))),
    ),
    "dilated windows": (
        lambda x: rs.unfold(x[0, 0], 3, dilation=4000)[:50],
        np.add.outer(np.arange(50), np.arange(3) * 4000),
    ),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_read_does_not_fetch_the_box_around_it(name):
    function, expected = SPARSE[name]
    source = Recording(Numbered(SIDE, SIDE, SIDE))
    assert_same(function(rs.lazy(source)).compute(), expected)
    assert source.cells_read <= 2 * expected.size


def test_a_diagonal_is_fetched_in_steps():
    source = Recording(Numbered(SIDE, SIDE))
    assert_same(rs.lazy(source).reshape(-1)[:: SIDE + 1].compute(), np.arange(SIDE) * (SIDE + 1))
    assert source.cells_read < SIDE**2 / 50
    assert len(source.reads) < 500


def test_random_chains_over_storage(tmp_path, scale):
    @settings(max_examples=100 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        chain = chains.random_chain(rng, chains.NUMBERS, largest=8000, layouts=False)
        stored = chain.input
        if stored.dtype.kind != "V" and stored.size and rng.random() < 0.3:
            stored = rng.choice(
                [lambda: zarr.create_array({}, data=stored), lambda: file.create_dataset(None, data=stored)]
            )()
        part = chains.index(rng, chain.expected)
        result = part.ours(chain.apply(rs.lazy(Recording(stored))))
        assert_same(result.compute(), part.theirs(chain.expected), (chain, part.text))

    with h5py.File(tmp_path / "chains.h5", "w") as file, rs.config(backend="numpy"):
        check()


def test_one_cell_of_a_random_chain_reads_one_cell(scale):
    moves = [step for step in chains.MOVES if step not in (chains.take, chains.crops)]

    @settings(max_examples=80 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        chain = chains.random_chain(rng, [np.dtype("int32")], moves, largest=8000, layouts=False)
        if chain.expected.size:
            source, cell = Recording(chain.input), tuple(map(rng.randrange, chain.expected.shape))
            assert_same(chain.apply(rs.lazy(source))[cell].compute(), chain.expected[cell], chain)
            assert source.cells_read <= 1, chain

    with rs.config(backend="numpy"):
        check()


@pytest.mark.parametrize("chunks", [None, (4, 5, 6), (40, 1, 7), (1, 50, 60)])
@pytest.mark.parametrize("key", [np.s_[:], np.s_[3:-2, 7:, 1:-9], np.s_[1::3, ::7, 2:], np.s_[5], np.s_[:, :, 11]])
def test_a_plain_copy_is_fetched_into_its_result(monkeypatch, chunks, key):
    monkeypatch.setattr(fetching, "BLOCK_BYTES", 4000)
    x = np.arange(40 * 50 * 60, dtype=">i4").reshape(40, 50, 60)
    source = Recording(x)
    source.chunks = chunks
    part = rs.lazy(source)[key].reshape(-1)
    assert_same(part.compute(), x[key].reshape(-1).astype(np.int32))
    assert source.cells_read == x[key].size
    held = max(4 * np.prod([len(cells) for cells in read]) for read in source.reads)
    assert part.explain().scratch_bytes == held <= max(4000, 4 * np.prod(chunks or 1))
    touched = [{tuple(np.array(cell) // (chunks or 1)) for cell in _corners(read)} for read in source.reads]
    assert sum(map(len, touched)) == len(set().union(*touched))


def _corners(read):
    return itertools.product(*[(cells[0], cells[-1]) for cells in read])
