"""Graphs that PyTorch traces outside `torch.compile`. They hold plain ATen operators, and nothing of restride's."""

import itertools
import random
import subprocess
import sys

import chains
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same
from torch.fx.experimental.proxy_tensor import make_fx

import restride as rs
from restride._support.dtypes import is_inexact
from restride.arrays.torch import from_numpy, host_view
from restride.graph import Scan, Source, apply, walk
from restride.graph.scalars import SCALARS
from restride.runtime import Segment
from restride.targets.torch import arithmetic, aten

COUNTING = torch.tensor([1.0, 2, 3])
DTYPES = [
    np.dtype(name)
    for name in ["bool", "int8", "uint8", "uint16", "int32", "uint32", "int64", "float16", "float32", "float64"]
]


def flipped(v):
    return rs.flip(v, 0)


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}]
)
def test_make_fx_records_the_movement(backend, options):
    assert make_fx(flipped, **options)(torch.zeros(3))(COUNTING).tolist() == [3, 2, 1]


def test_linearize_functionalize_and_batched_gradients(backend):
    assert torch.func.linearize(flipped, torch.zeros(3))[1](COUNTING).tolist() == [3, 2, 1]
    assert torch.func.functionalize(flipped)(COUNTING).tolist() == [3, 2, 1]
    jacobian = torch.autograd.functional.jacobian(flipped, COUNTING, vectorize=True)
    assert torch.equal(jacobian, torch.eye(3).flip(0))


def test_the_backward_pass_of_an_eager_call_can_be_traced():
    x = torch.ones(3, requires_grad=True)
    y = flipped(x)
    assert make_fx(lambda seed: torch.autograd.grad(y, x, seed)[0])(torch.zeros(3))(COUNTING).tolist() == [3, 2, 1]


def test_positions_stay_inputs_of_the_graph_and_are_checked():
    graph = make_fx(lambda v, at: rs.take(v, at))(torch.zeros(3), torch.tensor([0, 0]))
    assert graph(COUNTING, torch.tensor([-1, 1])).tolist() == [3, 2]
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds|DATA)"):
        graph(COUNTING, torch.tensor([3, 1]))


def test_a_shape_may_depend_on_a_constant_but_not_on_an_input():
    ends = torch.tensor([2])
    assert make_fx(lambda v: rs.slice(v, [0], ends))(torch.zeros(3))(COUNTING).tolist() == [1, 2]
    with pytest.raises(TypeError, match="depends on the values in a tensor"):
        make_fx(lambda v, ends: rs.slice(v, [0], ends))(COUNTING, ends)


def lowered(chain, x):
    source = rs.input(x.shape, chain.input.dtype, "x")
    segment = Segment([chain.apply(source)._node], [source._node])
    return aten.lowered(segment, [x, *segment.held])[0]


def test_random_chains(scale):
    @settings(max_examples=120 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        chain = chains.random_chain(random.Random(seed), DTYPES, largest=2000, layouts=False)
        nodes = walk([chain.apply(rs.input(chain.input.shape, chain.input.dtype, "x"))._node])
        if any(isinstance(node, Scan) and is_inexact(node.dtype) for node in nodes):  # PyTorch's totals are wider
            return
        if not any(node.dtype == np.uint64 or node.dtype.kind == "c" for node in nodes):  # PyTorch has few operators
            assert_same(host_view(lowered(chain, from_numpy(chain.input.copy()))), chain.expected, chain)

    check()


def test_gradients_of_random_chains_are_those_of_an_eager_call(scale, without_compiling):
    kinds = [*chains.MOVES, *[chains.fold, chains.paste] * 3]
    for seed in range(30 * scale):
        rng = random.Random(seed)
        chain = chains.random_chain(rng, [np.dtype("f8")], kinds, largest=500, whole=True, layouts=False)
        x = torch.tensor(chain.input, requires_grad=True)
        cotangent = torch.tensor(chains.values(rng, chain.expected.shape, np.dtype("f8"), True))
        (expected,) = rs.vjp(chain.apply, chain.input)[1](cotangent.numpy())
        y = lowered(chain, x)
        found = torch.autograd.grad(y, x, cotangent)[0] if y.requires_grad else torch.zeros_like(x)
        np.testing.assert_allclose(found, expected, 1e-9, 1e-9, err_msg=repr(chain))


def test_every_scalar_operation_has_a_rule():
    assert SCALARS.keys() <= arithmetic.RULES.keys()


@pytest.mark.parametrize("name", SCALARS)
def test_scalar_operations_keep_numpys_meaning(name):
    scalar = SCALARS[name]
    for dtype in [dtype for dtype in (*DTYPES, np.dtype("complex64")) if dtype.kind in scalar.kinds]:
        if name == "complex" and dtype == np.float16:
            continue
        if dtype.kind in "iu":
            values = np.array([0, 1, 2, 7, 31, 64, 100, np.iinfo(dtype).max, np.iinfo(dtype).min, -1, -3]).astype(dtype)
        else:
            special = {"f": [0, np.inf, -np.inf, np.nan], "c": [1 - 2.5j], "b": [0]}[dtype.kind]
            values = np.array([1, -1, 0.5, 2.5, -7.25, *special]).astype(dtype)
        operands = [np.array(column, dtype) for column in zip(*itertools.product(values, repeat=scalar.arity))]
        operands[0] = operands[0] != 0 if name == "where" else operands[0]
        sources = [Source((), operand.shape, operand.dtype) for operand in operands]
        (found,) = aten.lowered(Segment([apply(name, *sources)], sources), list(map(from_numpy, operands)))
        with np.errstate(all="ignore"):
            expected = scalar.reference(*operands)
        assert host_view(found).dtype == expected.dtype
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(host_view(found), expected, 4 * np.finfo(expected.dtype).eps, err_msg=str(dtype))
        else:
            assert_same(host_view(found), expected, dtype)


class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        windows = rs.unfold(rs.pad(rs.flip(x, 1), {1: 1}), 4, 1) * self.scale
        return rs.fold(windows, x.shape[1] + 2, 1, reduce="mean", weights="hann")


LOAD = """
import sys, torch
program, (x, expected) = torch.export.load(sys.argv[1]).module(), torch.load(sys.argv[2])
torch.testing.assert_close(program(x), expected)
assert "restride" not in sys.modules
import restride
torch.export.load(sys.argv[1])
torch.testing.assert_close(program(restride.flip(restride.flip(x))), expected)
"""


def exported(strict, **options):
    if strict and torch.__version__ < (2, 13):
        with pytest.raises(Exception, match="needs_pytorch_2_13"):
            torch.export.export(Smoother(), (torch.zeros(2, 9),), strict=True)
        pytest.skip("needs PyTorch 2.13")
    program = torch.export.export(Smoother(), (torch.zeros(2, 9),), strict=strict, **options)
    assert "restride" not in " ".join(str(node.target) for node in program.graph.nodes)
    return program


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_serves_other_extents(strict):
    extents = {"x": {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}}
    program = exported(strict, dynamic_shapes=extents).module()
    for shape in [(2, 9), (5, 30), (3, 7)]:
        x = torch.randn(shape)
        torch.testing.assert_close(program(x), torch.nn.functional.pad(x.flip(1), (1, 1)) * 2)


@pytest.mark.large
def test_a_saved_program_gives_the_same_result_in_another_process(tmp_path):
    x = torch.randn(2, 9)
    torch.export.save(exported(strict=False), tmp_path / "program.pt2")
    torch.save((x, Smoother()(x).detach()), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", LOAD, tmp_path / "program.pt2", tmp_path / "case.pt"], check=True)
