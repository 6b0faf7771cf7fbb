"""Random programs on xarray's objects and on masked arrays, and a comparison with their plain selves."""

import random
import re
import warnings

import numpy as np
import pandas as pd
import xarray as xr
from capturing import captured

import restride as rs

# `A` and `B` are earlier values, `D` and `E` two dimensions of `A`, and `K` is a small count. Thresholds are such that
# no last bit decides a comparison.
LABELLED = """
A + B | A - B | A * B | A / (abs(B) + 1) | 2.5 - A | -A | A ** 2 | np.float32(2) * A | A % 3.37 | np.ones(A.shape) * A
np.maximum(A, B) | np.sqrt(abs(A)) | np.add(A, 1) | np.clip(A, 1, 5) | np.mean(A) + B | np.isnan(A) * 1.0
A.where(A > 1.37) | A.where(B < 5.37, -1) | A.where(A > 3.37, drop=True) | xr.where(A > 2.37, A, B) | A.fillna(0)
A.fillna(B) | A.clip(1, 6) | A.astype('f4') | A.notnull().astype('u1') | A.copy() | A.combine_first(B) | A.T
A.isel({D: slice(1, None)}) | A.isel({D: slice(None, None, -1)}) | A.isel({D: K}) | A.isel({D: [2, 0, 1]})
A.sel({D: A[D].values[1:3]}) | A.sel({D: slice(A[D].values[1], None)}) | A.sortby(D) | A[1:] | A[K] | A.squeeze()
A.transpose(..., D) | A.expand_dims('new').mean('new') | A.broadcast_like(B) | A.reindex_like(B) | xr.zeros_like(A) + B
xr.concat([A, A * 2], 'pair').sum('pair') | xr.concat([A[:2], A[2:] + 1], A.dims[0]) | xr.concat([A, B], 'p').max('p')
A.pad({D: K}).drop_vars(D) | A.pad({D: 1}, 'edge').isel({D: slice(2, None)}) | A.roll({D: K})
A.roll({D: 1}, roll_coords=True) | A.shift({D: K}) | A.diff(D) | A.cumsum(D) | A.differentiate(D) | A.integrate(D)
A - A.mean(D) | A - A.mean() | A.sum(D) | A.sum(D, min_count=2) | A.std(D) | A.var((D, E), ddof=1) | A.max(D) | A.min()
A.count(D) | A.mean(D, skipna=False) | A.median(D) | (A > 2.37).any(D) * 1 | A / float(B.count() + 1) | A.prod(D)
A.weighted(abs(B).fillna(0)).mean(D) | A.weighted(A[D].copy(data=np.arange(A.sizes[D]) + 1.0)).mean((D, E))
A.weighted(xr.ones_like(A)).sum() | xr.dot(A, B) | A.dot(A[E].copy(data=np.ones(A.sizes[E], 'f4')))
A.coarsen({D: 2}, boundary='trim').mean() | A.coarsen({D: 2, E: 2}, boundary='pad').max()
A.rolling({D: 3}, center=True).mean() | A.rolling({D: 2}, min_periods=1).sum() | A.rolling({D: 3}).max()
A.rolling({D: 2, E: 2}).min() | A.rolling({D: 3}, min_periods=2).std() | A.rolling({D: 2}).construct('w').mean('w')
xr.apply_ufunc(lambda p, q: p * q + 1, A, B, join='inner') | xr.apply_ufunc(lambda p: p.tolist() and p + 1, A)
xr.apply_ufunc(np.sum, A, input_core_dims=[[D]], kwargs={'axis': -1}) | A.pipe(lambda v: v * 2)
A.groupby(A[D].copy(data=np.arange(A.sizes[D]) % 2).rename('g')).mean() | A.interp({D: A[D].values[:2]})
A.stack(s=(D, E)).unstack() | A.assign_coords(extra=(A * 2).variable) | A.assign_attrs(top=(A * 2).values.max())
A.assign_coords({D: (D, np.cumsum((A * 0).fillna(0).max([d for d in A.dims if d != D]).values + 1))})
A.copy(data=A.values * 2) | xr.DataArray(A.data + 1, A.coords, A.dims) | xr.DataArray([(A * 2).data] * 2)
xr.DataArray(np.ma.masked_less(A.values * 2, 4), A.coords, A.dims) | A.copy(data=np.asarray(A * 2))
(xr.Dataset({'p': A, 'q': B}) * 2).to_dataarray().mean('variable') | xr.Dataset({'p': A + 1}).assign(q=B * 2).sum(D).q
sum(v * 2 for v in xr.Dataset({'p': A * 2, 'q': B - 1}).data_vars.values()) | xr.merge([(A + 1).rename('p')] * 2).p
xr.align(A * 2, B + 1, join='outer')[1] | A.rename('other') | A.rename({D: 'r'}) | A.to_series().sum() + A
"""
LABELLED_WRITES = """
A += 1 | A *= B.mean().astype(A.dtype) | A[K] = 3 | A[{D: slice(2)}] = (A * 2)[{D: slice(2)}] | A.values = A.values * 2
A.data[...] -= 1 | A.attrs['note'] = K | A.name = 'renamed' | A.coords['extra'] = A * 3 | A.loc[{D: A[D][1]}] = 0
kept.append(A * 2) | kept.append(repr((A + 1).values.sum() > 0)) | kept.append((A * 2).equals(B)) | A -= A
"""
MASKED = """
A + B | A - B | A * B | A / B | A // 2.37 | 2.5 - A | -A | abs(A) | A ** 2 | np.float32(2) * A | A % 3.37 | A.data * B
np.sqrt(A - 2.37) | np.ma.log(A - 1.37) | np.maximum(A, B) | np.ma.exp(A / 99) | np.ma.minimum(A, B) | A + B.filled(1)
(A > 2.37) * 1.0 | ((A > 1.37) & (B < 6.37)).astype('f4') | np.ma.where(A > 2.37, A, B) | np.ma.masked_less(A, 1.37)
np.ma.masked_where(B > 6.37, A) | np.ma.masked_invalid(A) | np.ma.masked_where(A > 99, A * 2) | np.ma.array(A.data * 2)
np.ma.array(A.filled(0) + 1, mask=B.data > 5.37, fill_value=-7) | np.ma.MaskedArray(A * 2, hard_mask=True) | A.copy()
A.astype('f4') | A[::-1] | A[..., ::-1] | A.T.T | A[[1, 0, *range(2, len(A))]] | A.clip(1, 5)
A.ravel().reshape(A.shape) | A - A.mean(1, keepdims=True) * B | np.ma.array(A.data + 1, mask=False) * B.data
np.ma.concatenate([A[:2], B[2:]]) | np.ma.stack([A, B]).sum(0) | np.roll(A, K, 0) | np.ma.array(np.asarray(A) + 1)
A - A.mean(0) | A - A.mean() | A + A.var(0) | A + A.std(-1, keepdims=True) | A + A.sum(0) | A + A.max(0) | A + A.min()
A + A.count(0) | A + np.mean(B, axis=0) | A + np.var(B, 0, ddof=1) | A.cumsum(0) | A.anom(0) | np.ma.fix_invalid(A)
A + np.ma.average(A, 0, np.arange(len(A)) + 1) | A + len(B.compressed()) | A + np.ma.median(B, 0) | A + np.ma.masked
"""
MASKED_WRITES = """
A += 1 | A *= B | A -= B | A /= B | A[K] = np.ma.masked | A[1:3] = B[:2] * 2 | A[A > 5.37] = 0 | A.mask = B.data > 4.37
A.fill_value = 9 | A.harden_mask() | A.data[0] += 1 | kept.append(A * 2) | kept.append((A + 1).tolist()[0][0] is None)
kept.append((A * 2).filled()) | kept.append(np.ma.getmaskarray(A + B)) | kept.append(np.ma.is_masked(A / B))
"""


def _forms(table):
    return [form.strip() for line in table.strip().splitlines() for form in line.split(" | ")]


def _values(rng, shape, dtypes):
    values = rng.integers(0, 9, shape).astype(rng.choice(dtypes))
    if values.dtype.kind == "f" and rng.random() < 0.8:
        values[rng.random(shape) < 0.2] = np.nan
    return np.asfortranarray(values) if rng.random() < 0.2 else values


def data_arrays(seed):
    """Their dimensions are shuffled, and their coordinates may be reversed or overlap only in part."""
    rng, found = np.random.default_rng(seed), []
    for number in range(2):
        labels = {"time": pd.date_range("2000", periods=6), "y": np.arange(7.0), "x": np.arange(8)}
        dims = [str(dim) for dim in rng.permutation([*labels])[: 3 - number * rng.integers(2)]]
        ways = [slice(None)] * 4 + [slice(None, None, -1), slice(1, None), slice(-2)]
        coords = {dim: labels[dim][ways[rng.integers(len(ways))]] for dim in dims}
        values = _values(rng, [*map(len, coords.values())], ["f8", "f8", "f4", "f4", "i2"])
        found.append(xr.DataArray(values, coords, dims, "field", {"units": "K", "number": number}))
    return found


def masked_arrays(seed):
    rng, found = np.random.default_rng(seed), []
    for _ in range(2):
        mask = [np.ma.nomask, False, *[rng.random((5, 4, 3)) < share for share in (0.1, 0.3, 0.8)]][rng.integers(5)]
        values = np.nan_to_num(_values(rng, (5, 4, 3), ["f8", "f4", "i4"]), nan=rng.choice([0, 0, np.nan]))
        found.append(np.ma.array(values, mask=mask, fill_value=rng.choice([None, -1])))
    return found


def _outcome(function, arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments)
    except Exception as error:
        return type(error)


def _function(lines):
    scope = {"np": np, "xr": xr, "__name__": "script"}
    exec("def f(v0, v1, kept):\n" + "".join(f"    {line}\n" for line in lines), scope)
    return scope["f"]


def program(seed, make, expressions, writes):
    """Its lines. One that raises is seldom kept, and then ends it."""
    rng, lines, names = random.Random(seed), [], ["v0", "v1"]
    for _ in range(rng.randint(2, 7)):
        values = _outcome(_function([*lines, f"return [{', '.join(names)}]"]), [*make(seed), []])
        first, second = max(rng.randrange(len(names)), rng.randrange(len(names))), rng.randrange(len(names))
        dims = [*getattr(values[first], "dims", ())]
        dims = [*rng.sample(dims, len(dims)), "x", "y"]
        is_write = rng.random() < 0.2
        line = rng.choice(_forms(writes if is_write else expressions))
        words = {"A": names[first], "B": names[second], "D": repr(dims[0]), "E": repr(dims[1]), "K": rng.randint(1, 2)}
        line = re.sub(r"(?<![\w'])[ABDEK](?![\w'])", lambda found: str(words[found[0]]), line)  # noqa: B023
        line = line if is_write else f"v{len(names)} = {line}"
        if _outcome(_function([*lines, line]), [*make(seed), []]) is None:
            lines.append(line)
            names += [] if is_write else [f"v{len(names)}"]
        elif rng.random() < 0.1:
            return [*lines, line]
    return [*lines, f"return {names[-1]}, {rng.choice(names)}"]


def _assert_same_array(got, expected):
    assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5 * scale)
    else:
        np.testing.assert_array_equal(got, expected)
    assert _layout(got) == _layout(expected)


def _layout(array):
    strides = [stride for extent, stride in zip(array.shape, array.strides) if extent > 1 and array.size]
    return strides, array.flags.writeable


def assert_alike(got, expected):
    """Identical, apart from the last bits of floats."""
    assert type(got) is type(expected), f"{got!r} is not {expected!r}"
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, dict):
        assert_alike([*got.items()], [*expected.items()])
    elif isinstance(expected, xr.Dataset):
        assert_alike([dict(got), got.attrs], [dict(expected), expected.attrs])
    elif isinstance(expected, xr.DataArray):
        assert_alike(*[[x.name, x.variable, [*x.xindexes], dict(x.coords.variables)] for x in (got, expected)])
    elif isinstance(expected, xr.Variable):
        assert_alike(*[[x.dims, x.attrs, x.encoding, x.data] for x in (got, expected)])
    elif type(expected) is np.ma.MaskedArray:
        parts = [[x.data, x.mask, x.fill_value, x.hardmask, x.sharedmask, x.flags.owndata] for x in (got, expected)]
        assert_alike(*parts)
    elif isinstance(expected, np.ndarray | np.generic) and expected is not np.ma.masked:
        _assert_same_array(np.asarray(got), np.asarray(expected))
    else:
        assert got is expected or got == expected


def _aliases(values):
    arrays = [np.asarray(value) for value in values if isinstance(value, xr.DataArray | np.ndarray)]
    arrays += [np.ma.getmask(value) for value in values if isinstance(value, np.ma.MaskedArray)]
    return [[a is b for a in values for b in values], [np.may_share_memory(a, b) for a in arrays for b in arrays]]


def check(lines, make, seed, way):
    function = _function(lines)
    fused = rs.fuse(function)
    for _ in range(2 if way == "tiny" else 1):  # a line that has been seen goes a shorter way
        theirs, ours = [*make(seed), []], [*make(seed), []]
        expected = _outcome(function, theirs)
        with captured(way):
            got = _outcome(fused, ours)
        try:
            assert_alike([got, ours], [expected, theirs])
            if type(expected) is tuple:
                assert _aliases([*got, *ours[:2]]) == _aliases([*expected, *theirs[:2]])
        except AssertionError as error:
            raise AssertionError("\n".join([f"seed {seed}, {way}", *lines, str(error)])) from error


def check_labelled(seed, way):
    check(program(seed, data_arrays, LABELLED, LABELLED_WRITES), data_arrays, seed, way)


def check_chunked(seed):
    """The graph is made by the plain code on both sides, so only what it computes is compared."""
    lines = program(seed, data_arrays, LABELLED, "kept.append(A * 2)")
    function = _function(lines)

    def computed(call):
        arguments = [each.chunk(4) for each in data_arrays(seed)]
        return [(each.chunks, each.compute(scheduler="sync")) for each in call(*arguments, [])]

    expected = _outcome(computed, [function])
    with captured("tiny"):
        got = _outcome(computed, [rs.fuse(function)])
    assert_alike(got, expected)


def check_masked(seed, way):
    check(program(seed, masked_arrays, MASKED, MASKED_WRITES), masked_arrays, seed, way)
