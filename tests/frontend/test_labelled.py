"""xarray and `numpy.ma` under `fuse`: their own results, with the array work beneath them in one flush."""

import gc
import threading
import warnings
import weakref

import numpy as np
import pytest
from capturing import captured

import restride as rs
from restride.frontend.log import programs
from restride.frontend.log.lines import lines_of

xr = pytest.importorskip("xarray")

from labelled import assert_alike, check, check_chunked, check_labelled, check_masked, data_arrays, masked_arrays  # noqa: E402

from benchmarks import labelled as jobs  # noqa: E402


@pytest.fixture(autouse=True)
def _only_numpy():
    with xr.set_options(use_bottleneck=False, use_numbagg=False):
        yield


@pytest.fixture
def flushes(monkeypatch):
    """For each run of a log, the bytes of the arrays that it fills."""
    found, begin = [], programs.Run.__init__

    def noting(run, batch, settings):
        lines, _ = lines_of(batch.flat, batch.memories, batch.constants)
        owners = [batch.alive[memory.index] for memory in {memory for line in lines for memory in line.written}]
        found.append(sum(owner.nbytes for owner in owners if owner is not None))
        begin(run, batch, settings)

    monkeypatch.setattr(programs.Run, "__init__", noting)
    return found


def _compare(function, *arguments, way="tiny"):
    with warnings.catch_warnings(action="ignore"):
        expected = function(*arguments)
        with captured(way):
            got = rs.fuse(function)(*arguments)
    assert_alike(got, expected)
    return got


@pytest.mark.parametrize(("way", "count"), [("tiny", 4), ("numpy", 2), ("llvm", 1)])
def test_random_programs(way, count, scale):
    for seed in range(count * scale):
        check_labelled(1000 * count + seed, way)
        check_masked(1000 * count + seed, way)


JOBS = {
    "anomaly": lambda side: jobs.temperatures(8, side, side),
    "vegetation": lambda side: jobs.bands(3 * side),
    "rolling": lambda side: jobs.temperatures(8, side, side),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_fills_only_its_result(name, flushes):
    result = _compare(getattr(jobs, name), JOBS[name](68), way="default")
    assert flushes == [result.nbytes]


def test_a_weighted_mean_is_one_flush_after_a_contraction_that_has_no_rule(flushes):
    a = xr.DataArray(np.arange(48.0).reshape(6, 8), dims=("y", "x"))
    _compare(lambda a: xr.dot(a * 2, a, a, dim=...), a)
    flushes.clear()
    _compare(lambda a: (a * 2).weighted(a[0]).mean(("x", "y")), a)
    assert len(flushes) == 1


@pytest.mark.parametrize("way", ["default", "tiny"])
@pytest.mark.parametrize("has_gaps", [True, False])
def test_a_masked_variance_fills_nothing_of_the_size_of_its_data(way, has_gaps, flushes):
    values = jobs.temperatures(200, 12, 16).values
    x = np.ma.masked_invalid(values if has_gaps else np.nan_to_num(values))
    _compare(jobs.masked_variance, x, way=way)
    assert flushes and sum(flushes) < x.size


@pytest.mark.parametrize(
    "expression",
    [
        "a.where(a > 2).fillna(b).transpose(..., 'x')",
        "a.isel(time=slice(1, None)).sel(y=slice(2, 5)) - a.isel(time=[2, 0]).mean('time')",
        "xr.concat([a, a * 2], 'pair').pad(pair=1).roll(x=2).shift(y=1).diff('time')",
        "a.weighted(b.y).mean(('x', 'y')) + a.coarsen(x=2).max().sum('x') + a.rolling(y=3).min().sum('y')",
        "xr.apply_ufunc(lambda p, q: p * q + 1, np.sqrt(a), a.copy()) - a.mean()",
        "(xr.Dataset({'p': a, 'q': b}) * 2).assign(r=lambda ds: ds.p - ds.q).r",
    ],
)
def test_a_chain_is_one_flush(expression, flushes):
    a = xr.DataArray(np.arange(48_000.0).reshape(4, 6, -1) % 7, {"y": np.arange(6.0)}, ("time", "y", "x"))
    _compare(eval(f"lambda b: (lambda a: {expression})(b * 2)"), a, way="default")
    assert len(flushes) == 1


@pytest.mark.parametrize(
    "line",
    [
        "return v0.min().where(v1 < 5.37, -1)",
        "return xr.Dataset({'k': ('k', (v0 * 2).values[0, 0])})",
        "return xr.Dataset({'p': v0 + 1}, {'p2': (v0 * 2).variable}) + (v1 * 2).assign_coords(p2=(v0 * 2).variable[0])",
        "y = v0.values * 2; return xr.Variable('s', y[y > 4]).shape",
        "y = v0.values[0, 0] * 2; return __import__('pandas').eval('y + 1'), v1.dims",
        "x = np.arange(8.0); a = xr.DataArray(x * 2, {'x': x}); x += 1; return a.sel(x=slice(2, 4)), a.x.item(0)",
        "return (v0 * 2).assign_attrs(top=(v0 * 3).values.max()) + (v0 + 1).assign_attrs(top=(v0 * 3).values.max())",
        "return f'{(v0 * 2).fillna(0).sum():.1f}', repr((v0 + 1)[0, 0]), float((v0 * 2).max())",
        "return v0 * 2 + object()",
    ],
)
def test_labels_and_python_get_finished_values(line):
    check([line], data_arrays, 3, "tiny")


def test_a_subclass_gets_finished_values():
    class Loud(np.ma.MaskedArray):
        def __array_finalize__(self, parent):
            super().__array_finalize__(parent)
            self.seen = np.asarray(self).tolist()

    x = masked_arrays(1)[0].filled(0)
    assert _compare(lambda x: ((x * 2).view(Loud) + 1).seen, x) == (x * 2 + 1).tolist()


def test_another_thread_finds_finished_arrays_and_costs_no_flush(flushes):
    shared, seen, asked, answered = xr.Dataset(), [], threading.Lock(), threading.Lock()

    def reader():
        with asked:
            seen.append(shared["twice"].values.copy())
        answered.release()

    def function(a):
        shared.update({"twice": ((a + 1) * 2 - 2).where(a > -1)})
        before = len(flushes)
        asked.release()
        answered.acquire()
        return before

    a = xr.DataArray(np.arange(12.0), dims="x")
    asked.acquire(), answered.acquire()
    thread = threading.Thread(target=reader)
    thread.start()
    with captured("tiny"):
        assert rs.fuse(function)(a) == 1
    thread.join()
    np.testing.assert_array_equal(seen[0], a * 2)


def test_warnings_that_xarray_silences_stay_silent(flushes):
    a = xr.DataArray(np.full((4, 4), np.nan), dims=("t", "x"))
    with warnings.catch_warnings(record=True) as heard, captured("tiny"):
        warnings.simplefilter("always")
        assert rs.fuse(lambda a: (a * 2).mean("t"))(a).isnull().all()
    assert heard == [] and len(flushes) == 1


def test_nothing_is_kept_alive():
    arguments = [data_arrays(0)[0].copy(), masked_arrays(0)[0].copy()]
    with captured("tiny"):
        results = rs.fuse(lambda a, m: ((a * 2).rolling(x=2).mean(), (m / 2).var(0)))(*arguments)
    references = [
        weakref.ref(each)
        for holder in (*arguments, *results)
        for each in (holder, holder.data.base)
        if each is not None
    ]
    del arguments, results
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_strict_and_explain():
    a = data_arrays(0)[0]
    assert_alike(rs.fuse(lambda a: (a * 2).fillna(1), strict=True)(a), (a * 2).fillna(1))
    with pytest.raises(rs.FusionError):
        rs.fuse(lambda a: (a * 2).median("x"), strict=True)(a)

    def doubled(a):
        a *= 2

    before = a.copy()
    assert not rs.fuse(doubled).explain(a).breaks and a.identical(before)


@pytest.mark.parametrize("package", ["bottleneck", pytest.param("numbagg", marks=pytest.mark.large)])
def test_with_an_accelerator(package, flushes, scale):
    pytest.importorskip(package)

    def function(a):
        windows = (a * 2).rolling(time=3, center=True, min_periods=2)
        return windows.mean() + windows.max() - windows.sum() + a.mean("x") + a.std("y") + a.min("x")

    with xr.set_options(**{f"use_{package}": True}):
        _compare(function, data_arrays(0)[0].astype("f4").drop_attrs(), way="numpy")
        assert len(flushes) == 1
        for seed in range(2 * scale):
            check_labelled(seed, "tiny")


def test_a_file_is_read_no_more_than_by_the_plain_call(tmp_path, monkeypatch):
    pytest.importorskip("netCDF4")
    wrapper, reads = xr.backends.netCDF4_.NetCDF4ArrayWrapper, []
    jobs.bands(8).to_netcdf(tmp_path / "bands.nc")
    read = wrapper._getitem
    monkeypatch.setattr(
        wrapper, "_getitem", lambda self, key: reads.append((self.variable_name, key)) or read(self, key)
    )

    def function(bands):
        part = bands.isel(y=slice(4))
        return (part.nir * 2.0 - part.red).mean("x") + part.red.max()

    outcomes = []
    for call in (function, rs.fuse(function)):
        with xr.open_dataset(tmp_path / "bands.nc") as bands, captured("tiny"):
            reads.clear()
            outcomes.append([call(bands), [*reads]])
    assert_alike(*outcomes)


def test_a_chain_on_dask_is_one_fused_task_for_each_chunk(flushes):
    dask = pytest.importorskip("dask")
    bands = jobs.bands(8).chunk(y=4)
    got, expected = rs.fuse(jobs.enhanced_index)(bands), jobs.enhanced_index(bands)
    assert got.chunks == expected.chunks and not flushes
    assert rs.fuse(lambda bands: bands.red)(bands).data is bands.red.data
    assert len(got.data.dask) - len(bands.__dask_graph__()) == 2
    with dask.config.set(scheduler="sync"), captured("tiny"):
        assert_alike(got.compute(), expected.compute())
        assert flushes == [got.nbytes // 2] * 2
        assert_alike(rs.fuse(lambda bands: jobs.enhanced_index(bands).compute())(bands), expected.compute())
        assert len(flushes) == 4


@pytest.mark.parametrize("name", JOBS)
def test_a_job_on_dask(name):
    dask = pytest.importorskip("dask")
    lazy, function = JOBS[name](4).chunk(4), getattr(jobs, name)
    both = lambda x: xr.Dataset({"once": (result := function(x)), "twice": result * 2})  # noqa: E731
    with dask.config.set(scheduler="sync"), warnings.catch_warnings(action="ignore"), captured("tiny"):
        xr.testing.assert_allclose(rs.fuse(both)(lazy).compute(), both(lazy).compute(), atol=1e-5)


def test_random_programs_on_dask(scale):
    pytest.importorskip("dask")
    for seed in range(2 * scale):
        check_chunked(seed)


@pytest.mark.large
def test_worker_processes_write_zarr(tmp_path):
    distributed = pytest.importorskip("distributed")
    jobs.bands(600).to_zarr(tmp_path / "bands.zarr", encoding={name: {"chunks": (300, 600)} for name in jobs.BANDS})
    with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None), rs.config(backend="llvm"):
        bands = xr.open_zarr(tmp_path / "bands.zarr")
        rs.fuse(jobs.enhanced_index)(bands).to_zarr(tmp_path / "index.zarr")
    xr.testing.assert_allclose(xr.load_dataarray(tmp_path / "index.zarr"), jobs.enhanced_index(jobs.bands(600)))
