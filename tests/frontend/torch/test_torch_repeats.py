"""The short way for PyTorch's commonest calls must not show."""

import pytest

import restride as rs

torch = pytest.importorskip("torch")


class Listener(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.heard = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.heard.append(function.__name__)
        return function(*args, **(kwargs or {}))


def test_a_function_mode_hears_only_the_functions_own_calls():
    def listened(x):
        y = x * 2 + 1
        with Listener() as listener:
            y = y * 3 + x[:1]
        return listener.heard

    x, fused = torch.ones(1 << 20), rs.fuse(listened)
    assert [fused(x) for _ in range(4)] == [listened(x)] * 4
