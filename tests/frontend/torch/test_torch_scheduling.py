"""Which work becomes a segment when restride is free to choose, and the `torch.compile` backend."""

import copy
import pkgutil
import random
import tomllib
from pathlib import Path

import pytest
import torch
from restride.frontend.dispatch import Dispatcher
from torch import nn
from torch.utils.checkpoint import checkpoint

import restride as rs
from restride.frontend.torch import compiler, costs
from restride.frontend.torch.fused_step import FusedStep
from tests.support import torch_programs


@pytest.fixture(autouse=True)
def whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_may_choose", lambda *_: False)


@pytest.fixture
def segments(monkeypatch):
    """The shapes of the results of each segment that has run."""
    shapes, run = [], FusedStep.run

    def noted(step, tensors):
        shapes.append([value.layout.shape for value in step.results])
        run(step, tensors)

    monkeypatch.setattr(FusedStep, "run", noted)
    return shapes


def windows(x):
    return (x.roll((-2, -2), (1, 2)).view(-1, 8, 4, 8, 4, 64).permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, 64)) * 2


LARGE, SMALL = torch.rand(8, 32, 32, 64), torch.rand(1, 4)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (windows, LARGE, [[(512, 16, 64)]]),
        (lambda x: (x * 2 + 1).relu(), SMALL, []),
        (lambda x: x.relu(), LARGE, []),
        (lambda x: x.flatten()[(x * 9).long()], LARGE, [[LARGE.shape]]),
        (lambda x: x.flatten(0, 2)[:, :8] @ x[0, 0, :8], LARGE, []),
        (lambda x: (x * x[0, 0, 0].cos().exp() + 1).relu(), LARGE, [[LARGE.shape]]),
    ],
)
def test_only_work_that_gains_is_fused(function, x, expected, segments):
    fused = rs.fuse(function, semantics="torch")
    fused(x)
    torch.testing.assert_close(fused(x), function(x), check_stride=True)
    assert segments == expected


def test_strict_runs_the_plan_from_the_first_call(segments):
    rs.fuse(lambda x: x.relu(), strict=True)(SMALL)
    assert segments == [[SMALL.shape]]


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_function_under_a_checkpoint_saves_the_same_tensors_both_times(strict):
    def function(x):
        return (x.sin() * x).exp().t()

    fused, x = rs.fuse(function, strict=strict), LARGE.view(512, -1).clone().requires_grad_()
    for _ in range(2):
        results = checkpoint(fused, x, use_reentrant=False), function(x)
        torch.testing.assert_close(*[torch.autograd.grad(result.sum(), x) for result in results])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.BatchNorm1d(16), nn.Linear(64, 4)

    def forward(self, x):
        return self.mix(self.norm(windows(x))).relu()


def test_the_compile_backend_trains_as_eager_does(segments):
    torch.manual_seed(0)
    ours = Model()
    theirs, compiled = copy.deepcopy(ours), torch.compile(ours, backend=compiler.backend, fullgraph=True)
    for batch in (8, 8, 6, 6):
        results = []
        for model, function in ((ours, compiled), (theirs, theirs)):
            x = LARGE[:batch].clone().requires_grad_()
            y = function(x)
            results.append((y, torch.autograd.grad(y.sum(), [x, *model.parameters()]), list(model.buffers())))
        torch.testing.assert_close(*results)
    assert len(segments) == 2


def test_the_backend_is_registered_by_name():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["restride"]) is compiler.backend


@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
@pytest.mark.parametrize(
    "function",
    [lambda x: x.transpose(0, 1), pytest.param(nn.Linear(3, 2), marks=pytest.mark.large)],
)
def test_pytorch_code_keeps_its_meaning_inside_a_compiled_or_exported_graph(function):
    fused, x = rs.fuse(function), torch.rand(4, 3)

    class Outer(nn.Module):
        def forward(self, x):
            return fused(x + 1)

    compiled = torch.compile(Outer(), backend="aot_eager", dynamic=True, fullgraph=torch.__version__ >= "2.13")
    exported = torch.export.export(Outer(), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}], strict=False).module()
    for given in (x, torch.rand(5, 3)):
        torch.testing.assert_close([compiled(given), exported(given)], [function(given + 1)] * 2)


def test_any_mix_of_fused_and_unfused_groups_is_right(monkeypatch, scale):
    """The programs are far too small to be fused by choice, so a coin decides for each group."""
    coin = random.Random(0)
    monkeypatch.setattr(costs, "saving", lambda *_: coin.choice([-1, 1e12]))
    for seed in range(30 * scale):
        torch_programs.check_program(seed)
