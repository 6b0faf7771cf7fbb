"""NumPy code in its usual spellings. `x` is float32 and `u` is uint8, both of shape (4, 6); `i` has positions up to 3."""

# ruff: noqa: E501

import dataclasses
import functools
import math
import types

import einops
import numpy as np
import pytest
from differential import assert_same, compare, leaves

import restride as rs
from restride.frontend.numpy.checks import is_numpy_from

pytestmark = pytest.mark.usefixtures("without_compiling")

PRELUDE = """
from numpy import array, asarray, concatenate, empty, float32, full, mean, ndarray, stack, uint8, where, zeros, zeros_like
from numpy.lib.stride_tricks import as_strided, sliding_window_view
LUT = np.arange(256, dtype="f4")[::-1].copy()
PALETTE = np.arange(12, dtype="u1").reshape(4, 3)
TABLES = {"lut": LUT}
self = types.SimpleNamespace(lut=LUT, tables=[LUT])
class Slots:
    __slots__ = ("lut",)
    shown = property(lambda self: self.lut)
slots = Slots()
slots.lut = LUT
@functools.cache
def table():
    return np.arange(256.0)
@dataclasses.dataclass
class Pair:
    a: object
    b: object
"""


def function_of(source):
    """The function whose statements are in `source`, separated by `;` or by lines. It returns the last."""
    *statements, last = source.replace("; ", "\n").split("\n")
    body = "\n".join(f"    {line}" for line in (*statements, f"return {last}"))
    scope = {module.__name__: module for module in (dataclasses, einops, functools, math, types)}
    scope |= {"np": np, "rs": rs, "__name__": __name__}
    exec(compile(f"{PRELUDE}\ndef f(x, u, i):\n{body}", "script.py", "exec", dont_inherit=True), scope)
    return scope["f"]


def arguments(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(4, 6)).astype("f4"), rng.integers(0, 256, (4, 6), "u1"), rng.integers(0, 4, (4, 6))


PAD_MODES = ("constant", "edge", "linear_ramp", "maximum", "mean", "median", "minimum", "reflect", "symmetric", "wrap")

WHOLE = [
    # The ways in
    "x * isinstance(x, np.ndarray) * isinstance(x, (list, ndarray)) * (type(x) is np.ndarray) * (type(x + 1) == ndarray)",
    "np.asarray(x), asarray(x, 'f8'), np.array(x, copy=True), array([x, x]), np.asanyarray(u), np.ascontiguousarray(x.T)",
    "np.atleast_1d(x[0, 0]), np.atleast_2d(x[0]), np.atleast_3d(x), np.atleast_2d(x, u)",
    "np.require(x.T, 'f8', 'C'), np.require(x, requirements=['C', 'W']), np.asfortranarray(x)",
    "x, x.flags.c_contiguous, x.T.flags['F_CONTIGUOUS'], x[:, ::2].strides, x.itemsize, x.nbytes, x.flags.writeable",
    "x, np.ndim(x), np.shape(x), np.size(x), np.size(x, 1), np.result_type(x, u, 1), np.issubdtype(u.dtype, np.integer)",
    "x, np.isscalar(x), np.isscalar(x[0, 0]), np.iterable(x), hasattr(x, '__array__'), hasattr(x, 'numpy'), len(x)",
    "x, hasattr(x, 'compute'), hasattr(x, '__array_interface__'), hasattr(x[0, 0], '__len__'), hasattr(x[0, 0], '__iter__'), np.iterable(x.sum())",
    "x, np.iscomplexobj(x), np.finfo(x.dtype).eps, np.iinfo(u.dtype).max, np.can_cast(u, 'f4'), np.min_scalar_type(3)",
    "list(map(np.asarray, (x, u))), functools.partial(np.asarray, dtype='f8')(x)",
    "make = np.zeros; y = make((4, 6)); y[1] = x[0]; y",
    "xp = x.__array_namespace__(); y = xp.zeros((4, 6)); y[1] = xp.asarray(x)[0]; y",
    "np.float32(u) / 2, np.uint8(i), np.float64(x[0, 0])",
    "dataclasses.astuple(Pair(x + 1, {'u': [u[::-1]]}))",
    "np.array([[x[0, 0], 1], [2, x[1, 1]]]), np.array([x.min(), x.max()]), np.stack([row * 2 for row in x])",
    # Allocation and assignment
    "y = np.zeros((6, 8), 'f4'); y[1:5, 2:] = x; y[:4, :6] += x; y",
    "y = zeros((300, 300)); y[1:5, 2:8] = x; y[::100, ::50] *= x[:3]; y",
    "y = full((6, 6, 3), (1, 2, 3), uint8); y[:4, :, 1] = u; y",
    "y = empty((2, 4, 6)); y[0], y[1] = x, u; y",
    "y = np.ones((4, 6)) * 114; y[1:] = x[1:]; y",
    "y = np.ones((400, 60), 'u1') * 114; y[:4, :6] = u; y",
    "y = np.zeros((400, 60)).astype('f4'); y[:4, :6] = x; y",
    "y = np.tile(PALETTE, (1, 2)); y[1:] = u[1:]; y",
    "y = PALETTE.copy(); y[1:] = u[1:, :3]; y",
    "y = np.zeros_like(LUT); y[:6] = x[0]; y",
    "y = np.eye(6); y[:4] += x; y",
    "y = np.ndarray((4, 6), 'f4'); y[...] = x; y",
    "y = zeros_like(x); y[::2] = x[1::2]; y, np.ones_like(u), np.full_like(x, 3, 'i4'), np.full((2, 6), x[0])",
    "y = np.empty_like(x); y.fill(2); np.copyto(y, x, where=u > 99); np.multiply(y, 2, out=y); np.add(x, 1, y); y",
    "y = np.zeros((8, 8))\nfor k in range(3):\n y[k:k + 4, k:k + 6] += x\ny",
    "x[0] = 1; x.T[2] *= 2; v = x.reshape(-1)[::5]; v += 1; np.clip(u, 9, 99, out=u); v",
    "x[x < 0] = 0; u[u > 99] //= 2; x[i == 1] = x[i == 1] * 2; x[~(i > 0)] = np.nan; u[i[:, 0] > 1] = 7; None",
    "y = np.zeros(x.shape); m = x > 0; y[m] = np.sqrt(x[m]); y[~m] = -x[~m]; y",
    "y = np.zeros((4, 6, 3), 'u1'); y[i == 1] = (1, 2, 3); y[i == 2] = PALETTE[2]; y[i == 3, 0] = 9; y",
    "m = i[0] > 1; x[:, m] *= 2; x[0, m] = x[1, m] - u[2, m]; u[..., m] = (x[..., m] > 0).astype('u1'); None",
    "y = np.dstack([x, -x]); m = u > 99; y[m, 0] = np.where(x[m] > 0, y[m, 1], 3) / u[m]; y[m, 1:] += 1; y",
    "y = np.zeros((24, 4)); y[np.arange(24), i.ravel()] = 1; y",
    "x[:, [0, 1]] = x[:, [1, 0]]; x[1:] = x[:-1]; x.flat[::7] = 0; np.fill_diagonal(u, 0); x",
    "y = x.copy(); y.shape = (6, 4); y",
    "np.divide(x, u, out=np.zeros_like(x), where=u != 0)",
    # Movement
    "np.hstack([x, u]), np.vstack((x, x[0])), np.dstack([x, x]), np.column_stack([x[0], x[1]]), np.block([[x, x], [u, u]])",
    "np.hsplit(x, 2), np.vsplit(x, [1]), np.dsplit(x[None], 3), np.array_split(x, 4, 1), np.split(u, 2), np.unstack(x[0])",
    "np.fliplr(x), np.flipud(x), np.rot90(x), np.rot90(x, 3), np.rollaxis(x[None], 2), np.matrix_transpose(x)",
    "x.ravel('F'), np.ravel(x.T), x.T.ravel('K'), x.flatten('F'), x.reshape(3, 8, order='F'), np.resize(x, (5, 7))",
    *([] if is_numpy_from(2, 6) else ["np.append(x, 1)"]),  # from then on it warns, and so is a break
    "np.append(i, 1), np.append(x, u, 0), np.append([1, 2], x[0]), np.r_[x[0], 0, x[1]], np.c_[x, u]",
    "np.insert(x, 1, 5, 1), np.insert(x, [1, 3], 0, 0), np.insert(x[0], 0, x[1]), np.insert(LUT[:3], 1, x[0])",
    "np.delete(x, 1, 0), np.delete(x, [0, 2], 1), np.delete(x, slice(None, None, 2), 1), np.delete(x, 3)",
    "x.diagonal(1), np.diag(x), np.diag(x[0], 1), np.tril(x), np.triu(x, -1), np.trace(x), x.trace()",
    "np.diff(x), np.diff(u, 2, 0), np.diff(x, prepend=0), np.diff(x > 0), np.ediff1d(x), np.gradient(x)",
    "np.meshgrid(x[0], x[:, 0]), np.meshgrid(x[0], np.arange(3), indexing='ij'), np.broadcast_arrays(x, x[0])",
    "as_strided(x, (3, 4), (8, 4)), np.lib.stride_tricks.as_strided(x[1], (4, 3), x.strides[1:] * 2)",
    "as_strided(x[:, ::2], (3, 2, 3), (24, 24, 8)), as_strided(x.T, (2, 2), x.T.strides)",
    "x.view('u4'), x.view(np.uint8), u.view('<u2'), x.view('c8'), (u > 9).view('u1'), x.view(np.ndarray)",
    "np.fft.fftshift(x), np.fft.ifftshift(x, 1), np.kron(x, np.ones((2, 2))), np.outer(x[0], x[1])",
    *[f"np.pad(x, ((1, 2), (7, 0)), {mode!r}), np.pad(u, 2, mode={mode!r})" for mode in PAD_MODES],
    "np.pad(x, 2, 'reflect', reflect_type='odd'), np.pad(x, 9, 'symmetric', reflect_type='odd'), np.pad(x, 1, 'empty')[1:-1, 1:-1]",
    "np.pad(x, 2, 'mean', stat_length=2), np.pad(x, 2, 'linear_ramp', end_values=(1, 2)), np.pad(x, 1, constant_values=x.min())",
    "np.pad(u, 1, constant_values=((1, 2), (3, 4))), np.pad(x, 1, 'median', stat_length=(3, 2))",
    "einops.rearrange(x, '(a b) c -> c b a', a=2), einops.repeat(u, 'a b -> a b 2'), einops.rearrange([x, x], 'n a b -> a (n b)')",
    "[einops.reduce(x, '(a 2) b -> a', how) for how in ('min', 'max', 'sum', 'mean')], einops.pack([x, x[:, 0]], 'a *')[0]",
    # Indexing
    "LUT[u], PALETTE[i], self.lut[u], slots.lut[u], LUT.take(u), np.take(PALETTE, i, axis=0), PALETTE[i, 0]",
    "TABLES['lut'][u], self.tables[0][u]",
    "slots.shown[u]",
    "table()[u]",
    "PALETTE.T[0][i], PALETTE[:, 0][i], LUT.astype('u1')[u], (LUT * 2)[u], PALETTE[::-1][i]",
    "lut = LUT * 2; lut[u]",
    "lut = np.clip(np.arange(256) * 1.5, 0, 255).astype('u1'); lut[u], np.eye(4)[i], np.array([3, 1, 2, 0])[i]",
    "np.asarray([3, 1, 2, 0])[i], np.asarray(LUT)[u], np.take([3, 1, 2, 0], i), np.sqrt(LUT)[u]",
    "np.arange(70000)[u], np.concatenate([LUT, LUT])[u]",
    "x[i, i], x[i[0], :], x[:, i[0]], x[np.arange(4), i[:, 0]], x[np.ix_([0, 2], [1, 3])], x[[0, 1], [2, 3]], x[i[0, 0]]",
    "np.take_along_axis(x, i, 1), np.take_along_axis(x, x.argmax(0)[None], 0), x[:, np.arange(6) % 2 == 0]",
    "rows, columns = np.indices((4, 6)); x[rows[::-1], columns], x[tuple(np.mgrid[:2, :3])], x[np.triu_indices(3)]",
    # Arithmetic
    "x > 0, u == 3, x != x, (x > 0) & (u < 9) | ~(i == 1), np.logical_xor(x, u), u >> 2, u ^ 5, 1 << i",
    "where(x > 0, x, 0), np.where(u, 1, 2.5), np.select([x < 0, x > 1], [u, i], 9), np.select([x < 0], [x])",
    "x // 2, u % 7, x**2, u**2, 2**x, abs(x) ** 0.5, x**3, divmod(u, 7), np.sign(x), np.floor(x), np.ceil(x), x.round(1)",
    "np.sqrt(u), np.exp(x), np.log(u + 1.0), np.log10(abs(x)), np.tanh(x), np.sin(x), np.cos(x), np.log1p(u / 2), np.log2(u + 1.0)",
    "np.isnan(x), np.isfinite(x), np.isinf(x), np.nan_to_num(np.where(i, x, np.nan)), np.isclose(x, 0, atol=1), np.fix(x)",
    "z = x + 1j * x[::-1]; z.real, z.imag, abs(z), np.real(z), z.conj(), np.abs(z) ** 2",
    "z = np.empty(x.shape, 'c8'); z.real = x; z.imag = -x; z",
    "x.clip(0), x.clip(max=1), np.clip(u, None, 9), np.maximum(x, 0), np.square(x), np.rint(x), sum([x, x, u])",
    # Reductions
    "x.sum(), x.mean(0), x.var(1, ddof=1), np.std(x, (0, 1), keepdims=True), u.min(0), u.max(), u.sum(1), u.mean()",
    "x.argmax(), np.argmin(x, 1, keepdims=True), (x > 0).any(0), np.all(u, 1), np.ptp(x, 0), np.count_nonzero(i, 0)",
    "np.mean([x, x], 0), np.max([x, u], axis=0), mean([x, u]), np.add.reduce(x), np.average(x, 0)",
    "x.max(initial=0), np.sum(x, where=u > 9), np.min(x, 1, where=u > 99, initial=9), np.any(i, 0, where=u > 99)",
    "x[0] = x[1, 1] = np.nan; np.nanmax(x), np.nanmin(x, 1), np.nanmax(u, 0), np.nansum(x), np.nanmean(x, axis=1), np.nanmean(x)",
    "np.linalg.norm(x, axis=1), np.multiply(x.T, 2, order='C').strides, np.copyto(y := x.diagonal(), y)",
    "sliding_window_view(x, 3, 1).max(-1), x.reshape(2, 2, 3, 2).mean((1, 3)), (x - x.mean()) / x.std()",
]  # fmt: skip

OTHERS = [
    "np.sort(x) + 1, x @ x.T, np.cumsum(x), x[x > 0], np.unique(i), np.nonzero(i), np.fft.rfft(x).real",
    "x + 1 if x.sum() > 0 else x - 1",
    "x[: int(i[0, 0])], x[i[0, 0] :], np.zeros(i[0, 0]), [1, 2, 3, 4][i[0, 0]], math.floor(x[0, 0]), max(x[0])",
    "x.sort(); x.ravel().put(0, 5); np.add.at(x, (i, i), 1); x",
    "np.cumsum(x, 0, None, x); x",
    "y = np.zeros((4, 6), 'f4'); np.cumsum(x, 0, None, y); y",
    "np.median(x, overwrite_input=True)",
    "y = x[x > 0]; x[...] = 0; y",
    "m = x > 0; y = x[m]; m[...] = True; y",
    "m = x > 0; y = x[m]; y += 1; z = y[:1]; z *= 2; x[m] = y; x",
    "m = x > 0; x[m] = x[m] - x[m].mean(); x",
    "m = i > 0; i[m] = 2 ** (i[m] - 1); i",
    "m = u < 4; u[m] = PALETTE[u[m], 0]; u",
    "x[x > 0] = x[x > 0][::-1]; x",
    "x[x > 0] = [1, 2]; x",
    "x[x > 9].max()",
    "m = i[0] > 1; y = np.stack([x, -x]); y[0, :, m], y[..., m], y[:, 1, m], y[1, 2, m], x[:, m] * x[0, m], x[:, m] + x[:, :1]",
    "m = i[0, :4] > 1; y = x[:, :4]; y[m] = y[:, m].T; y[m, ::2] = y[m, :1]; y",
    "x[i + 1]",
    "np.nanmean(u), np.nanmax(x, initial=9), np.nanstd(x), np.count_nonzero(i), x.mean(where=u > 9), x == None",
    "float32(u), x.dtype.type(u), np.maximum.reduce([x, -x])",
    "y = PALETTE.copy(); z = y[1:]; y[1:] = u[1:, :3]; z",
    "y = z = PALETTE.copy(); y[1:] = u[1:, :3]; z",
    "z = PALETTE.copy(); y = z.reshape(-1); y[:6] = u[0]; z",
    "y = PALETTE.copy(); y += u[:, :3]; y",
    "x[0, 0] = np.nan; np.pad(x, 1, 'median'), np.pad(np.tile(u, 20), 1, 'median')",
    "try:\n y = x[i + 1]\nexcept IndexError:\n y = x\ny",
    "x[0] = 5; x[i + 9]",
    "x[0] = 5; x.reshape(5)",
    "x[0] = 5; {}['k']",
    "i ** (i - 1)",
    "u + 300",
    "u[0] = -1; u",
    "u[0] = np.int64(300); u",
    "u[0, 0] = i[0, 0] + 300; u",
    "u += x; u",
    "x[0, 0] = x[0]; x",
    "x[0, 0] = x[0, :1]; x",
    "np.broadcast_to(x, (2, 4, 6))[0] = 1; x",
    "a, b = np.broadcast_arrays(x.copy(), x[None]); a[...] = 0; a",
    "y = x.view('u4'); y[...] = 0; x",
    "y = x.view('u4'); x[...] = 0; y",
    "y = x.diagonal(); x[...] = 0; y",
    "y = x[i[0, 0]]; y += 1; x",
    "y = x[0, 0]; x[0, 0] = 5; y, x[0, 0, ...], np.asarray(y), y + 1, y[None], y.copy(), np.squeeze(x[:1, :1])",
    "y = x.T.reshape(-1); y[0] = 9; z = x.reshape(-1); z[1] = 9; x",
    "y = np.einsum('ij->ji', x); y[0] = 9; x",
    "y = np.einsum('ij->ji', x); x[0] = 9; y",
    "y = x.imag; y[0] = 1; y",
    "y = x.copy(); y.flags.writeable = False; y",
    "y = x.copy(); y.dtype = 'u4'; y",
    "y = x.copy(); y.flat = 3; y",
    "y = x.copy(); y.flat[:5] = [1, 2]; y",
    "y = x.flat; next(y), next(y), y.index",
    "list(x.flat), x.flat == 0, x.flat[3]",
    "y = np.arange(6); y.resize(8, refcheck=False); y + x[0, 0]",
    "y = np.zeros(6); z = np.reshape(y, (2, 3)); y += x[0]; z",
    "y = np.zeros(6); z = y.view(); y += x[0]; z",
    "y = np.zeros(6); z = np.atleast_2d(y); z += x[0]; y",
    "y = np.zeros(6); z = x[0] + y; y[0] = 1; z, x[0] + y",
    "y = np.zeros(6); y.flags.writeable = False; y[0] = 1; y",
    "y = LUT[:6] * 2; z = x + y; y[0] = 1; z, x + y",
    "y = LUT[:6] * 2; z = np.broadcast_arrays(x[0], y)[1]; y[0] = 1; z",
    "y = LUT[:6] * 2; z = np.atleast_2d(x, y)[1]; y[0] = 1; z",
    "x.base is None, x[0].base is x, x.flags.owndata, x is np.asarray(x), x.T.T is x, np.shares_memory(x, x[0])",
    "x.tobytes(), x.tolist(), x.item(3), str(x), f'{x[0, 0]:.2f}', bytes(u), u.data.nbytes",
    "isinstance(x[0, 0], np.floating), isinstance(x.mean(dtype='f8'), float), type(u.sum()), x.__class__, type(x).__name__",
    "[*map(type, (x, x[0, 0]))], type(x[0]) in (np.ndarray,), type(np.zeros(2))",
    "import numbers, collections.abc as c; isinstance(u[0, 0], numbers.Integral), isinstance(u[0, 0], c.Iterable), isinstance(u[0, 0], c.Sized)",
    "import pickle, copy; pickle.loads(pickle.dumps(x)), copy.deepcopy({'x': x})",
    "import json; json.dumps(x.mean(dtype='f8'))",
    "x[0, 0].is_integer(), round(x[0, 0], 1), math.trunc(x.mean(dtype='f8')), u[0, 0].bit_count()",
    "np.ma.masked_less(x, 0).mean(), np.matrix(x).T.A",
    "x.astype(object) + 1",
    "x.astype(str), x.astype('>f4'), x.astype('m8[s]')",
    "x.astype('>f4').view('u1'), x.astype('>f4').tobytes(), np.asarray(u, '>u2').dtype.byteorder",
    "np.vectorize(lambda v: v + 1)(x), np.apply_along_axis(np.sum, 0, u), np.piecewise(x, [x < 0], [np.abs, 1])",
    "np.zeros((2, 2), 'f4,i4')['f0'] + x[0, 0]",
    "with np.errstate(all='raise'):\n y = x / 0\ny",
    "x[True], x[x[0, 0] > 0], x[np.True_]",
    "x[[]], x[:0].sum(), x[:0].mean(0).shape, np.concatenate([x, np.empty((0, 6))]), x[:, None][..., 9:]",
    "x.sum(axis=2)",
    "np.concatenate([x, x[0]])",
    "x[1.0]",
    "x.nothing",
    "len(x[0, 0])",
    "a, b = x; a",
    "bool(x)",
    "-(x > 0)",
    "x & 1",
    "np.stack(v for v in (x, x))",
    "np.round(u), np.round(i, -1), np.floor(i), np.sign(u), np.clip(u, -5, 300), u.mean(dtype='u1'), (u > 9).sum(), (u > 9) + (u > 99)",
    "np.where(x > 0, u, 300)",
    "np.full((2,), x[0, 0]), np.full_like(u, 2.7), np.array(x, ndmin=4), np.array([u[0, 0], 300]), np.array([u[0], [0.5] * 6])",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("source", WHOLE)
def test_listed_work_is_fused_whole(source):
    compare(rs.fuse(function_of(source), strict=True), function_of(source), arguments, range(2), rounds=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", OTHERS)
def test_other_work_gives_what_the_plain_function_gives(source):
    compare(rs.fuse(function_of(source)), function_of(source), arguments, range(4), rounds=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_scalar_exponent_has_numpys_shortcuts(dtype, backend):
    def powers(x):
        return [(x**e, np.power(x, e)) for e in (0.5, np.float32(0.5), np.array(0.5), np.float64(2), x[1] / 8)]

    compare(rs.fuse(powers), powers, lambda _: [np.array([-np.inf, 4, 0, np.inf], dtype)], range(2), rounds=True)


PORTABLE = [
    "y = np.zeros((np.shape(x)[0] + 2, 8)); y[1:-1, 2:] = x; y[:2] += 1; y[1:-1, :6] *= x; y",
    "y = x.copy(); m = u > 99; y[m] = np.exp(y[m]) * LUT[u][m]; y",
    "np.hstack([np.rot90(x, 2), np.delete(x, [0, 2], 1), np.insert(x, 1, 5, 1), np.diff(x), np.take_along_axis(x, i, 1)])",
    "np.pad(x, 1, 'maximum') + np.pad(x, 1, 'linear_ramp') + np.pad(x, 1, 'mean')",
    "x.sum(1, where=u > 99) + x.max(1, initial=1)",
]


@pytest.mark.parametrize("source", PORTABLE)
def test_unknown_extents(source):
    given = dict(zip("xui", arguments(0)))
    result = rs.fuse(function_of(source))(*[rs.input(("h", 6), array.dtype, name) for name, array in given.items()])
    assert_same(leaves(result.compute(**given), ""), leaves(function_of(source)(**given), ""), 1e-7)


@pytest.mark.parametrize("source", [*PORTABLE, "np.pad(x, 2, 'median')"])
def test_gradients_agree_with_differences(source):
    function, (x, u, i) = function_of(source), arguments(0)
    x, rng = x.astype("f8"), np.random.default_rng(1)
    result, pullback = rs.vjp(lambda x: function(x, u, i), x)
    step, weights = rng.normal(size=x.shape) * 1e-6, rng.normal(size=result.shape)
    change = (function(x + step, u, i) - function(x - step, u, i)) / 2
    np.testing.assert_allclose(np.sum(pullback(weights)[0] * step), np.sum(change * weights), rtol=1e-5)
