"""Random whole programs with effects: state, draws, errors, compiled code, aliases, generators, closures and threads.

Each is the source of `f(a, b)`, for `capturing.check_script`. Every variable holds a square array of small integers or
halves, so that sums are exact in any order.
"""

# ruff: noqa: E501

import random
import re
import textwrap

HELPERS = """
class Scaler:
    def __init__(self, x): self.x = x + 1
    @property
    def doubled(self): return self.x * 2
    def __call__(self, x): return x - self.x
    def __getitem__(self, key): return self.x[key]
    def __radd__(self, other): return self.x + other
def added(x, y=1, *, into=None):
    return np.add(x, y, out=into)
def stream(x, n):
    try:
        for i in range(n):
            x = x + i
            yield x
    finally:
        s.log.append(float(x[0, 1]))
@contextlib.contextmanager
def shifted(x):
    x += 1
    try: yield x
    finally: x -= 2
@functools.lru_cache(2)
def table(k): return np.arange(N) % (k + 2)
def in_thread(work):
    found = []
    thread = threading.Thread(target=lambda: found.append(work()))
    thread.start(); thread.join()
    return found[0] if found else None
lock, mail, Pair = threading.Lock(), queue.SimpleQueue(), collections.namedtuple('Pair', 'left right')
s.later, s.stream = (lambda: s.u), stream(s.u, 99)
"""

# In a template, $E is an expression, $V a variable, $K a number, $I an index, $P a part of a square and $B a block.
EXPRESSIONS = """
$E + $E | $E - $K | $E * $K | -$E | abs($E) | $E % 5 | $E // 2 | $E / 2 | np.minimum($E, $E) | np.where($E > $K, $E, $K)
np.clip($E, $I, 7) | ($E).astype(np.float32) | ($E).astype(np.int32) | ($E).copy() | np.array($E, order='F')
$V.T | $V[::-1] | $V[:, ::-1] | np.rot90($E, $I) | np.asarray($E) | np.ascontiguousarray($E) | ($E).reshape(-1).reshape(N, N)
np.roll($E, $I, 0) | np.roll($E, np.array([$I, 1]), (0, 1)) | np.pad($E, 1, 'edge')[2:, :-2] | np.tril($E) | np.zeros_like($V)
np.full((N, N), $K) | np.ones((N, N)) | np.broadcast_to(($E)[$I], (N, N)) | np.stack([$E, $E])[1]
np.concatenate([($E)[1:], ($E)[:1]]) | $E - ($E).max() | $E + ($E).sum(0) % 3 | $E - ($E).min(1, keepdims=True) | $E + $V[$I, $I]
np.sort($E) | np.cumsum($E, 1) % 4 | ($E)[np.random.permutation(N)] | ($E)[:, table($I)] | $E + table($I) | table(1)[($E > 2) * 1]
$E + np.random.randint(0, 3, N) | $E + zlib.crc32(($E > 2).tobytes()) % 3 | $E + len($V[$V > 3]) % 3 | $E * bool(($E > 7).any())
Scaler($E).doubled | Scaler($E)($E) | Scaler($E)[::-1] | 1 + Scaler($E) | added($E, $K) | functools.partial(added, y=$E)($E)
sum([$E, $E]) | sum(stream($E, 2)) | [*stream($E, 2)][-1] | next(stream($E, 2)) | functools.reduce(operator.add, [$E, $E])
Pair($E, $E).right | {'k': $E}['k'] | [x + 1 for x in ($E, $V)][$I % 2] | list(map(added, [$E]))[0] | (lambda: $E)()
copy.deepcopy($E) | s.u | s.later() | next(s.stream) | ($E if ($E).max() > 8 else $E) | ($E).__add__(1)
"""

STATEMENTS = """
$V = $E | $V = $E | $V = $E | $V, $V = $E, $V | $V += $E | $V -= $K | $V *= 2 | $V %= 7 | $V[...] = $E | $V[$P] = $K | $V[$P] += $K
$V[1:] = $V[:-1] | $V[:, :-1] += $V[:, 1:] | $V[$I] = ($E)[:, $I] | $V[$I, $I] = ($E).max() | $V.T[::2] = ($E)[1::2]
$V[1:-1, 1:-1] = ($E)[2:, :-2] - $V[:-2, 2:] | $V[$E > 3] = $K | m = $E > 2; $V[m] = ($E)[m] + 1 | $V[$V > 4] -= 1 | $V.fill($I)
$V[[0, 2]] = $K | $V.flat[::3] = $K | $V.reshape(-1)[::5] = $K | np.copyto($V, $E) | added($E, $E, into=$V) | $V.sort(0)
np.clip($V, 1, 6, out=$V) | np.fill_diagonal($V, $I) | np.add.at($V, [0, 0], 1) | np.random.shuffle($V) | np.putmask($V, $E > 3, 1)
s.u = $E | s.u += $E | s.u[$P] = $K | s.count += 1 | s.log.append($E) | s.log.append(($E).max()) | s.log.append(float($V[1, 2]))
kept.append($E) | kept += [$E] | s.kept = kept | box[$I] = $E | s.box = box | box.update(k=$E) | kept.append(($E)[$P])
kept.append($V[$V > 5]) | m = $E; kept.append(f'{m.max()}') | g = $E | s.later = lambda: $V + 1 | s.stream = stream($E, 99)
s.log.append(in_thread(lambda: $E)) | in_thread(lambda: $V.fill(2)) | mail.put($E); s.log.append(in_thread(lambda: mail.get() + 0))
if random.random() < 0.2: raise KeyError | if random.random() < 0.2: return $E | if $I == 2: $V[N] = 1 | if $I == 2: $E + np.ones(N + 1)
"""

BLOCKS = [
    "for _ in range($I + 1):\n$B",
    "for $V in stream($E, 2):\n$B",
    "for row, $V in zip($V, [$E, $E]):\n    row += 1\n$B",
    "for $V in stream($E, 3):\n$B\n    break",
    "for _ in range(12):\n    $V = ($V + $E) % 5",
    "if ($E)[0, 1] > 3:\n$B\nelse:\n$B",
    "try:\n$B\nexcept (KeyError, IndexError, TypeError, ValueError) as error:\n    s.log.append(type(error))\n$B",
    "try:\n$B\nfinally:\n$B",
    "with shifted($V):\n$B",
    "with np.errstate(all='raise'):\n$B",
    "with lock:\n    $V[0] += 1",
    "def inner():\n    nonlocal a, b, c, d\n    $V = $E\n    $V[$P] += 1\ninner()",
]

_CHOICES = {
    "V": ["a", "b", "c", "d"],
    "K": ["1", "2", "-3", "0.5", "random.randint(0, 3)", "np.float32(2)", "s.count % 3", "np.int64(3)"],
    "I": ["0", "1", "2", "random.randint(0, 2)", "np.random.randint(3)"],
    "P": ["1:", ":, ::2", "2:-1, 1:", "::-1", "0", "..., -1", "random.randint(0, 2):, :-1"],
}
_EXPRESSIONS, _STATEMENTS = (re.split(r" \| |\n", table.strip()) for table in (EXPRESSIONS, STATEMENTS))


def _filled(template, draw, depth):
    def part(match):
        if match[1] == "B":
            return _block(draw, draw.randint(1, 2), depth - 1)
        if match[1] != "E":
            return draw.choice(_CHOICES[match[1]])
        is_leaf = depth <= 0 or draw.random() < 0.3
        return draw.choice(_CHOICES["V"]) if is_leaf else f"({_filled(draw.choice(_EXPRESSIONS), draw, depth - 1)})"

    return re.sub(r"\$(\w)", part, template)


def _block(draw, count, depth):
    tables = [BLOCKS if depth > 0 and draw.random() < 0.2 else _STATEMENTS for _ in range(count)]
    lines = "\n".join(_filled(draw.choice(table), draw, max(depth, 1)) for table in tables)
    return textwrap.indent(lines, "    ")


def program(seed):
    draw = random.Random(seed)
    body = _block(draw, draw.randint(2, 7), 2)
    return f"""{HELPERS}g = None
def f(a, b):
    global g
    c, d, kept, box = a * 2, b - a, [], {{}}
{body}
    return {draw.choice(["c", "a, b, c, d", "d, kept, box", "c + d, kept", "None"])}, g
"""
