"""A function reads something beside its arguments, and that changes between calls."""

# ruff: noqa: E501

import collections
import contextvars
import copy
import dataclasses
import datetime
import enum
import functools
import itertools
import operator
import os
import queue
import random
import secrets
import sys
import threading
import time
import types
import uuid
import warnings
import weakref

import numpy as np
import pytest
from capturing import captured
from differential import assert_same, leaves

import restride as rs

MODULES = (collections, contextvars, copy, dataclasses, datetime, enum, functools, itertools, operator, os)
MORE_MODULES = (queue, random, secrets, sys, threading, time, types, uuid, warnings, weakref)
PRELUDE = """
class Box:
    def __init__(self, **items):
        vars(self).update(items)
class Slots:
    __slots__ = ("k", "other")
o = Box(k=2)
"""


def script(*sources):
    """A module of its own, in which `f` is defined by one of the `sources`."""
    scope = {module.__name__: module for module in (*MODULES, *MORE_MODULES)} | {"np": np, "rs": rs}
    scope["__name__"] = "script"
    for source in (PRELUDE, *sources):
        exec(compile(source, "script.py", "exec", dont_inherit=True), scope)
    return scope


def history(setup, change, wrap):
    """The results of two calls before a change, and of two after it."""
    random.seed(0)
    np.random.seed(0)
    scope, results = script(setup), []
    function = wrap(scope["f"])
    for call in range(4):
        if call == 2:
            exec(change, scope)
        results.append(copy.deepcopy([function(np.arange(3.0) + call), eval(scope.get("look", "0"), scope)]))
    return leaves(results, "calls")


CHANGED_BY_THE_CALLER = [
    ("k = 2; f = lambda x: x * k", "k = 3"),
    ("k = 2; f = lambda x: x.astype('i4') * k", "k = 2.0"),
    ("k = 0.0; f = lambda x: x * k", "k = -0.0"),
    ("f = lambda x: abs(x)", "abs = np.negative"),
    ("f = lambda x: np.negative(x)", "np = Box(negative=abs)"),
    ("extra = []; f = lambda x: x + len(extra)", "extra.append(1)"),
    ("def make(k):\n return (lambda x: x * k)\nf = make(2)", "f.__closure__[0].cell_contents = 3"),
    ("f = lambda x: x * o.k", "o.k = 3"),
    ("f = lambda x: x * o.k", "o.__dict__ = {'k': 3}"),
    ("f = lambda x: x * getattr(o, 'k')", "o.k = 3"),
    ("f = lambda x: x * getattr(o, 'K'.lower())", "o.k = 3"),
    ("f = lambda x: x * getattr(o, 'j', 1)", "o.j = 3"),
    ("f = lambda x: x * getattr(o, 'j', 1)", "Box.j = 3"),
    ("f = lambda x: x * getattr(o, 'j', 1)", "del o.k; o.j = 3"),
    ("f = lambda x: x * getattr(Box, 'j', 1)", "Box.j = 3"),
    ("m = types.ModuleType('m'); f = lambda x: x * getattr(m, 'j', 1)", "m.j = 3"),
    ("m = types.ModuleType('m'); m.j = 2; f = lambda x: x * m.j", "m.j = 3"),
    ("f = lambda x: x * vars(o)['k']", "o.k = 3"),
    ("f = lambda x: x * operator.attrgetter('k')(o)", "o.k = 3"),
    ("get = operator.attrgetter('k'); f = lambda x: x * get(o)", "o.k = 3"),
    ("f = lambda x: x * int('{0.k}'.format(o))", "o.k = 3"),
    ("f = lambda x: x * sum(map(getattr, [o], ['k']))", "o.k = 3"),
    ("f = lambda x: x * object.__getattribute__(o, 'k')", "o.k = 3"),
    ("def f(x):\n match o:\n  case Box(k=2): return x\n return -x", "o.k = 3"),
    ("f = lambda x: x * copy.copy(o).k", "o.k = 3"),
    ("Box.j = 2; f = lambda x: x * o.j", "Box.j = 3"),
    ("Box.j = 2; f = lambda x: x * o.j", "o.j = 3"),
    ("Box.j = 2\nclass Sub(Box): pass\ns = Sub(); f = lambda x: x * s.j", "Sub.j = 3"),
    ("class A: j = 2\nclass B: j = 3\na = A(); f = lambda x: x * a.j", "a.__class__ = B"),
    ("class A:\n def __call__(self, x): return x\nf = A()", "A.__call__ = lambda self, x: -x"),
    ("s = Slots(); s.k = 2; f = lambda x: x * s.k", "s.k = 3"),
    ("s = Slots(); f = lambda x: x * getattr(s, 'k', 1)", "s.k = 3"),
    ("Box.p = property(lambda self: self.k); f = lambda x: x * o.p", "o.k = 3"),
    ("class A:\n def __getattr__(self, name): return getattr(o, name)\na = A(); f = lambda x: x * a.k", "o.k = 3"),
    ("class A:\n def __float__(self): return float(o.k)\na = A(); f = lambda x: x * float(a)", "o.k = 3"),
    ("class A:\n def __array__(s, dtype=None, copy=None): return np.ones(3) * o.k\na = A(); f = lambda x: x * np.asarray(a)", "o.k = 3"),
    ("class A:\n def __index__(self): return o.k\na = A(); f = lambda x: x[:a]", "o.k = 1"),
    ("class A:\n def __index__(self): return o.k\na = A(); f = lambda x: np.roll(x, 1, 0).repeat(1).reshape(a, -1)\no.k = 3", "o.k = 1"),
    ("def f(x, k=2): return x * k", "f.__defaults__ = (3,)"),
    ("def f(x, *, k=2): return x * k", "f.__kwdefaults__['k'] = 3"),
    ("def f(x, k=[2]): return x * k[0]", "f.__defaults__[0][0] = 3"),
    ("def f(x): return x * f.k\nf.k = 2", "f.k = 3"),
    ("def g(x): return x\nf = lambda x: g(x)", "g.__code__ = (lambda x: -x).__code__"),
    ("f = functools.partial(lambda x, k: x * k, k=2)", "f.keywords['k'] = 3"),
    ("d = {'a': {'b': [2]}}; f = lambda x: x * d['a']['b'][0]", "d['a']['b'][0] = 3"),
    ("d = {}; f = lambda x: x * d.get('a', 1)", "d['a'] = 3"),
    ("d = set(); f = lambda x: x * len(d)", "d.add(1)"),
    ("d = collections.OrderedDict(a=1, b=2); f = lambda x: x * [*d.values()][0]", "d.move_to_end('a')"),
    ("d = collections.ChainMap({'a': 1}); f = lambda x: x * d['a']", "d['a'] = 2"),
    ("d = collections.UserDict(a=1); f = lambda x: x * d['a']", "d['a'] = 2"),
    ("d = {'a': 1}; v = d.values(); f = lambda x: x * sum(v)", "d['a'] = 2"),
    ("d = {'a': 1}; get = d.get; f = lambda x: x * get('a')", "d['a'] = 2"),
    ("d = bytearray(b'a'); f = lambda x: x * d[0]", "d[0] = 2"),
    ("d = bytearray(3); a = np.frombuffer(d, 'u1'); f = lambda x: x * a", "d[0] = 2"),
    ("a = np.ones(3); f = lambda x: x * a", "a[1] = 5"),
    ("a = np.ones(3); f = lambda x: x * a[1]", "a[1] = 5"),
    ("a = np.ones(3); f = lambda x: (x, a)", "a[1] = 5"),
    ("a = np.ones(6); b = a[::2]; f = lambda x: x * b", "a[2] = 5"),
    ("a = np.ones(9000); f = lambda x: x * a[-3:]", "a[-1] = 5"),
    ("a = np.ones(3); f = lambda x: x * a", "a.shape = (3, 1)"),
    ("a = np.ones(3, 'f4,f4'); r = a[0]; f = lambda x: x * r['f0']", "a[0] = 4"),
    ("a = np.ma.array([1, 2], mask=[0, 0]); f = lambda x: x * a.sum()", "a[0] = np.ma.masked"),
    ("a = np.ones(3); t = rs.lazy(a); f = lambda x: x * t", "a[1] = 5"),
    ("a = np.ones(3); t = rs.lazy(a); f = lambda x: x * t.compute()", "a[1] = 5"),
    ("a = np.ones(3); t = rs.lazy(a); f = lambda x: x * np.asarray(t)[1]", "a[1] = 5"),
    ("p = np.poly1d([1, 2]); f = lambda x: x * p(2)", "p[0] = 5"),
    ("p = np.polynomial.Polynomial([1, 2]); f = lambda x: x * p(2)", "p.coef = np.ones(2)"),
    ("g = np.vectorize(lambda v: v * o.k); f = lambda x: x * g(2)", "o.k = 3"),
    ("g = np.frompyfunc(lambda v: v * o.k, 1, 1); f = lambda x: x * g(2)", "o.k = 3"),
    ("g = rs.fuse(lambda x: x * o.k); f = lambda x: g(x)", "o.k = 3"),
    ("v = contextvars.ContextVar('v', default=2); f = lambda x: x * v.get()", "v.set(3)"),
    ("v = threading.local(); v.k = 2; f = lambda x: x * v.k", "v.k = 3"),
    ("r = weakref.ref(o); f = lambda x: x * r().k", "o.k = 3"),
    ("p = Box(); r = weakref.ref(p); f = lambda x: x * (r() is None)", "q = Box(); r = weakref.ref(q)"),
    ("r = weakref.proxy(o); f = lambda x: x * r.k", "o.k = 3"),
    ("e = threading.Event(); f = lambda x: x * e.is_set()", "e.set()"),
    ("E = enum.Enum('E', 'a'); E.a.k = 2; f = lambda x: x * E.a.k", "E.a.k = 3"),
    ("D = dataclasses.make_dataclass('D', 'k'); d = D(2); f = lambda x: x * dataclasses.astuple(d)[0]", "d.k = 3"),
    ("g = functools.singledispatch(lambda v: 1); f = lambda x: x * g(1)", "g.register(int, lambda v: 2)"),
    ("g = functools.cache(lambda: o.k); f = lambda x: x * g()", "o.k = 3; g.cache_clear()"),
    ("g = functools.cache(lambda: np.ones(3)); f = lambda x: x * g()", "g()[0] = 3"),
    ("g = functools.cache(lambda: Box(k=2)); f = lambda x: x * g().k", "g().k = 3"),
    ("class A:\n @functools.cached_property\n def p(self): return o.k\na = A(); f = lambda x: x * a.p", "o.k = 3; del a.p"),
    ("f = lambda x: x * int(os.environ.get('RESTRIDE_TEST_K', 2)); os.environ['RESTRIDE_TEST_K'] = '2'", "os.environ['RESTRIDE_TEST_K'] = '3'"),
    ("f = lambda x: x * int(os.getenv('RESTRIDE_TEST_K', 2)); os.environ['RESTRIDE_TEST_K'] = '2'", "del os.environ['RESTRIDE_TEST_K']"),
]  # fmt: skip

CHANGED_BY_THE_CALL = [
    "f = lambda x: x + np.random.rand()",
    "from numpy.random import rand; f = lambda x: x + rand()",
    "f = lambda x: x + random.random()",
    "def f(x):\n import random as r\n return x + r.gauss(0, 1)",
    "def f(x):\n from numpy import random as r\n return x + r.rand()",
    "f = lambda x: x + getattr(np, 'RANDOM'.lower()).rand()",
    "f = lambda x: x + sys.modules['random'].random()",
    "import importlib; f = lambda x: x + importlib.import_module('numpy.random').rand()",
    "g = np.random.default_rng(0); f = lambda x: x + g.random()",
    "g = np.random.RandomState(0).rand; f = lambda x: x + g()",
    "o.g = random.Random(0); f = lambda x: x + o.g.random()",
    "g = functools.cache(lambda: np.random.default_rng(0)); f = lambda x: x + g().random()",
    "g = functools.lru_cache(0)(lambda: random.random()); f = lambda x: x + g()",
    "g = np.vectorize(lambda v: v + random.random()); f = lambda x: x + g(1)",
    "import numpy.matlib; f = lambda x: x + numpy.matlib.rand(1).item()",
    "f = lambda x: x + functools.partial(random.Random)(random.randrange(9)).random()",
    "g = iter(range(9)); f = lambda x: x + sum(next(h) for h in [g])",
    "class Lazy:\n def __array__(self, dtype=None, copy=None): return np.random.rand(3)\nz = Lazy(); f = lambda x: x + z",
    "@dataclasses.dataclass(frozen=True)\nclass D: k: int\nd = D(1)\ndef f(x):\n object.__setattr__(d, 'k', d.k + 1)\n return x * d.k",
    "class A:\n @functools.cache\n def g(self): return random.Random(0)\na = A(); f = lambda x: x + a.g().random()",
    "def f(x):\n o.state = {'sum': getattr(o, 'state', {'sum': 0})['sum'] + x}\n return o.state['sum']\nlook = 'o.state'",
    "def f(x):\n if not hasattr(o, 'ring'): o.ring = np.zeros((2, 3)); o.head = o.ring[0]\n o.head += x\n return o.ring * 1",
    "def f(x):\n o.last = y = x * 2\n return y, x + 1, np.ones(2)\nlook = 'o.last'",
    "def f(x):\n o.last = x.sum(), x[x > 0], np.sort(x)[::-1]\n return x\nlook = 'o.last'",
    "g = itertools.count(); f = lambda x: x + next(g)",
    "g = itertools.count().__next__; f = lambda x: x + g()",
    "g = (n for n in range(9)); f = lambda x: x + next(g)",
    "g = np.arange(9).flat; f = lambda x: x + next(g)",
    "g = np.ndindex(9); f = lambda x: x + next(g)[0]",
    "import io; g = io.StringIO('123456'); f = lambda x: x + int(g.read(1))",
    "g = queue.SimpleQueue(); [*map(g.put, range(9))]; f = lambda x: x + g.get()",
    "g = queue.Queue(); [*map(g.put, range(9))]; f = lambda x: x + g.get()",
    "import array; g = array.array('i', range(9)); f = lambda x: x + g.pop()",
    "g = memoryview(bytearray(1))\ndef f(x):\n g[0] += 1\n return x + g[0]",
    "g = list(range(9)); f = lambda x: x + g.pop()",
    "n = 0\ndef f(x):\n global n\n n += 1\n return x + n",
    "def f(x):\n o.k += 1\n return x + o.k",
    "def f(x):\n o.k += 1\n return x + random.random()\nlook = 'o.k'",
    "def f(x):\n o.new = getattr(o, 'new', 0) + 1\n return x + random.random()\nlook = 'o.new'",
    "def f(x):\n vars(o)['new'] = vars(o).get('new', 0) + 1\n return x + random.random()\nlook = 'o.new'",
    "def f(x):\n o.last = x[-1]\n return x + 1\nlook = 'o.last'",
    "def f(x):\n setattr(o, 'LAST'.lower(), x + 1)\n return x\nlook = 'o.last'",
    "def f(x):\n o.__dict__['last'] = x + 1\n return x\nlook = 'o.last'",
    "def f(x):\n vars(o).update(last=x + 1)\n return x\nlook = 'o.last'",
    "def f(x):\n object.__setattr__(o, 'last', x + 1)\n return x\nlook = 'o.last'",
    "def f(x):\n Box.last = x + 1\n return x\nlook = 'o.last'",
    "def f(x):\n global last\n last = x * 2\n return x\nlook = 'last'",
    "def f(x):\n o.last = Box(v=[x * 2])\n return x\nlook = 'o.last.v'",
    "def f(x):\n o.last = lambda: x * 2\n return x\nlook = 'o.last()'",
    "def f(x):\n o.last = np.zeros(3)\n return x\nlook = 'o.last'",
    "def f(x):\n o.last = x.flags\n return x\nlook = 'type(o.last)'",
    "def f(x):\n o.last = x.flat\n return x\nlook = 'type(o.last)'",
    "def f(x):\n o.last = y = x + 1\n return x\nlook = 'o.last'",
    "def f(x):\n o.last = x + 1\n o.again = o.last\n return x\nlook = 'o.last is o.again'",
    "def f(x):\n o.last = np.zeros(4)\n o.part = o.last[:3]\n o.part += x\n return x\nlook = 'o.part.base is o.last'",
    "def f(x):\n o.last = x[1:]\n return x\nlook = 'o.last.base is not None'",
    "def f(x):\n o.k = 5\n return x\nlook = '[o.k, setattr(o, \"k\", 1)]'",
    "def f(x):\n o.new = 5\n return x\nlook = '[o.new, delattr(o, \"new\")]'",
    "log = []\ndef f(x):\n log.append(x.sum())\n return x\nlook = 'log'",
    "log = collections.deque(maxlen=2)\ndef f(x):\n log.append(x * 2)\n return sum(log)\nlook = '[*log]'",
    "log = np.empty(1, object)\ndef f(x):\n log[0] = x * 2\n return x\nlook = 'log[0]'",
    "v = contextvars.ContextVar('v')\ndef f(x):\n v.set(x * 2)\n return x\nlook = 'v.get()'",
    "v = contextvars.ContextVar('v', default=0)\ndef f(x):\n v.set(v.get() + 1)\n return x + v.get()",
    "total = np.zeros(3)\ndef f(x):\n total[:] += x\n return total\nlook = 'total'",
    "o.total = np.zeros(3)\ndef f(x):\n o.total += x\n return x\nlook = 'o.total'",
    "total = np.zeros(3)\ndef f(x):\n np.add(x, 1, out=total)\n return x\nlook = 'total'",
    "total = np.zeros(3)\ndef f(x):\n total[0] = x[1]\n return x\nlook = 'total'",
    "total = np.zeros(3)\ndef f(x):\n total[0] += 1\n return x + total\nlook = 'total'",
    "seen = {}\ndef f(x):\n if 3 not in seen: seen[3] = np.arange(3)\n return x + seen[3]\nlook = 'seen'",
    "g = functools.cache(lambda n: np.arange(n)); f = lambda x: x + g(3); look = 'g(3)'",
    "g = functools.cache(lambda v: v * 2); f = lambda x: x + g(x[0]); look = 'g(0.0)'",
    "from concurrent.futures import ThreadPoolExecutor as P\ndef f(x):\n with P() as p: return p.submit(lambda: x + random.random()).result()",
]  # fmt: skip


@pytest.mark.parametrize(("setup", "change"), [*CHANGED_BY_THE_CALLER, *[(setup, "") for setup in CHANGED_BY_THE_CALL]])
@pytest.mark.parametrize("way", ["tiny", "numpy"])
def test_every_call_gives_what_the_plain_function_gives(setup, change, way):
    computed = lambda f: lambda x: r.compute() if isinstance(r := f(x), rs.Tensor) else r  # noqa: E731
    expected = history(setup, change, computed)
    with captured(way):
        assert_same(history(setup, change, rs.fuse), expected)


def test_a_file_that_is_mapped_for_reading_may_change(tmp_path):
    writer = np.memmap(tmp_path / "table", "f4", "w+", shape=3)
    table = np.memmap(tmp_path / "table", "f4", "r")
    fused = rs.fuse(lambda x: x + table, strict=True)
    for value in range(3):
        writer[:] = value
        np.testing.assert_array_equal(fused(np.ones(3)), [value + 1] * 3)
