"""Code of xarray that runs unwatched must not meet an unfinished array, wherever its objects keep one."""

import operator
import warnings
import weakref

import numpy as np
import pytest
from capturing import captured

import restride as rs

xr = pytest.importorskip("xarray")

from labelled import assert_alike  # noqa: E402


def _field():
    values = np.random.default_rng(0).integers(1, 9, (6, 4, 5)).astype(float)
    return xr.DataArray(values, {"y": np.arange(4.0)}, ("time", "y", "x"), "field", {"units": "K"})


def _outcome(function):
    try:
        with warnings.catch_warnings(action="ignore"), xr.set_options(use_bottleneck=False, use_numbagg=False):
            return function(_field())
    except (ValueError, RuntimeWarning) as error:
        return type(error), str(error)


def _check(source, **names):
    scope = {"np": np, "xr": xr, "operator": operator, "warnings": warnings, "__name__": "script", **names}
    exec("def f(a):\n    " + source.replace("\n", "\n    "), scope)
    expected = _outcome(scope["f"])
    for way in ("tiny", "numpy"):
        with captured(way):
            assert_alike(_outcome(rs.fuse(scope["f"])), expected)


@pytest.mark.parametrize(
    "source",
    [
        "return (a * 2).drop_attrs(deep=False)",
        "return xr.apply_ufunc(np.sum, xr.Dataset({'p': a * 2}), input_core_dims=[['depth']])",
        "d = xr.Dataset({'p': a * 2}, {'z': ('z', [16])}); return d.drop_vars(operator.methodcaller('pipe', str))",
        "top = (a.values * 2).max(); return (xr.DataArray(a.values * 2, name=top) + xr.DataArray(1, name=16.0)).name",
        "return xr.DataArray([1.0], name=(a.values * 2).max()).to_dataset().copy(deep=True)",
        "d = xr.Dataset({'p': a * 2}); d.encoding = {'k': a.values * 3}; return d.drop_vars('p').copy(True).encoding",
        "d = xr.Dataset(); d.encoding = {'k': a.values}; a += 1; return d.copy(deep=True).encoding",
        "p, q = (xr.DataTree(xr.Dataset({}, {'c': c})).dataset for c in (a, a + 1)); a += 1; return p + q",
    ],
)
def test_copies_names_encodings_and_messages_get_finished_values(source):
    _check(source)


@pytest.mark.parametrize(
    "selection",
    ["file.variable[0, 0, at[:2]]", "file.isel({'x': at[:2]})[0, 0]", "file.isel({'x': xr.Variable('p', at)})"],
)
def test_a_file_is_read_at_computed_indices(selection, tmp_path):
    pytest.importorskip("netCDF4")
    _field().to_netcdf(tmp_path / "field.nc")
    with xr.open_dataarray(tmp_path / "field.nc") as opened:
        _check(f"at = a.values[0, 0].astype(np.int64) % 5; return {selection}.values", file=opened)


@pytest.mark.parametrize(
    "source",
    [
        "c = np.nanmean(a.values * np.nan, 0); warnings.simplefilter('error'); return c",
        "warnings.simplefilter('error')\nwith warnings.catch_warnings(action='ignore'): return b.data.std(0, ddof=6)",
        "c = np.nanmean(a.values * np.nan, 0)\nwith warnings.catch_warnings(record=True, action='always') as heard:"
        " c.tolist()\nreturn len(heard)",
        "warnings.simplefilter('error'); return (b * np.nan).rolling(x=2).std(ddof=2), (b * np.nan).max('x')",
    ],
)
def test_work_runs_under_the_callers_own_filters_of_warnings(source):
    _check(f"b = a * 2\n{source}")


def test_a_question_about_sizes_does_not_run_an_iterator_that_reads_values():
    ask = pytest.importorskip("xarray.computation.apply_ufunc").unified_dim_sizes
    _check("return ask(map(drop, [a[0] * np.nan]))", ask=ask, drop=operator.methodcaller("dropna", "x"))


def test_a_dask_array_with_nothing_to_fuse_stays_the_same_object():
    pytest.importorskip("dask")
    kept = _field().chunk(2)
    data = kept.data
    assert rs.fuse(lambda a: (kept, a * 2))(_field().chunk(2))[0].data is data


@pytest.mark.parametrize(
    "function",
    [lambda ds: ds, lambda ds: {"a": [ds["a"]]}, lambda ds: ds["a"].variable],
)
def test_a_dask_chain_that_the_function_only_hands_on_is_not_changed(function):
    pytest.importorskip("dask")
    kept = (_field().chunk(2) * 2 + 1).to_dataset(name="a")
    data = weakref.ref(kept["a"].data)
    rs.fuse(lambda _: function(kept))(_field().chunk(2))
    assert kept["a"].data is data()
