"""A fused callable stays what it wraps."""

import copy
import functools
import inspect
import pickle
import sys
import types

import numpy as np
import pytest
from oracle import assert_same

import restride as rs

X = np.arange(12.0).reshape(3, 4)


class Gain:
    """Multiplies."""

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor

    def __len__(self):
        return 3

    @rs.fuse
    def masked(self, x, mask=None, *, fill: float = 0):
        return self(x) if mask is None else np.where(mask, self(x), fill)


def test_an_object_passes_for_its_class_and_shares_its_attributes():
    gain = Gain(2)
    fused = rs.fuse(gain)
    assert isinstance(fused, Gain) and len(fused) == 3 and fused.__doc__ == "Multiplies."
    fused.factor, fused.extra = 3, 1
    assert vars(gain) == vars(fused) == {"factor": 3, "extra": 1}
    del fused.extra
    assert not hasattr(gain, "extra") and not hasattr(fused, "extra")
    assert_same(fused(X), X * 3)


def test_signatures_are_those_of_the_plain_callables():
    assert str(inspect.signature(Gain(2).masked)) == "(x, mask=None, *, fill: float = 0)"
    assert [*inspect.signature(Gain.masked).parameters] == ["self", "x", "mask", "fill"]
    for plain in (lambda x, /, k=2: x, Gain(2), Gain(2).__call__, functools.partial(np.roll, shift=1), Gain):
        assert inspect.signature(rs.fuse(plain)) == inspect.signature(plain)


def test_a_bound_method_knows_its_object_and_its_name():
    gain = Gain(2)
    assert (gain.masked.__self__, gain.masked.__name__) == (gain, "masked")
    assert gain.masked == gain.masked != Gain(2).masked


def test_class_methods_and_static_methods_may_be_fused():
    class Tools:
        negated = rs.fuse(staticmethod(lambda x: -x))
        inside = classmethod(rs.fuse(lambda cls, x: (cls, x + 1)))

    for owner in (Tools, Tools()):
        assert owner.inside(X)[0] is Tools
        assert_same(owner.negated(X), -X)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_fused_and_has_a_state_of_its_own(copied):
    fused = rs.fuse(Gain(2), views=False)
    other = copied(fused)
    other.factor = 5
    assert isinstance(other, Gain) and other.explain(X).passes == 1 and other(X.T).flags.c_contiguous
    assert_same(other(X), X * 5)
    assert_same(fused(X), X * 2)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_an_object_that_holds_its_own_fused_method_is_copied(copied):
    gain = Gain(2)
    gain.fast = rs.fuse(gain.__call__)
    other = copied(gain)
    other.factor = 5
    assert_same(other.fast(X), X * 5)


def test_cloudpickle_keeps_a_local_function_fused():
    cloudpickle = pytest.importorskip("cloudpickle")
    loaded = pickle.loads(cloudpickle.dumps(rs.fuse(lambda x: x.T, views=False)))
    assert loaded(X).flags.c_contiguous


def test_cloudpickle_sends_a_scripts_function_whole(monkeypatch):
    cloudpickle, main = pytest.importorskip("cloudpickle"), types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(
        "import restride\n@restride.fuse(views=False)\ndef turned(x, n=1): return turned(x.T, 0) if n else x",
        vars(main),
    )
    assert pickle.loads(pickle.dumps(main.turned)) is main.turned
    sent = cloudpickle.dumps(main.turned)
    del main.turned
    assert_same(pickle.loads(sent)(X), X.T.copy())
