import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import restride as rs
from restride.targets.torch import dynamo
from tests.support.fusing import fuse_as_numpy

MEAN = np.array([1, 2, 3], np.float32)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": dynamo.CAPTURES} | options)


needs_capture = pytest.mark.skipif(not dynamo.CAPTURES, reason="needs PyTorch 2.13")


@pytest.mark.skipif(dynamo.CAPTURES, reason="needs an older PyTorch")
def test_an_older_release_says_why_the_graph_breaks():
    with pytest.raises(Exception, match="restride_needs_pytorch_2_13"):
        compiled(lambda x: rs.flip(x), fullgraph=True)(torch.ones(2))


def assert_same_with_gradient(ours, theirs, x, *args):
    x = x.requires_grad_()
    found, expected = ours(x, *args), theirs(x, *args)
    torch.testing.assert_close(found, expected)
    seed = torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(found, x, seed), torch.autograd.grad(expected, x, seed))


def overlap_add(x):
    return rs.fold(rs.unfold(x.sin(), 4, 2, padding=1) * 2, x.shape[-1], 2, padding=1).cos()


def overlap_add_in_torch(x):
    size = (1, x.shape[-1])
    options = {"kernel_size": (1, 4), "stride": (1, 2), "padding": (0, 1)}
    return F.fold(F.unfold(x.sin()[:, None, None], **options) * 2, size, **options)[:, 0, 0].cos()


@needs_capture
def test_one_graph_serves_every_shape():
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(overlap_add, counter, dynamic=True)
    for shape in [(3, 10), (5, 17), (2, 40)]:
        assert_same_with_gradient(function, overlap_add_in_torch, torch.randn(shape))
    assert counter.frame_count == 1


@pytest.mark.large
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_other_backends(backend):
    function = compiled(overlap_add, backend)
    for shape in [(3, 10), (5, 17)]:
        assert_same_with_gradient(function, overlap_add_in_torch, torch.randn(shape))


def test_inductor():
    function = compiled(lambda x: rs.pad(rs.transpose(x), 1), "inductor", dynamic=True)
    assert_same_with_gradient(function, lambda x: F.pad(x.T, (1, 1, 1, 1)), torch.randn(3, 4))


@needs_capture
def test_graphs_of_two_processes_differ_where_their_results_do(monkeypatch):
    """Inductor would otherwise load the other's kernels from its cache, and read integers as floats."""
    graphs = set()

    def keep(graph, _):
        graphs.add(graph.code)
        return graph

    split = fuse_as_numpy(lambda x, dtype, first, second: (x.astype(dtype).reshape(first), x.reshape(second)))
    for options in [("float32", (4,), (1, 4)), ("int32", (4,), (1, 4)), ("int32", (4, 1), (4,))]:
        monkeypatch.setattr(dynamo.custom_op, "_recorded", [])  # as in a new process
        torch.compiler.reset()
        found, _ = compiled(lambda *args: split(*args), aot_autograd(fw_compiler=keep))(torch.arange(4.0), *options)
        assert found.flatten().tolist() == [0, 1, 2, 3]
    assert len(graphs) == 3


@fuse_as_numpy
def by_width(x):
    return x[:, ::-1].reshape(x.shape[0] * 3) if x.shape[1] == 3 else x[:, 1:]


def test_a_branch_on_an_extent_is_guarded():
    function = compiled(lambda x: by_width(x), dynamic=True)
    for shape in [(4, 5), (4, 3), (6, 3)]:
        x = torch.randn(shape)
        assert torch.equal(function(x), x.flip(1).flatten() if shape[1] == 3 else x[:, 1:])


@fuse_as_numpy
def normalised(batch, dtype, scale, rows):
    x = (batch["image"][rows].astype(dtype) - MEAN) * scale
    return {"planes": np.unstack(x, axis=1), "count": 3}


def test_static_arguments_and_nested_results():
    function = compiled(lambda x, scale: normalised({"image": x}, np.float32, scale, slice(1, None)))
    x = torch.arange(12, dtype=torch.uint8).reshape(4, 3)
    for scale in (0.5, 2.0):
        result = function(x, scale)
        assert result["count"] == 3
        assert torch.equal(torch.stack(result["planes"], 1), (x[1:] - torch.tensor(MEAN)) * scale)


class Scaled(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((3,), value))
        self.register_buffer("offset", torch.ones(3))

    @fuse_as_numpy
    def scale(self, x):
        return x[::-1] * self.weight * self.offset

    def forward(self, x):
        return self.scale(x) + 1


def test_a_fused_method_trains_the_parameters_that_it_closes_over():
    for value in (2.0, 5.0):
        model, x = Scaled(value), torch.tensor([1.0, 2, 3], requires_grad=True)
        function = compiled(model)
        function(x).sum().backward()
        assert model.weight.grad.tolist() == [3, 2, 1] and x.grad.tolist() == [value] * 3
        model.weight.data.zero_()
        assert function(x).tolist() == [1, 1, 1]


def test_run_time_indices_and_out():
    def function(x, indices, out):
        rs.take(x, indices, 0, out=out)
        return rs.crops(x, STARTS, (2,), axis=0)

    x, out, function = torch.arange(5.0), torch.zeros(2), compiled(function)
    for indices in ([3, 1], [0, -1]):
        assert function(x, torch.tensor(indices), out).tolist() == [[2, 3]]
        assert torch.equal(out, x[indices])
    with pytest.raises(IndexError, match="out of bounds"):
        function(x, torch.tensor([0, 9]), out)


STARTS = np.array([[2]])


@pytest.mark.parametrize("fullgraph", [dynamo.CAPTURES, pytest.param(False, marks=pytest.mark.large)])
def test_a_shape_that_depends_on_values(fullgraph):
    function = compiled(lambda x, ends: rs.slice(x, [1], ends) * 2, fullgraph=fullgraph)
    for end in (3, 5):
        assert_same_with_gradient(function, lambda x, ends: x[1 : ends[0]] * 2, torch.randn(6), torch.tensor([end]))


@dataclasses.dataclass
class Options:
    shift: int


def test_what_cannot_be_captured_runs_outside_the_graph():
    options, weight = Options(1), torch.nn.Parameter(torch.full((4,), 2.0))
    rolled, squared = (
        fuse_as_numpy(lambda x, options: np.roll(x, options.shift)),
        fuse_as_numpy(lambda x: x * weight.square()),
    )

    def function(x):
        y = (rs.lazy(x + 1)[::-1] * 2).compute()
        return squared(rolled(y, options)) + torch.from_numpy(rs.flip(np.arange(4, dtype=np.float32)))

    x, function = torch.arange(4.0), compiled(function, fullgraph=False)
    for options.shift in (1, 2):
        moved = torch.roll((x + 1).flip(0) * 2, options.shift)
        y = function(x)
        assert torch.equal(y, moved * 4 + x.flip(0))
        assert torch.equal(torch.autograd.grad(y.sum(), weight)[0], moved * 4)


@pytest.mark.large
def test_functions_that_share_their_code_are_told_apart():
    def scaler(factor):
        return lambda x: x * factor

    x, applied = torch.ones(2), fuse_as_numpy(lambda x, function: function(x))
    as_argument, as_fused = compiled(lambda x, f: applied(x, f), fullgraph=False), compiled(lambda x, f: f(x))
    made_inside = compiled(lambda x, factor: fuse_as_numpy(lambda y: y * factor)(x), fullgraph=False)
    inline = compiled(lambda x, factor: applied(x, lambda y: y * factor), fullgraph=False)
    wrapped = compiled(lambda x, f: fuse_as_numpy(f)(x), fullgraph=False)
    for factor in (2, 3):
        assert as_argument(x, scaler(factor)).tolist() == [factor] * 2
        assert inline(x, factor).tolist() == wrapped(x, scaler(factor)).tolist() == [factor] * 2
        assert as_fused(x, fuse_as_numpy(scaler(factor))).tolist() == [factor] * 2
        assert made_inside(x, factor).tolist() == [factor] * 2


def test_fuse_inside_a_compiled_function():
    assert compiled(lambda x: fuse_as_numpy(lambda y: y[::-1] * 2)(x))(torch.arange(2.0)).tolist() == [2, 0]


@pytest.mark.large
def test_compiling_an_operation_or_a_fused_function_directly():
    x = torch.randn(4, 3)
    assert torch.equal(compiled(rs.flip)(x, 0), x.flip(0))
    assert torch.equal(compiled(by_width)(x), x.flip(1).flatten())


def test_dicts_in_out_match_by_key_at_any_depth():
    both, x = fuse_as_numpy(lambda x: [{"a": x, "b": -x}]), torch.ones(2)
    out = [{"b": torch.zeros(2), "a": torch.zeros(2)}]
    torch.compile(lambda x: both(x, out=out), backend="aot_eager", fullgraph=dynamo.CAPTURES)(x)
    assert out[0]["a"].equal(x) and out[0]["b"].equal(-x)
