"""What a call does beside computing: writes, aliases, state, random numbers, modes and branches."""

import collections
import copy
import functools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import restride as rs
from tests.support import torch_differential, torch_ways

pytestmark = [pytest.mark.usefixtures("without_compiling")]

fuse = rs.fuse
strict = functools.partial(fuse, strict=True)


def sample(seed, *shape, grad=False):
    values = torch.randint(-4, 5, shape or (4, 6), generator=torch.Generator().manual_seed(seed)) / 2
    return values.requires_grad_(grad)


def agrees(function, arguments=lambda seed: (sample(seed), sample(seed + 50)), how=strict, calls=3, **options):
    load = functools.partial(copy.deepcopy, function)
    torch_differential.compare(how, load, arguments, range(calls), zero_signs=False, **options)
    for way in ("replayed", "planned"):
        with torch_ways.captured(way):
            torch_differential.compare(fuse, load, arguments, range(calls), zero_signs=False, **options)


def with_gradients(seed):
    return sample(seed, grad=True), sample(seed + 50, grad=True)


def test_writes_into_arguments_keep_their_order():
    def copy_then_change(dst, src):
        dst[:] = src
        src.add_(1)

    agrees(copy_then_change)


def test_a_write_shows_in_an_argument_that_only_later_shares_its_memory():
    def read_around_a_write(a, b):
        before = b * 2
        a.add_(1)
        return before, b * 2

    def arguments(seed):
        a = sample(seed)
        return a, a.view(4, 6) if seed else sample(9)

    agrees(read_around_a_write, arguments)


def test_the_gradient_of_slice_scatter_skips_what_it_replaces():
    a, b = torch.zeros(5, requires_grad=True), torch.ones(2)
    strict(lambda a, b: torch.slice_scatter(a, b, 0, 0, 2).sum())(a, b).backward()
    assert a.grad.tolist() == [0, 0, 1, 1, 1]


def through_views(x, y):
    z = x * 2
    row, flat = z[1], z.view(-1)
    flat[3:17:2] = y.flatten()[:7]
    z.t()[2].mul_(y[:, 0])
    z.diagonal().zero_()
    return z, row, flat + 1, x[1:], x


def after_a_break(x, y):
    z = x @ y.t()
    column, before = z[:, 0], z * 3
    z += x[:, :4]
    return z.relu_(), column, before


def behind_autograds_back(x, y):
    z = x + 1
    z.detach()[0] = 7
    with torch.no_grad():
        z[1] *= 2
    return z * y, z.detach()


def changing_shapes(x, y):
    z = (x + y).unsqueeze_(0).transpose_(1, 2)
    return z.squeeze_(0) * 2, torch.add(x.detach(), 1, out=torch.empty(0))


def overwriting_what_the_gradient_needs(x, y):
    z = x @ y.t()
    result = z.exp()
    z.cumsum_(0)
    return result, z


@pytest.mark.parametrize(
    "function",
    [through_views, after_a_break, behind_autograds_back, changing_shapes, overwriting_what_the_gradient_needs],
)
def test_writes_through_views_agree_with_eager(function):
    agrees(function, with_gradients, fuse, rounds=True)


def test_a_write_that_autograd_records_in_an_argument_is_recorded_once():
    def scale(x, w):
        return x.mul_(w).relu_() + 1

    for _ in range(2):
        gradients = []
        for function in (scale, strict(scale)):
            x, w = with_gradients(0)
            inner = x * 3
            if function is not scale:
                function.explain(inner, w)
            (function(inner, w) + inner).sum().backward()
            gradients.append((x.grad, w.grad, inner.detach()))
        torch.testing.assert_close(*gradients)


def test_a_result_requires_a_gradient_only_where_eagers_does():
    agrees(lambda x, y: (x * 2, y + 1, x.detach() * y, x > y), lambda seed: (sample(seed, grad=True), sample(9)))


def test_an_input_that_the_gradient_does_not_reach_gets_none():
    x, y = with_gradients(0)
    strict(lambda x, y: torch.where(y > 0, x, 0) * y.detach())(x, y).sum().backward()
    assert x.grad is not None and y.grad is None


def test_second_derivatives():
    x = torch.rand(3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradgradcheck(strict(lambda x: (x.t().roll(1, 0) * x.t()).sigmoid()), x)


def test_random_operators_give_the_draws_of_the_seed():
    agrees(lambda x, y: F.dropout(x + 1, 0.3) * torch.rand(6) + torch.randn_like(y), with_gradients, fuse)


def test_a_branch_that_goes_another_way_after_writes_and_draws():
    def branching(x, count):
        count.add_(1)
        noise = torch.rand(6)
        return x + noise if (x + noise).sum() > 12 else x[x > 0] * 2

    agrees(branching, lambda seed: (sample(seed % 3) + seed % 2, torch.zeros(1)), fuse, calls=7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x * i.tolist()[0],
        lambda x, i: x * torch.tensor([i[0], 1.0]).sum(),
        lambda x, i: x * torch.Tensor([i[0]]),
        lambda x, i: x.tensor_split(i)[0] * 2,
        lambda x, i: x[: i[0]] * 2,
        lambda x, i: x * i[1:].storage_offset() * int(i[0]),
    ],
)
def test_values_that_reach_python_are_current(function):
    agrees(function, lambda seed: (sample(seed), torch.tensor([seed % 2 + 1, 3])), fuse, calls=4)


def test_a_branch_on_constants_is_no_break():
    def normalise(x):
        deviation = torch.as_tensor([0.5, 2.0])
        if (deviation == 0).any():
            raise ValueError
        return x[:2].t() / deviation.cumsum(0)

    agrees(normalise, lambda seed: (sample(seed),))


def test_a_returned_constant_is_new_in_each_call():
    fused = strict(lambda x: (x + 1, torch.tensor([1.0, 2.0]), torch.zeros(2)))
    for _ in range(3):
        _, listed, zeros = fused(sample(0))
        assert listed.add_(1).tolist() == [2, 3] and zeros.add_(1).tolist() == [1, 1]


def test_breaks_name_the_function_and_the_line():
    def project(x, w):
        return F.linear(x * 2, w).relu()

    (found,) = fuse(project).explain(sample(0), sample(1)).breaks
    assert (found.operation, found.filename, found.line) == ("linear", __file__, project.__code__.co_firstlineno + 1)
    with pytest.raises(rs.FusionError, match="linear"):
        strict(project)(sample(0), sample(1))


def test_explain_changes_no_argument():
    x = sample(0)
    fuse(lambda x: x.add_(torch.rand(6))).explain(x)
    assert torch.equal(x, sample(0)) and x._version == 0


def test_restrides_own_operations_join_the_segment():
    function = lambda x, y: rs.pad(x.permute(1, 0) * 2, 1, "reflect").mul(3) + y.sum(dim=(0, 1))  # noqa: E731
    agrees(function, with_gradients)
    assert fuse(lambda x: rs.flip(x.t() + 1, 0).neg()).explain(sample(0)).passes == 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(x, y):
    z = x * 2
    z.register_hook(lambda gradient: gradient * 5)
    return z + y


def reseeded(x, y):
    torch.manual_seed(0)
    return x + torch.rand(6)


def labelled(x, y):
    z = x * 2
    z.label = "doubled"
    return z


def caught(x, y):
    try:
        return torch.linalg.cholesky(x[:1, :1])
    except RuntimeError:
        return y * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: Reversed.apply(x * 2) + y,
        lambda x, y: x + torch.from_numpy(np.sort(y.detach().numpy())),
        lambda x, y: x.detach().mul(2).requires_grad_() + y,
        lambda x, y: nn.Parameter(x.detach() * 2) * y,
        lambda x, y: x.as_subclass(torch.Tensor) * y,
        lambda x, y: x * (y.data_ptr() > 0),
        lambda x, y: x + torch.rand(6, generator=torch.Generator().manual_seed(1)),
        lambda x, y: checkpoint(torch.sin, x, use_reentrant=False) + y,
        lambda x, y: torch.vmap(torch.dot)(x, y),
        lambda x, y: torch.autograd.grad((x * y).sum(), x)[0],
        lambda x, y: x.to_sparse().to_dense() * y,
        lambda x, y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach() * 2)) + y,
        hooked,
        reseeded,
        labelled,
        caught,
    ],
)
def test_what_is_not_understood_runs_as_it_is(function):
    agrees(function, with_gradients, fuse)


def test_a_fused_function_runs_under_transforms():
    function = lambda x: x.permute(1, 0).flatten() * 2  # noqa: E731
    with warnings.catch_warnings(action="ignore"):
        batch = sample(0, 3, 4, 6)
        torch.testing.assert_close(torch.vmap(rs.fuse(function))(batch), torch.vmap(function)(batch))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True), nn.Dropout(0.2))
        self.head = nn.Linear(6, 2)
        self.register_buffer("offset", torch.ones(6))
        self.gain = 2

    def forward(self, x):
        y = self.body(x)
        y += x
        return self.head((y * self.gain + self.offset).roll(1, 2))


def image(seed):
    return (sample(seed, 2, 3, 6, 6).to(memory_format=torch.channels_last),)


def test_a_module_trains_as_in_eager():
    agrees(Block(), image, fuse, rounds=True)


CHANGES = {
    "eval": lambda model: model.eval(),
    "a child's mode": lambda model: model.body[3].eval(),
    "a buffer in place": lambda model: model.offset.add_(3),
    "a new buffer": lambda model: setattr(model, "offset", torch.zeros(6)),
    "a new parameter": lambda model: setattr(model.head, "bias", nn.Parameter(torch.ones(2))),
    "a parameter's data": lambda model: setattr(model.head.bias, "data", torch.ones(1)),
    "frozen": lambda model: model.requires_grad_(False),
    "an attribute": lambda model: setattr(model, "gain", 5),
    "a layer's attribute": lambda model: setattr(model.body[3], "p", 0.7),
    "a layer": lambda model: model.body.__setitem__(2, nn.Tanh()),
    "one more layer": lambda model: model.body.append(nn.Tanh()),
    "a hook": lambda model: model.head.register_forward_hook(lambda module, given, result: result * 2),
    "a pre-hook": lambda model: model.body[0].register_forward_pre_hook(lambda module, given: -given[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module_is_seen(change, way):
    ours, theirs = Block(), Block()
    fused = rs.fuse(ours)
    for call in range(4):
        results = []
        for model, function in ((ours, fused), (theirs, theirs)):
            if call == 2:
                CHANGES[change](model)
            torch.manual_seed(call)
            results.append(function(*image(call)))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        assert results[0].requires_grad == results[1].requires_grad


def test_a_hook_with_an_effect_runs_once_in_each_call(way):
    model, seen = Block().eval(), []
    model.head.register_forward_hook(lambda module, given, result: seen.append(result))
    fused = rs.fuse(model)
    results = [fused(*image(call)) for call in range(6)]
    torch.testing.assert_close(seen, results)


def test_a_method_that_grows_a_cache():
    class Cache:
        keys = torch.zeros(0, 6)

        def append(self, key):
            self.keys = torch.cat([self.keys, key * 2])
            return self.keys.sum(0)

    ours, theirs = Cache(), Cache()
    fused = rs.fuse(ours.append)
    for call in range(6):
        torch.testing.assert_close((fused(sample(call)), ours.keys), (theirs.append(sample(call)), theirs.keys))
        assert type(ours.keys) is torch.Tensor


def test_an_argument_that_is_also_a_buffer():
    model = nn.Module()
    model.register_buffer("offset", sample(0))
    fused = fuse(lambda x: x * 2 + model.offset)
    for x in (model.offset, sample(1), model.offset):
        assert torch.equal(fused(x), x * 2 + model.offset)


MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")]


def test_one_module_under_each_mode_in_turn(way):
    model = Block().eval()
    fused = rs.fuse(model)
    for mode in MODES * 2:
        with mode():
            expected, got = model(*image(0)), fused(*image(0))
        torch.testing.assert_close(got, expected, atol=0.05 if got.dtype == torch.bfloat16 else 1e-5, rtol=0.02)
        assert (got.requires_grad, got.is_inference()) == (expected.requires_grad, expected.is_inference())


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_mode_inside_the_function(mode):
    def function(x, y):
        with mode():
            inner = (x * 2).reshape(6, 4).t().contiguous() @ y.t() + 1
        return x[:, :4] + inner, inner * 2

    agrees(function, with_gradients, fuse)


def test_results_come_in_pytorchs_own_containers():
    class Output(collections.OrderedDict):
        pass

    fused = strict(lambda x: Output(best=x.max(1), shape=x.shape))
    for x in (sample(0), sample(1), sample(2)):
        result = fused(x)
        assert type(result) is Output and type(result["shape"]) is torch.Size
        assert torch.equal(result["best"].values, x.amax(1))
