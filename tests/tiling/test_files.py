"""Files as people save them, and what reading and writing them costs."""

import bz2
import collections
import contextlib
import gzip
import io
import itertools
import lzma
import tarfile
import threading
import tracemalloc
import zipfile

import h5py
import netCDF4
import nibabel
import numpy as np
import pytest
import tifffile
import tiled
import xarray as xr
import zarr
from oracle import assert_same

import restride as rs
from restride.tiling import background, blocks, decoding, shelf, tiff

OPTIONS = {"window": [16, 12], "overlap": [8, 4], "axis": [0, 1]}

pytestmark = pytest.mark.usefixtures("without_compiling")


def mirror(batch):
    return batch[:, ::-1]


def values(*shape, dtype="int16"):
    return np.random.default_rng(0).integers(0, 250, shape).astype(dtype)


def assert_tiles_as(source, loaded):
    loaded = loaded.astype(loaded.dtype.newbyteorder("="))
    assert_same(np.asarray(rs.map_tiles(mirror, source, **OPTIONS)), tiled.map_tiles(mirror, loaded, **OPTIONS))


@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz"])
@pytest.mark.parametrize(("dtype", "order"), [("int16", "<"), ("float32", ">")])
def test_nifti(cramped, tmp_path, name, dtype, order):
    header = nibabel.Nifti1Header(endianness=order)
    header.set_data_dtype("int16")  # floats are then stored with a slope
    nibabel.save(nibabel.Nifti1Image(values(35, 21, 3, 2, dtype=dtype), np.eye(4), header), tmp_path / name)
    image = nibabel.load(tmp_path / name)
    for source in (image, image.dataobj):
        assert_tiles_as(source, np.asarray(image.dataobj))


@pytest.mark.parametrize("name", ["x.nii.gz", "x.nii.bz2"])
def test_a_volume_that_compression_makes_larger(tmp_path, name):
    x = np.random.default_rng(0).integers(0, 256, (30, 30, 240), np.uint8)
    nibabel.save(nibabel.Nifti1Image(x, np.eye(4)), tmp_path / name)
    assert_same(rs.map_tiles(np.invert, nibabel.load(tmp_path / name), (15, 15), axis=(0, 1)), ~x)


def test_a_gzipped_volume_is_decompressed_once(cramped, tmp_path, monkeypatch):
    x = values(35, 21, 9, 2)
    nibabel.save(nibabel.Nifti1Image(x, np.eye(4)), tmp_path / "x.nii.gz")
    image, sizes, read = nibabel.load(tmp_path / "x.nii.gz"), [], gzip._GzipReader.read

    def counted(self, size=-1):
        data = read(self, size)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(gzip._GzipReader, "read", counted)
    assert_same(rs.map_tiles(np.negative, image, (16, 12, 4), overlap=0.5, axis=(0, 1, 2)), -x)
    assert x.nbytes <= sum(sizes) < 1.5 * x.nbytes


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"byteorder": ">"},
        {"compression": "zlib", "rowsperstrip": 1},
        {"compression": "zlib", "tile": (16, 16), "byteorder": ">"},
    ],
)
def test_tiff_pyramids(cramped, tmp_path, layout):
    x, layout = values(38, 26, 3, dtype="uint16"), dict(layout)
    with tifffile.TiffWriter(tmp_path / "x.tif", byteorder=layout.pop("byteorder", None)) as writer:
        writer.write(x, subifds=1, photometric="rgb", **layout)
        writer.write(x[::2, ::2], subfiletype=1, photometric="rgb", **layout)
    with tifffile.TiffFile(tmp_path / "x.tif") as file:
        assert_tiles_as(file.series[0], x)
        assert_tiles_as(file.series[0].levels[1], x[::2, ::2])
        assert_tiles_as(file.pages[0], x)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_later_page_of_a_tiff_stack(tmp_path, compression):
    x = values(5, 35, 21)
    tifffile.imwrite(tmp_path / "x.tif", x, compression=compression)
    with tifffile.TiffFile(tmp_path / "x.tif") as file:
        file.pages.useframes = True
        assert_tiles_as(file.pages[2], x[2])


@contextlib.contextmanager
def opened_tiff(path, how):
    with contextlib.ExitStack() as stack:
        options, packed = {}, path.with_suffix(".packed")
        if how in (gzip, bz2, lzma):
            packed.write_bytes(how.compress(path.read_bytes()))
            source = stack.enter_context(how.open(packed))
        elif how == "zip":
            with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.write(path, "x.tif")
            source = stack.enter_context(zipfile.ZipFile(packed)).open("x.tif")
        elif how == "tar":
            with tarfile.open(packed, "w:gz") as archive:
                archive.add(path, "x.tif")
            source = stack.enter_context(tarfile.open(packed)).extractfile("x.tif")
        elif how == "buffered gzip":
            packed.write_bytes(gzip.compress(path.read_bytes()))
            source = stack.enter_context(io.BufferedReader(gzip.GzipFile(packed)))
        elif how == "embedded":
            packed.write_bytes(b"abc" + path.read_bytes())
            source, options = packed, {"offset": 3}
        elif how == "bytes":
            source = io.BytesIO(path.read_bytes())
        else:
            source, options = path, {"mode": how}
        yield stack.enter_context(tifffile.TiffFile(source, **options))


@pytest.mark.parametrize("how", [gzip, bz2, lzma, "zip", "tar", "buffered gzip", "embedded", "bytes", "r+"])
@pytest.mark.parametrize("layout", [{"byteorder": ">"}, {"tile": (16, 16)}, {"compression": "zlib"}])
def test_a_tiff_however_it_was_opened(tmp_path, monkeypatch, how, layout):
    monkeypatch.setattr(tiff, "_COPY_BYTES", 1000)
    x = np.random.default_rng(0).integers(0, 1 << 16, (2, 20, 21), np.uint16)
    tifffile.imwrite(tmp_path / "x.tif", x, **layout)
    with opened_tiff(tmp_path / "x.tif", how) as file:
        assert_same(rs.map_tiles(np.invert, file, (16, 12)), ~x)
        assert_same(rs.map_tiles(np.invert, file.pages[1], (16, 12)), ~x[1])
        assert_same(file.asarray(), x)


@pytest.mark.parametrize("layout", [{}, {"tile": (16, 16)}])
def test_a_gzipped_tiff_is_not_decompressed_for_each_tile(cramped, tmp_path, monkeypatch, layout):
    x, rewinds, rewind = values(5, 160, 160), [], gzip._GzipReader._rewind
    tifffile.imwrite(tmp_path / "x.tif", x, **layout)
    with opened_tiff(tmp_path / "x.tif", gzip) as file:
        series = file.series[0]
        monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(rewind(self)))
        assert_same(rs.map_tiles(np.negative, series, (32, 80)), -x)
    assert len(rewinds) <= 2 * len(x)  # tifffile goes back for the tags of each page


@pytest.mark.parametrize("chunks", [None, (8, 8)])
@pytest.mark.parametrize("axis", [(0, 1), (1, 2)])
def test_an_hdf5_dataset_whose_elements_are_arrays(cramped, tmp_path, chunks, axis):
    x, options = values(20, 13, 5, dtype="f4") + 1, {"window": (8, 3), "overlap": 1, "axis": axis}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        source, out = (file.create_dataset(name, (20, 13), np.dtype(("f4", 5)), chunks=chunks) for name in "xy")
        source[...] = x
        assert_same(rs.map_tiles(np.negative, source, **options), -x)
        assert rs.map_tiles(np.negative, source, out=out, resume=tmp_path / "progress", **options) is out
        assert_same(out[...], -x)
        rs.map_tiles(np.square, source, out=source, **options)
        assert_same(source[...], x * x)


def test_an_hdf5_field_that_is_an_array(tmp_path):
    records = np.zeros(35, [("trace", "i2", 21), ("time", "f8")])
    records["trace"] = values(35, 21)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        assert_tiles_as(file.create_dataset("x", data=records).fields("trace"), records["trace"])


def test_a_path_or_a_group_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"path .*x\.h5"):
        rs.map_tiles(mirror, tmp_path / "x.h5", 4)
    with h5py.File(tmp_path / "x.h5", "w") as file, pytest.raises(TypeError, match="File holds several"):
        rs.map_tiles(mirror, file, 4)


def test_hdf5_zarr_and_netcdf(cramped, tmp_path):
    x = values(35, 21, dtype=">f4")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        assert_tiles_as(file.create_dataset("x", data=x, chunks=(5, 21), compression="gzip"), x)
    assert_tiles_as(zarr.create_array(tmp_path / "f", data=x, chunks=(20, 9), order="F", zarr_format=2), x)
    assert_tiles_as(zarr.create_array(tmp_path / "s", data=x, chunks=(10, 7), shards=(20, 21)), x)
    packing = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1, "zlib": True, "chunksizes": (8, 8)}
    grid = xr.DataArray(x.astype("f4"), dims=("y", "x"))
    xr.Dataset({"full": grid, "holed": grid.where(grid > 9)}).to_netcdf(
        tmp_path / "x.nc", encoding={"full": packing, "holed": packing}
    )
    with xr.open_dataset(tmp_path / "x.nc", cache=False) as file:
        assert_tiles_as(file["holed"], file["holed"].values)
    with netCDF4.Dataset(tmp_path / "x.nc") as file:
        assert_tiles_as(file["full"], file["full"][:].data)


def climate():
    coords = {"time": [1, 2, 3], "lat": np.linspace(-60, 60, 9), "lon": np.arange(12) * 30, "height": 2.0}
    grid = xr.DataArray(values(3, 9, 12, dtype="f4"), coords, ("time", "lat", "lon"), "tas")
    return grid.assign_coords(area=grid.lat * grid.lon)


def test_a_labelled_result_keeps_what_still_applies():
    x, options = climate(), {"window": (6, 4), "axis": ("lon", "lat"), "overlap": 2}
    xr.testing.assert_identical(rs.map_tiles(np.negative, x, flips="lon", **options), -x)
    xr.testing.assert_identical(rs.map_tiles(lambda b: b[..., 1:-1, 1:-1], x, margin=1, **options), x[:, 1:-1, 1:-1])
    xr.testing.assert_identical(rs.map_tiles(lambda b: b[:, :1], x, **options), x[:1].drop_vars("time"))
    xr.testing.assert_identical(rs.map_tiles(abs, x, finish=lambda s: s.argmax(0), **options), x.argmax("time"))
    doubled = rs.map_tiles(lambda b: b.repeat(2, -1), x, **options)
    assert (doubled.dims, set(doubled.coords)) == (x.dims, {"time", "lat", "height"})
    with pytest.raises(rs.ShapeError, match="'level'"):
        rs.map_tiles(abs, x, 2, axis="level")


def test_labelled_arrays_are_matched_by_name():
    x = climate()
    land = (x.area > 0).transpose("lon", "lat")
    result = rs.map_tiles(lambda b: b[0] * b[1].mT[:, None], (x, land), (3, 4), axis=("lat", "lon"), where=land)
    assert_same(result.values, (x * land).values)


class Counting:
    """A stored array that counts how often each chunk is read or written, and by which threads."""

    def __init__(self, array, chunks):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.uses, self.threads = collections.Counter(), set()

    def _note(self, key):
        self.threads.add(threading.current_thread())
        self.uses.update(itertools.product(*[range(s.start // n, -(-s.stop // n)) for s, n in zip(key, self.chunks)]))

    def __getitem__(self, key):
        self._note(key)
        return self.array[key]

    def __setitem__(self, key, part):
        self._note(key)
        self.array[key] = part


@pytest.mark.parametrize("chunks", [(5, 7), (32, 32), (1, 33), (40, 1), (40, 33)])
def test_each_chunk_is_decoded_once_and_written_once(cramped, chunks):
    x, out = Counting(values(40, 33), chunks), Counting(np.zeros((40, 33), np.int16), chunks)
    rs.map_tiles(np.negative, x, (16, 12), overlap=0.75, out=out)
    assert_same(out.array, -x.array)
    assert set(x.uses.values()) == set(out.uses.values()) == {1}


def test_a_large_chunk_goes_to_the_temporary_file_once(monkeypatch, tmp_path):
    saved, save = [], shelf.Shelf._save
    monkeypatch.setattr(shelf, "MEMORY_BYTES", 8000)
    monkeypatch.setattr(shelf.Shelf, "_save", lambda self, array: saved.append(array.nbytes) or save(self, array))
    x, out = values(128, 250), Counting(np.zeros((128, 250), np.int16), (64, 64))
    rs.map_tiles(np.negative, x, (8, 8), out=out)
    assert_same(out.array, -x)
    assert set(out.uses.values()) == {1}
    assert 0 < sum(saved) <= x.nbytes


def test_storage_works_while_the_model_runs(cramped, monkeypatch):
    monkeypatch.setattr(decoding, "_READ_BYTES", 32)  # one chunk, so that no fetch takes the next along
    ahead, behind = threading.Event(), threading.Event()

    class Source(Counting):
        def __getitem__(self, key):
            if key[0].start == 16:
                ahead.set()
            return super().__getitem__(key)

    class Target(Counting):
        def __setitem__(self, key, part):
            assert key[0].start != 12 or behind.wait(30)
            super().__setitem__(key, part)

    def model(batch):
        assert batch[0, 0] != 12 or ahead.wait(30)
        if batch[0, 0] == 16:
            behind.set()
        return batch

    x, out, threads = Source(np.arange(40), (4,)), Target(np.zeros(40, int), (4,)), threading.active_count()
    rs.map_tiles(model, x, 4, out=out)
    assert_same(out.array, x.array)
    assert threading.active_count() == threads


def test_one_thread_means_the_callers(cramped):
    x, out = Counting(np.arange(40), (4,)), Counting(np.zeros(40, int), (4,))
    with rs.config(threads=1):
        rs.map_tiles(np.negative, x, 4, out=out)
    assert x.threads == out.threads == {threading.current_thread()}


@pytest.mark.parametrize("axis", [0, 1])
def test_memory_is_flat_along_every_axis(monkeypatch, axis):
    for module, name in [(blocks, "BLOCK_BYTES"), (shelf, "MEMORY_BYTES"), (background, "QUEUE_BYTES")]:
        monkeypatch.setattr(module, name, 1 << 19)

    def peak(factor):
        shape = [(768 * factor, 1024), (768, 1024 * factor)][axis]
        x, out = (Counting(np.ones(shape, np.float32), (256, 256)) for _ in range(2))
        tracemalloc.start()
        with rs.config(threads=1):
            rs.map_tiles(np.negative, x, (384, 384), overlap=64, out=out)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (out.array == -1).all()
        return most

    assert peak(10) < 1.3 * peak(1)
