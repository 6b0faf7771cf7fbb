"""No code sees an array before its work is done, or changes one before the log has read it."""

# ruff: noqa: E501

import textwrap

import pytest
from capturing import Box, check_script

HELPERS = """
class Sub(np.ndarray):
    def __array_finalize__(self, parent):
        s.log.append(float(np.asarray(self).sum()))
class Positive(type):
    def __instancecheck__(cls, x):
        return bool(x.max() < 99)
class Small(metaclass=Positive): pass
class Last:
    def __index__(self):
        return int(s.u[0, 1]) % 3
class Reader:
    def __init__(self, x): self.total = x.sum()
    def __lt__(self, other): return bool(s.u[0, 1] % 2)
class Lease:
    def __init__(self, x): self.x = x
    def __del__(self):
        s.log.append(float(self.x.sum()))
        self.x[...] = 0
def leased(x):
    lease = Lease(x)
    lease.x += 1
    return lease.x * 2
def sums(x):
    try:
        while True: x[0, 0] += (yield float(x.sum())) or 1
    except KeyError: return x * 2
def delegating(x):
    yield (x := x + 1)
    try: last = yield from sums(x)
    finally: s.log.append(float(x.sum()))
    yield last + x
    yield from x[:2] * 3
def stream(x):
    try: yield (x := x + 1)
    finally: s.log.append(float(x.sum()))
@functools.lru_cache(0)
def refreshed(k):
    s.u[...] += k
@functools.cache
def refreshed_once(k):
    s.u[...] += 1
"""

BODIES = [
    # Options whose values come late, and methods of the base class
    "k = (b[0] * 0).sum() + 1; return np.unstack(a + 1, axis=k), np.reshape(a * 2, shape=(k, -1)), np.array(-a, ndmin=k + 2)",
    "m = np.ma.masked_greater(a * 2, 9); return np.ndarray.max(m).item(), np.ndarray.tolist(m[0, :6]), np.asmatrix(a + 1).sum(0).A",
    "return np.repeat((a * 2).ravel()[:999], b.ravel()[:999] % 3), np.roll(a + 1, b.ravel()[:999] * 1, 0)",
    # Generators that delegate
    "g = delegating(a); y = next(g); u = next(g); y *= 2; v = next(g); y += 1; w = g.send(3); y -= 2; return u, v, w, g.throw(KeyError()), [*g], y",
    "g = delegating(a); y = next(g); next(g); y *= 2; g.close(); return y",
    "g = delegating(a); y = next(g); next(g); y *= 2; del g; return y",
    "import itertools; y = a * 2; return [float(v) for v in itertools.chain((1,), [2], y[0], y[1].flat)]",
    # Finalizers
    "lease = Lease(a); y = a * 2; del lease; return y + a",
    "y = leased(a); return y + a",
    "return leased(a)",
    # Methods that carry their array with them
    "return (a + 1).__add__(1)",
    "return (a + 1).__getitem__((0, 1))",
    "return (a + 1).sum().__float__()",
    "y = a * 2; a.__iadd__(1); return y",
    "y = a * 2; a.__setitem__(0, 5); return y",
    "return np.ndarray.__add__(a + 1, 1)",
    "return (a + 1).view(np.recarray).sum()",
    "m = np.asmatrix(a); a += 1; return m.copy()",
    "m = a.view(np.recarray); y = a * 2; m.fill(3); return y",
    "it = np.nditer(a); a += 1; return float(it.__next__())",
    "it = np.nditer(a); a += 1; return float(it.value)",
    "return np.broadcast(a + 1, b).__next__()",
    "return (a + 1).flat.__next__()",
    "return (a + 1).flat.copy()",
    "m = np.ma.array(a); a += 1; return m.sum()",
    "v = memoryview(a); a += 1; return v[0, 1], v.tobytes()",
    # Python's hooks
    "(a + 1).view(Sub)",
    "(a + 1).view(type=Sub)",
    "return isinstance(a + 1, Small), isinstance(a + 2, (int, Small)), isinstance(a + 3, Small | int)",
    "u = s.u; u += 1; return (a + 1)[Last():]",
    "k = Last(); u = s.u; u += 1; return a[k:]",
    "k = Last(); u = s.u; u += 1; a[k:] = 5",
    "k = Last(); u = s.u; u += 1; return [1, 2, 3][k]",
    "y = s.u * 2; refreshed(1); return y",
    "s.count += 1; y = s.u * 2; refreshed_once(s.count); return y",
    "return [r.total for r in map(Reader, [a + 1, a + 2])]",
    "g = np.frompyfunc(lambda p, q: s.u[0, 1], 2, 1); u = s.u; u += 1; return g.reduce([1, 2]), g(1, 2)",
    "u = s.u; u += 1; return np.fromfunction(lambda i: i + s.u[0, 1], (2,))",
    "y = a + 1; return np.apply_along_axis(lambda row: row.tolist()[0] + y[0, 1], 0, b)",
    "y = a + 1; return np.piecewise(a, [a > 3], [lambda v: v + y[0, 1]])",
    "y = a + 1; return sorted(range(3), key=lambda i: -y[0, i])",
    "y = a + 1; return max((y[0, i] for i in range(3)), key=lambda v: -v)",
    "y = a + 1; return list(filter(lambda i: y[0, i] > 4, range(5)))",
    "y = a + 1; return collections.defaultdict(lambda: y[0, 1])[1]",
    "y = a + 1; return list(itertools.accumulate([y, y + 1]))",
    "y = a + 1; return operator.attrgetter('T')(y)[0].tolist(), operator.methodcaller('tolist')((a + 2)[0])",
    "y = a + 1; return eval('y[0].tolist()')",
    "return next(stream(a))",
    "for y in stream(a): y += 1; break",
    "kept = stream(a); y = next(kept); y += 1",
    "return any(y.ndim for y in stream(a))",
    # Values that are taken for sizes
    "k = (b % 3)[0, 1, ...]; return a[k:]",
    "k = (b % 3)[0, 1:2].reshape(()); return a[k:, :]",
    "k = (b % 3)[0, 1, ...]; a[k:] = 1",
    "k = (b % 3).max(); return a[k:], [1, 2, 3][k], 'abc'[k], (1,) * k, np.roll(a, k), np.zeros(k)",
    "return np.size(a, (b % 2).max())",
    "return np.pad(a, np.array([1, s.count % 2 + 1]))[:N + 2, :N + 2], setattr(s, 'count', s.count + 1)",
    "s.count += 1; return np.roll(a, np.array([1, s.count]), axis=(0, 1))",
    "s.count += 1; return np.roll(a, np.array(s.count), 0)",
    "s.count += 1; return np.tile(a, np.array([1, s.count]))",
    "s.count += 1; return a.sum(np.array(s.count % 2))",
    "s.count += 1; return np.repeat(a, np.roll(np.arange(N) % 3, s.count), 0)",
    # Scalars
    "t = (a + 1).sum(); return f'{t}', '%g' % t, str(t), {t: 1}, round(t), math.sqrt(t), t.real, t in [1.0], hash(t)",
    "t = (a + 1).sum(); return [t] == [0.0], (t, 1) < (5.0, 1), complex(t), float.__add__(t, 1.0), t.hex()",
    "t = (a + 1).sum(); return np.float32(t), np.array([t, 1]), np.full(3, t), np.arange(t % 5), t.item()",
    "t = (a + 1).max(); return sum([t, 1.0]), sum([1.0, t]), min(t, 99), divmod(t, 2), pow(t, 2), copy.copy(t)",
    "t = (a + 1).max(); small = np.zeros(2); small[0] = t; small[1:] += t; return small",
    "t = (b + 1).max()\nmatch t:\n case 9: return 1\nreturn 2",
    "return '%s' % (a + 1)[0, :2], repr((a + 2)[0, :2]), f'{(a + 3)[0, :2]}'",
    # Selections
    "y = a[a > 3]; return len(y), y.shape, y.size",
    "return [*a[a > 7]][:3], list(a[a > 7])[:3], np.shape(a[a > 7]), np.size(a[a > 7])",
    "return np.zeros_like(a[a > 3]), np.atleast_2d(a[a > 3]), a[a > 3].T, a[a > 3][1:], a[a > 3].nbytes",
    "y = a[a > 3]; a += 1; y *= 2; a[a > 4] = y",
    "m = a > 3; y = a[m]; m[0] = ~m[0]; a[m] = y",
    "m = a > 3; y = a[m] + 1; a[m] = y; return y, bool(a[a > 99].size)",
    "y = a[a > 3]; y.resize(3); return y",
    "for v in a[a > 7]: s.count += int(v)",
    "return np.iterable(a[a > 7]), operator.length_hint(a[a > 7]), [*reversed(a[a > 7])][:2], [*zip(a[a > 7], 'ab')]",
    "return sum(a[a[:, 0] > 3]), np.broadcast(a[a > 3], 1).shape, a[a > 3].flat[0]",
    # Memory
    "y = a + 1; y.resize(3); return y",
    "y = np.zeros((N, N)); y.resize((N + 1, N)); return y",
    "y = a + 1; y.shape = -1; return y + 1",
    "y = a + 1; y.flags.writeable = False; y += 1",
    "y = a + 1; y.dtype = np.int64; return y + 1",
    "y = a + 1; y.real = 3; y.flat = b[0]; return y",
    "y = a + 1; r = weakref.ref(y); return r()[0].tolist()",
    "v = np.frombuffer(a.data); y = v * 2; a += 1; return y, v * 2",
    "v = np.frombuffer((y := a + 1).data); y += 1; v *= 2; return y + 1",
    "y = a + 1; v = np.lib.stride_tricks.as_strided(y, (N, N), (0, 8)); y += 1; return v + 1",
    "y = a + 1; return np.ndarray(3, float, y).copy(), zlib.crc32(a + 2), bytes(a + 3)[:16]",
    "y = b + 1; y.view(np.uint8)[:, ::4] += 1; return y + 1",
    "y = (b + 1).view('>i4'); return y + 1, np.roll((b + 2).view('>i4'), 1, 0)",
    "y = a.astype('>f8'); y += a; np.add(y, 1, out=y); y[y > 5] = 1; y[0] = 2; np.clip(y, 2, 9, out=y); return y",
    "y = np.zeros(N, '>f8'); a.sum(0, out=y); return y",
    "y = np.zeros((N, N), '>f8'); np.copyto(y, a); np.fill_diagonal(y, 3); return y",
    "y = a + 1j; y.imag += a; y.real[0] = 3; return y * 2",
    "y = a * 2; np.random.shuffle(a); return y",
    "y = a * 2; np.random.default_rng(0).random(out=a); return y",
    "y = a * 2; a.sort(); np.add.at(a, [0, 0], 1); return y, a + 1",
    "y = a * 2; a.byteswap(True); return y",
    "row = np.ones(N); y = a * row; row[0] = 5; z = a * row; row += 1; return y, z, a * row",
    "k = [1.0] * N; y = a * k; k[0] = 5; return y",
    "k = np.arange(N); y = a[k]; k[0] = 3; return y",
    "return (a.T * 2) + a, a + (a.T * 2), -(a.T + 1), (a[::-1].T + 1) * b",
    "y = a.T * 2; return y + a, a - (a.T * 2), (b.T + 1) / b, (b.T + 1) + a, np.sort(a.T) - a, (a.T + 1) < a",
    "return [(a.T * 2) + a, (y := a.T * 2) + a, (a.T * 2) + a, y]",
    "y = a * 2; np.ndarray.sort(a); np.ndarray.fill(b, 3); return y, np.ndarray.tolist((b + 1)[0])",
    "y = a * 2; np.nan_to_num(a, copy=False); np.median(a, overwrite_input=True); np.put(a, [1], 3); return y",
    "y = a * 2; np.place(a, a > 3, [1]); np.put_along_axis(a, b[:, :1] % 2, 5, 1); return y, a + 1",
    "y = a * 2; np.matmul(y, y, out=a); z = a + 1; a @= np.eye(N); return y, z",
    "y = a * 2; q, r = np.divmod(a, 3, out=(a, y)); return q is a, r is y, y",
    "y = np.add(a, 1, out=(a,)); return y is a, np.multiply(a, 2, out=a, where=b > 3) is a",
    "np.concatenate([a[1:], a[:1]], out=a); np.take(a, np.arange(N)[::-1], 0, out=a); a += a.T; a -= a[0]",
    "np.cumsum(a, 0, out=a); np.round(a / 3, out=a); a.max(0, out=a[0]); np.clip(a, a[::-1], None, a)",
    "v = a.reshape(-1); v[1:] = v[:-1]; v[::2] = v[:N * N // 2]; v[:N] = v[N:0:-1]; v[2:] += v[:-2]",
    "a[[0, 0, 1]] += 1; a[[0, 1]] = a[[1, 0]]; a[0], a[1] = a[1], a[0]; a[b > 3] = a[b > 3][::-1]",
    "m = a > 3; m[m] = False; k = b % N; k[k[0]] = 0; return m, k",
    "m = a > 3; a[m] = 0; m[...] = a < 2; a[m] += 1; a[a > 1] = a[a > 1] * 2; return m",
    "y = a + 1; d = np.einsum('ii->i', y); d += 1; return y, np.diag(y), np.real(y), y.conj(), np.squeeze(y)",
    "y = a + 1; return y, np.require(y), np.asarray_chkfinite(y), np.real_if_close(y), np.diff(y, 0), +y",
    "y = b + 1; return y, y.round(), np.round(y), np.nan_to_num(y, False), np.trim_zeros(y[0]), y.astype('i4', copy=False)",
    "return np.meshgrid(a[0] + 1, a[1], copy=False), np.ix_(b[0] + 1), np.array(a + 1, ndmin=3), np.unstack(a + 1)[:2]",
    "r = np.zeros((N, N), 'f8,i4'); r['f0'] = a; r['f1'] += b; c = r[0, 0]; r['f0'] += 1; return c['f0'], r['f0'] * 2",
    "o = np.empty(2, object); o[0] = a + 1; o[1] = (a + 2).sum(); return o[0][0].tolist(), float(o[1])",
    "t = b.astype('M8[s]') + 1; return (t - t[0]).astype(int), np.asarray(b + 1, str) == '3', (b + 1).astype(object).sum()",
    "y = np.empty((N, N)); y[::2] = a[::2]; y[1::2] = 1; z = np.zeros_like(b); z[0, 0] += 1; return y, z",
    "return [b * k for k in (2, 2.0, True, np.int64(2), np.float32(2), 1j, np.uint8(2), -0.0)]",
    "u = b.astype(np.uint8); return [(u > k, u == k, np.clip(u, k, 300)) for k in (3, -1, 300)]",
    "u = b.astype(np.uint8); return [np.where(u > 3, u, k) for k in (3, -1, 300)]",
    "u = b.astype(np.uint8)\nfor k in (3, 2.5, np.int64(300), np.float64(-1), 300): u[1:] = k; s.log.append(u + 0)",
    "for k in (np.float64(3), 3.0, np.float64('nan'), math.nan): b[1:] = k; s.log.append(b + 0)",
    "return [b ** k for k in (2, 0, 3.0, 0.5, True)], [(a + 1) ** k for k in (2, -1, 0.5)], [b // k for k in (4, 3, 0, -2)]",
    "return [2 ** (b - k) for k in (0, 1)]",
    "return [np.repeat(a, b[0] - k, 0) for k in (0, 9)]",
    "return [np.full_like(b, k) for k in (2.5, 3, 2**40)]",
    "y = a + 1; ring = [y]; ring += [ring, ring]; g = Box(ring=ring); return g.ring[1][0][0].tolist()",
    "y = a + 1; d = {'y': y}; d['d'] = d; Box().d = d; return len(str(d)), y",
    "y = a + 1; ring = []; ring += [ring]; return np.array(ring, float)",
    # Errors of their own line
    "a += 1; return b ** (b - 5)",
    "a += 1; return b ** -1",
    "a += 1; return a[b * N]",
    "a += 1; b += a",
    "a += 1; return b + 2**40",
    "a += 1; b[0, 0] = (a * np.nan).sum()",
    "a += 1; b[...] = (a * np.nan).sum()",
    "a += 1; return a[:, :0].max(1)",
    "a += 1\nwith np.errstate(all='raise'): return 1 / (a - 1)",
    "a += 1; return np.choose(b, [a, a])",
    "a += 1; return np.take(a, b * N * N)",
]  # fmt: skip


def script(body):
    return HELPERS + "def f(a, b):\n" + textwrap.indent(body, "    ")


@pytest.mark.parametrize("way", ["default", "tiny", "numpy"])
@pytest.mark.parametrize("body", BODIES)
def test_a_call_leaves_what_the_plain_call_leaves(body, way):
    outcome = check_script(script(body), way)
    assert not isinstance(outcome, Box) or outcome.error not in (NameError, AttributeError)
