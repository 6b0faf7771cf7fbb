"""Tensors with sizes or corners that never repeat."""

import importlib
import random

import einops
import pytest
import torch
import torch.nn.functional as F

import restride as rs
from restride._support.background import Task
from restride.backend.llvm.recipe import Recipe
from restride.frontend import pacing
from tests.support import torch_differential
from tests.support.vision import import_torchvision

CALLS = 20
REFUSES_SYMBOLIC_SCALARS = torch.__version__ < "2.7"
IMAGE = torch.arange(3 * 12 * 12.0).reshape(3, 12, 12)


def erased(x, top, left):
    x = x.clone()
    x[:, top : top + 2, left : left + 3] = 0
    return x


CROPS = {
    "slices": lambda x, top, left: x[..., top : top + 6, left : left + 6].flip(-1) / 2,
    "narrow": lambda x, top, left: (x.narrow(1, top, 6).narrow(-1, left, 6).float() * 2, top + left),
    "view": lambda x, top, left: x.permute(1, 2, 0)[top, left - 12 : left - 8 : 2],
    "select": lambda x, top, left: torch.cat([x[..., top], x[:, left]]),
    "after a pad": lambda x, top, left: F.pad(x, (2, 2, 2, 2))[:, top : top + 8, left : left + 8] + 1,
    "assignment": erased,
}


@pytest.mark.parametrize("name", CROPS)
def test_an_integer_that_moves_a_slice_is_not_traced_again(name, traces, without_compiling):
    function, corners = CROPS[name], [(top, left) for top in range(7) for left in range(7)]
    fused = rs.fuse(function, strict=True, semantics="torch")
    random.Random(0).shuffle(corners)
    for corner in corners:
        ours, theirs = (IMAGE.clone().requires_grad_() for _ in range(2))
        got, expected = fused(ours, *corner), function(theirs, *corner)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
        for result in (got, expected):
            (result[0] if name == "narrow" else result).square().sum().backward()
        assert torch.equal(ours.grad, theirs.grad)
    assert len(traces) <= 6


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x.float()[:, k:],
        lambda x, k: x.float()[:, k : k + 8] * k,
        lambda x, k: x.float()[:, k : k + 4].roll(k, 2),
        lambda x, k: x.float()[k],
        lambda x, k: x.narrow(1, k, 6) if k % 3 else -x,
        lambda x, k: x.float()[:, k : k + 2] * (2 if type(k) is int and k > 5 else 3),
    ],
)
@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
def test_integers_that_do_more_are_right(function, without_compiling):
    fused = rs.fuse(function)
    for k in [*range(-3, 9)] * 2:
        try:
            expected = function(IMAGE, k)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                fused(IMAGE, k)
        else:
            torch.testing.assert_close(fused(IMAGE, k), expected, rtol=0, atol=0, check_stride=True)


MEAN = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)


def onto_canvas(x):
    canvas = x.new_full((3, 70, 70), 7)
    canvas[:, 3 : 3 + x.shape[1], : x.size(2)] = x
    return canvas.float()


def with_torchvision():
    import_torchvision()
    functional = importlib.import_module("torchvision.transforms.v2.functional")
    return lambda x: functional.center_crop(functional.pad(x, [1, 2, 3, 4], padding_mode="reflect"), [16, 16]).float()


SIZED = {
    "normalise": lambda x: (x.float() / 255 - MEAN) / 0.2,
    "channels last": lambda x: x.permute(1, 2, 0).float() * 2,
    "canvas": onto_canvas,
    "pad": lambda x: F.pad(x.float(), (0, 8 - x.shape[2] % 8, 1, 2), mode="replicate"),
    "a view of a result": lambda x: (x.float() + 1).reshape(3, -1).unsqueeze(0),
    "join": lambda x: torch.stack([torch.cat([x, x.flip(-1)], 1)] * 2, -1),
    "resize": lambda x: F.interpolate(x[None], (16, int(x.shape[2] * 0.75)), mode="bilinear", antialias=True),
    "reduction": lambda x: x.float() - x.amax((1, 2), keepdim=True),
    "einops": lambda x: einops.rearrange(x.float(), "c h w -> (h w) c").contiguous(),
    "numbers": lambda x: (x.float()[:, : len(x[0]) // 2], x.shape, max(x.shape), x.numel()),
    "new tensors": lambda x: torch.zeros(x.shape[1:]) + x[0] * (torch.arange(x.shape[-1]) < 5),
}


def compare_on_new_sizes(function, extents, calls=CALLS, **options):
    def arguments(seed):
        draw = random.Random(seed)
        return [
            torch.randint(
                256,
                (3, draw.randint(*extents), draw.randint(*extents)),
                dtype=torch.uint8,
                generator=torch.Generator().manual_seed(seed),
            )
        ]

    torch_differential.compare(
        lambda f: rs.fuse(f, semantics="torch", **options), lambda: function, arguments, range(calls)
    )


@pytest.mark.parametrize("name", [*SIZED, "torchvision"])
def test_few_traces_serve_all_sizes(name, traces, on_llvm):
    compare_on_new_sizes(SIZED.get(name) or with_torchvision(), (20, 60), strict=True)
    assert len(traces) <= 8 or (name == "new tensors" and REFUSES_SYMBOLIC_SCALARS)


def test_a_float_argument_is_not_traced_again(traces, on_llvm):
    def mixed(a, b, share):
        return (share * a + b.mul(1 - share)).clamp(0, 300 * share)

    fused = rs.fuse(mixed, semantics="torch")
    for share in [*torch.rand(CALLS, generator=torch.Generator().manual_seed(0)).tolist(), 0.0, 1.0]:
        assert torch.equal(fused(IMAGE, IMAGE.mT, share), mixed(IMAGE, IMAGE.mT, share))
    assert len(traces) <= 6 or REFUSES_SYMBOLIC_SCALARS
    with pytest.raises(RuntimeError, match="overflow"):
        fused(IMAGE, IMAGE.mT, 1e300)


@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
def test_a_general_trace_is_not_used_under_other_modes_or_for_other_tensors(on_llvm):
    fused = rs.fuse(lambda x, k: x.narrow(1, k, 3).mul(2) + torch.ones(3))
    for size in range(8, 20):
        fused(torch.ones(size, size), size // 4)
    x = torch.ones(9, 11, requires_grad=True)
    assert fused(x, 2).requires_grad and fused(x.detach().to(torch.complex64).conj().imag, 2).eq(1).all()
    with torch.inference_mode():
        assert fused(x.detach(), 2).is_inference()
    with pytest.raises(RuntimeError, match="exceeds"):
        fused(x.detach(), 10)


def catches(x):
    try:
        return x[:, 4].float()
    except IndexError:
        return x[:, 0].float()


def written_over_itself(x):
    x = x.flatten() * 2
    x[:9] += x[-9:]
    return x


@pytest.mark.parametrize(
    "function",
    [
        catches,
        written_over_itself,
        lambda x: x.float() + x.transpose(1, 2),
        lambda x: torch.cat([x, x.transpose(1, 2)], 1),
        lambda x: F.pad(x.float(), (3, -2, 1, 0), mode="reflect"),
        lambda x: x.float().view(3, -1, 2).squeeze() + 1,
        lambda x: x.float()[:, :, :4].reshape(3, -1).contiguous(),
        lambda x: [part + 1 for part in x.split(2, 1)],
        lambda x: torch.stack([x[:, row] + row for row in range(x.shape[1])]),
        lambda x: x.float() / x.shape[1] + torch.linspace(0, 1, x.shape[2]),
        lambda x: F.max_pool2d(x.float(), 3, 2) + F.avg_pool2d(x.float(), 3, 2),
        lambda x: F.interpolate(x[None].float(), scale_factor=0.4).float() @ x[0].float().T[: int(x.shape[2] * 0.4)],
        lambda x: x.float() if x[:, :, :4].is_contiguous() else -x.float(),
        lambda x: rs.pad(x.float(), x.shape[1] // 2),
        lambda x: x.unfold(2, 3, 2).float().expand(2, -1, -1, -1, 3).sum(-1),
    ],
)
@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
def test_sizes_at_which_pytorch_differs_or_raises(function, without_compiling):
    compare_on_new_sizes(function, (1, 7), calls=40)


def test_with_a_free_choice_new_sizes_move_to_recipes(monkeypatch):
    runs, run = [], Recipe.run
    monkeypatch.setattr(Recipe, "run", lambda *args: runs.append(1) or run(*args))
    monkeypatch.setattr(pacing.Pace, "spend", lambda *_: None)
    monkeypatch.setattr(pacing.Pace, "may_generalise", lambda *_: True)
    monkeypatch.setattr(pacing.Pace, "pays_at_once", lambda *_: False)
    monkeypatch.setattr(pacing.Timing, "is_slower", False)
    monkeypatch.setattr(pacing, "_ALLOWANCE", 100.0)
    monkeypatch.setattr(pacing, "_MOST_FUNDS", 100.0)
    fused = rs.fuse(SIZED["normalise"])
    for size in range(300, 300 + CALLS):
        x = torch.randint(256, (3, size, 400), dtype=torch.uint8)
        assert torch.equal(fused(x), SIZED["normalise"](x))
        assert Task(lambda: None).wait(120)
    assert len(runs) > CALLS // 2


def added_to_itself(x, k):
    x = x.flatten() * 2
    x[k : k + 2] += x[8:10]
    return x


@pytest.mark.parametrize("function", [added_to_itself, lambda x, k: x.flatten()[k : k + 2].view(torch.int64) + 1])
@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
def test_a_corner_at_which_pytorch_raises(function, without_compiling):
    fused = rs.fuse(function, semantics="torch")
    for k in (0, 2, 4, 6):
        assert torch.equal(fused(IMAGE, k), function(IMAGE, k))
    with pytest.raises(RuntimeError):
        fused(IMAGE, 7)


@pytest.mark.parametrize("function", [lambda x: x[1:] * 2, lambda x: x[1:], lambda x: x, lambda x: (x + 1).T])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_code_that_reads_alike_both_ways_runs_plain_on_new_sizes(function, mode, traces, monkeypatch):
    monkeypatch.setattr(pacing.Pace, "may_generalise", lambda *_: False)
    monkeypatch.setattr(pacing.Pace, "pays_at_once", lambda *_: False)
    monkeypatch.setattr(pacing.Timing, "is_due", False)
    fused = rs.fuse(function)
    with mode():
        for size in range(2, CALLS):
            x = torch.rand(size, 3)
            result = fused(x)
            assert torch.equal(result, function(x)) and result.is_contiguous()
            assert result.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
    assert len(traces) <= 3


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
def test_a_size_that_leads_to_another_reading(strict):
    def function(x):
        return x * 2 if len(x) < 8 else x.transpose(0, 1) * 2 if len(x) < 12 else x[::-1] * 2

    fused = rs.fuse(function, strict=strict)
    for size in range(2, 16):
        x = torch.rand(size, 3)
        assert torch.equal(fused(x), function(x) if size < 12 else x.flip(0) * 2)


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_a_call_that_raises_on_a_new_size_has_its_effects_once(error, monkeypatch):
    monkeypatch.setattr(pacing.Pace, "may_generalise", lambda *_: False)
    rejected = []

    def function(x):
        if len(x) > 6:
            rejected.append(len(x))
            raise error
        return x * 2

    fused = rs.fuse(function)
    for size in range(2, 7):
        fused(torch.ones(size))
    with pytest.raises(error):
        fused(torch.ones(7))
    assert rejected == [7]


def test_explain_says_why_calls_run_plain(monkeypatch):
    monkeypatch.setattr(pacing.Pace, "may_trace", lambda *_: True)
    monkeypatch.setattr(pacing.Pace, "spend", lambda *_: None)
    fused, x = rs.fuse(lambda x: x.permute(1, 0).contiguous()), torch.rand(9, 9)
    assert "small calls run as the plain function" in str(fused.explain(x))
    for _ in range(3):
        fused(x)
    assert "no group of its operators would gain" in str(fused.explain(x))
