"""Calls on which a rule is easily wrong, each against PyTorch."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import restride as rs
from tests.support.torch_differential import compare


def _compare(source, arguments, *, strict):
    function = eval(f"lambda x, y=None: {source}", {"torch": torch, "F": F})
    fuse = functools.partial(rs.fuse, strict=strict)
    compare(fuse, lambda: function, lambda seed: arguments(), [0], rounds=True)


@pytest.mark.parametrize(
    "options",
    [
        "(12, 36), mode='bilinear'",
        "(2, 6), mode='bilinear'",
        "(6, 9), mode='bilinear'",
        "(6, 18), mode='bilinear'",
        "(11, 35), mode='bilinear', align_corners=True",
        "(6, 36), mode='bicubic'",
        "(2, 6), mode='bilinear', antialias=True",
        "(6, 6), mode='bicubic', antialias=True",
    ],
)
@pytest.mark.opencl_cases(2)
def test_a_tap_of_no_weight_passes_on_a_nan(options, backend):
    def arguments():
        x = torch.arange(216.0).view(1, 2, 6, 18)
        x[0, 0, 1, 1], x[0, 0, 2, 14], x[0, 1, 5, 17], x[0, 1, 2, 5] = torch.nan, torch.inf, -torch.inf, torch.nan
        return [x]

    _compare(f"F.interpolate(x, {options})", arguments, strict=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("eps", [1e-6, 1e-9, 0.1, -1])
def test_the_bounds_of_logit_round_to_the_dtype(dtype, eps, without_compiling):
    _compare(f"x.logit({eps})", lambda: [torch.tensor([0, 0.25, 1, 2], dtype=dtype)], strict=True)


def _leaves():
    return [torch.tensor(values, requires_grad=True) for values in ([0.0, 1, -2, 3], [0.0, 0, 1, 3])]


def test_the_gradient_of_atan2_at_the_origin(without_compiling):
    _compare("x.atan2(y)", _leaves, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        "(x * 2).logical_not_()",
        "(x * 2).logical_not_() * x",
        "(x * 2).logical_and_(y)",
        "(x * 2).logical_xor_(y)",
        "x.clamp(y, y)",
        "x.std([], correction=0)",
        "x.logit(0.7)",
        "F.elu(x, torch.inf)",
        "F.softplus(x, 0)",
    ],
)
def test_odd_calls_give_pytorchs_values_and_gradients(source, without_compiling):
    _compare(source, _leaves, strict=False)


def test_a_mean_in_half_floats_does_not_round_its_terms(without_compiling):
    _compare("x.mean(dtype=torch.float16)", lambda: [torch.tensor([1e5, -1e5, 3])], strict=True)


def test_batch_norm_of_infinite_statistics(without_compiling):
    def arguments():
        return [torch.ones(2, 2, 3), torch.tensor([[torch.inf, 1], [1, 2]])]

    _compare("F.batch_norm(x * torch.inf, y[0], y[1], y[1], y[0])", arguments, strict=True)


WITHOUT_A_COUNT = """
import torch
vars(torch._C).pop("_storage_Use_Count", None)
import restride as rs
with torch.inference_mode():
    x = torch.arange(3)
    assert rs.fuse(lambda x: x + 1)(x).tolist() == [1, 2, 3]
    assert rs.fuse(lambda x: x[:2])(x).tolist() == [0, 1]
"""


@pytest.mark.large
def test_a_build_that_cannot_count_the_uses_of_a_storage():
    subprocess.run([sys.executable, "-c", WITHOUT_A_COUNT], check=True, timeout=120)
