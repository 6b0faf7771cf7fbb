"""What tells a fused call from the plain one most easily: autograd's relations, modes, errors, warnings and memory."""

import gc
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

import restride as rs
from tests.support import torch_differential, torch_ways

CALLS = 3


def sample(seed, *shape, grad=False):
    values = torch.randint(-4, 5, shape or (4, 6), generator=torch.Generator().manual_seed(seed)) / 2
    return values.requires_grad_(grad)


def alike(function, use, way=None):
    """`use(function, seed)` gives the same for the fused function, whose work is put off."""
    fused = rs.fuse(function)
    for seed in range(CALLS):
        torch.testing.assert_close(use(fused, seed), use(function, seed))
    assert way is None or way["lines"]


def with_its_hidden_layer(x):
    h = x * 2 + 1
    return h, (h * h).tanh().sum()


def test_a_result_retains_the_gradient_from_another(way):
    def use(function, seed):
        h, out = function(x := sample(seed, grad=True))
        h.retain_grad()
        out.backward()
        return h.grad, x.grad

    alike(with_its_hidden_layer, use, way)


@pytest.mark.parametrize(
    "split",
    [
        lambda h: h.chunk(2, 1),
        lambda h: h.split([1, 2, 3], 1),
        lambda h: h.unbind(1),
        lambda h: [part.t()[1:] for part in h.view(4, 3, 2).permute(1, 0, 2).unbind(0)],
    ],
)
def test_each_part_of_a_split_passes_on_its_own_gradient(split, way):
    def use(function, seed):
        parts = function(x := sample(seed, grad=True))
        return torch.autograd.grad(sum(part.sum() * (at + 1) for at, part in enumerate(parts)), x)

    alike(lambda x: split(x * 2 + 1), use, way)


def test_a_view_of_a_view_passes_its_gradient_through_that(way):
    def views(x):
        whole = (x * 2).t()
        return whole, whole[1:]

    def use(function, seed):
        whole, part = function(sample(seed, grad=True))
        return torch.autograd.grad(part.sum(), whole)

    alike(views, use, way)


def test_a_hook_on_what_only_makes_a_mask_is_not_called(way):
    def use(function, seed):
        x, y = sample(seed, grad=True), sample(seed + 9, grad=True)
        y.register_hook(lambda gradient: gradient * 2)
        function(x, y).sum().backward()
        return x.grad, y.grad

    alike(lambda x, y: (x * 2).masked_fill(y / 2 > 0, 1), use, way)


def test_a_parameter_is_split_after_a_write(way):
    def clamped(weight):
        with torch.no_grad():
            weight.clamp_(-1, 1)
        return weight.chunk(2)

    def use(function, seed):
        return torch.autograd.grad(function(x := sample(seed, grad=True))[1].exp().sum(), x)

    alike(clamped, use, way)


def test_the_gradient_of_one_result_by_another(way):
    def use(function, seed):
        h, out = function(sample(seed, grad=True))
        return torch.autograd.grad(out, h)

    alike(with_its_hidden_layer, use, way)


def test_a_hook_on_a_result_changes_the_gradient_from_another(way):
    def use(function, seed):
        h, out = function(x := sample(seed, grad=True))
        h.register_hook(lambda gradient: gradient * 5)
        out.backward()
        return x.grad

    alike(with_its_hidden_layer, use, way)


@pytest.mark.parametrize("function", [lambda h: (h * 2).sigmoid(), lambda h: (h + 1).relu() * 3, lambda h: -h.flip(0)])
def test_a_result_is_added_to_its_argument_in_place(function, way):
    def use(function, seed):
        h = (x := sample(seed, grad=True)) * 1
        h += function(h)
        h.sum().backward()
        return h, x.grad

    alike(function, use, way)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((x * x).sum(), x.sin().sum()),
        lambda x: ((h := x + 1).exp().sum(), (h * h).sum()),
        lambda x: ((h := x.t().clone() + 1).exp().sum(), h),
    ],
)
def test_each_result_has_a_backward_pass_of_its_own(function, way):
    def use(function, seed):
        for result in function(x := sample(seed, grad=True)):
            result.sum().backward()
        return x.grad

    alike(function, use, way)


def test_overwriting_a_saved_argument_is_an_error_in_the_backward_pass(way):
    fused = rs.fuse(lambda h: (h * h + 1).sum())
    for seed in range(CALLS):
        out = fused(h := sample(seed, grad=True) * 1)
        h.add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            out.backward()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.view_as_complex((x * 2).view(4, 3, 2)).abs(),
        lambda x: ((x * 2).view(torch.float32) * 3, (x * 2).view(dtype=torch.float32) * x),
        lambda x: torch._foreach_mul([x * 2, x], 3),
        lambda x: torch.ops.aten.is_nonzero((x * 0)[0, 0]),
    ],
)
def test_calls_that_are_not_what_they_seem(function, way):
    torch_differential.compare(
        rs.fuse, lambda: function, lambda seed: [sample(seed, grad=True)], range(CALLS), rounds=True, relations=True
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda h: h.view(torch.float32),
        lambda h: h.as_strided((2, 2), (1, 2), 3),
        lambda h: h.unbind()[1],
        torch.no_grad()(lambda h: h[1]),
        lambda h: h.data,
    ],
)
def test_a_view_whose_base_gets_a_history_later(view, way):
    def function(x):
        h = x.detach() * 2
        part, _ = view(h), x[0] * 2
        h.mul_(x)
        try:
            return part * 2, h
        except RuntimeError:
            return h

    torch_differential.compare(
        rs.fuse, lambda: function, lambda seed: [sample(seed, grad=True)], range(CALLS), relations=True
    )


def test_state_is_read_in_each_call(way):
    normal, settings = torch.distributions.Normal(sample(0), 1.5), {"gain": 1.0}

    def function(x):
        return normal.log_prob(x) * settings["gain"] + torch.are_deterministic_algorithms_enabled()

    def use(function, seed):
        normal.loc, settings["gain"] = sample(seed + 9), seed + 0.5
        torch._C._set_deterministic_algorithms(seed == 2)
        try:
            return function(sample(seed))
        finally:
            torch._C._set_deterministic_algorithms(False)

    alike(function, use, way)


@pytest.mark.parametrize(
    ("function", "prepare"),
    [
        (lambda x: x / 255, lambda x: x.abs().byte()),
        (lambda x: x * 0.3 + 1, lambda x: x.int()),
        (lambda x: (x * 1.7 + 0.3) * x - 0.1, lambda x: x.bfloat16()),
        (lambda x: x * 2 + 1, lambda x: x.contiguous(memory_format=torch.channels_last)),
        (lambda x: ((x + 1)[:, 1:], x[1:]), lambda x: x),
    ],
)
def test_plain_arithmetic_has_pytorchs_dtypes_bits_and_strides(function, prepare, way):
    torch_differential.compare(rs.fuse, lambda: function, lambda seed: [prepare(sample(seed, 2, 3, 4, 5))], range(3))
    assert way["lines"]


@pytest.mark.parametrize(
    "divide", [lambda a, b: a // b, lambda a, b: a % b, torch.fmod, lambda a, b: a.div_(b, rounding_mode="trunc")]
)
def test_an_integer_divided_by_zero_raises_after_the_same_writes(divide, way):
    def function(a, b, log):
        log += 1
        divide(a + 1, b - 1)
        log += 1

    fused, a, log = rs.fuse(function), torch.arange(8), torch.zeros(8)
    for _ in range(CALLS):
        fused(a, a + 2, log)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fused(a, a + 1, log)
    assert log.tolist() == [2 * CALLS + 1] * 8


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (warnings.warn("mine", stacklevel=1), x * 2),
        lambda x: torch.tensor(x * 2),
        lambda x: x.new_tensor(x * 2),
        lambda x: (x * 2)[:1].var(0),
        lambda x: F.softmax(x * 2),
        lambda x: F.mse_loss(x * 2, x[0]),
        lambda x: torch.add(x * 2, 1, out=torch.empty(3)),
        lambda x: (x * 2)[(x > 0).byte()],
    ],
)
def test_each_call_warns_as_the_plain_one(function, way):
    def use(function, seed):
        with warnings.catch_warnings(record=True, action="always") as heard:
            function(sample(seed))
        return [str(warning.message) for warning in heard]

    fused = rs.fuse(function)
    for seed in range(CALLS):
        assert use(fused, seed) == use(function, seed) != []


def test_a_default_dtype_that_is_set_inside(way):
    def function(x):
        before = x / 3
        torch.set_default_dtype(torch.float64)
        try:
            inside = x / 3 + torch.ones(6) * 0.1
        finally:
            torch.set_default_dtype(torch.float32)
        return before, inside, x / 3

    torch_differential.compare(rs.fuse, lambda: function, lambda seed: [sample(seed).int()], range(CALLS))
    assert way["lines"]


def test_a_result_can_be_resized(way):
    alike(lambda x: x * 2 + 1, lambda function, seed: function(sample(seed)).resize_(100)[:24], way)


def test_an_argument_can_be_resized(way):
    def use(function, seed):
        function(x := sample(seed))
        return x.resize_(100)[:24]

    alike(lambda x: x.mul_(2) + x[:, (x[0] > 0).long()], use, way)


@pytest.mark.parametrize(
    "change",
    [
        lambda h: h.requires_grad_(),
        lambda h: setattr(h, "requires_grad", True),
        lambda h: setattr(h, "data", h.data[1:] * 2),
        lambda h: torch.asarray(h, requires_grad=True),
        lambda h: h.resize_(3, 2),
        lambda h: h.t_(),
        lambda h: h.set_(h + 1),
        lambda h: h.share_memory_(),
        lambda h: h.untyped_storage().fill_(0),
        lambda h: torch.utils.swap_tensors(h, h + 1),
    ],
)
def test_a_change_to_a_tensor_that_is_no_write(change, way):
    def function(x):
        h = x * 2
        before = h + 1
        change(h)
        return before, h, h * 3

    torch_differential.compare(rs.fuse, lambda: function, lambda seed: [sample(seed)], range(CALLS), relations=True)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_of_a_call_stays_alive(grad, fails, way):
    def function(x, w):
        h = (x[1:] * w).relu_()
        out = (h @ h.t()).exp() + torch.tensor([1.0, 2, 3])
        seen.extend(weakref.ref(each) for tensor in (x, w, h, out) for each in (tensor, tensor.untyped_storage()))
        last = out * 2
        return last + x if fails else last

    fused, seen = rs.fuse(function), []
    gc.disable()
    try:
        for seed in range(CALLS):
            try:
                seen.append(weakref.ref(fused(sample(seed, grad=grad), sample(seed, 6)).untyped_storage()))
            except RuntimeError:
                assert fails
            assert seen and [each() for each in seen] == [None] * len(seen)
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="counts the peak in Linux's units")
@pytest.mark.parametrize("how", ["replayed", "compiled"])
def test_a_long_loop_takes_the_plain_calls_memory(how):
    import resource

    def function(x):
        for _ in range(1000):
            x = x * 0.5 + 1
        return x

    fused, before = rs.fuse(function), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with torch_ways.captured(how, small_is_large=False, poisons=False) as counts:
        assert fused(torch.ones(1 << 19)).eq(2).all()
    assert counts["lines"] > 1000 and counts["kernels" if how == "compiled" else "replays"]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 << 10


def test_max_pool1d_refuses_integers(way):
    def pooled(x):
        return F.max_pool1d(x, 2)

    for function in (pooled, rs.fuse(pooled), rs.fuse(pooled)):
        with pytest.raises(RuntimeError, match="not implemented"):
            function(sample(0).int())


def test_a_number_that_only_pytorch_takes(way):
    alike(lambda x: F.threshold(x + 1, -1, 0), lambda function, seed: function(sample(seed).abs().byte()), way)


def reversing_its_sizes(x, y):
    sizes = [1, 5]
    parts = (x * 2).split_with_sizes(split_sizes=sizes, dim=1)
    sizes.reverse()
    return parts


def with_a_second_backward(x, y):
    h = (x * y).tanh()
    h.sum().backward()
    return [(h * 2).new_ones(x.shape) * x]


def written_through_a_dead_view(x, y):
    whole = (x * 2).t()
    result = whole[1:].mul_(2) * 3
    return result, whole


def written_behind_its_data(x, y):
    h = x * 2
    product = h.data * y
    product.sum().item()
    h.add_(1)
    return product, h


@pytest.mark.parametrize(
    "function",
    [
        reversing_its_sizes,
        with_a_second_backward,
        written_through_a_dead_view,
        written_behind_its_data,
        lambda x, y: [x * torch.full_like(y - 1, 0.5)],
        lambda x, y: [(y * 2).gt_(0) * x],
    ],
)
def test_a_gradient_reaches_what_pytorchs_reaches(function, way):
    def use(function, seed):
        x, y = sample(seed, grad=True), sample(seed + 9, grad=True)
        first, *others = function(x, y)
        return first, others, torch.autograd.grad(first.sum(), [x, y, *others], allow_unused=True)

    alike(function, use, way)


def test_no_object_is_kept_for_a_method_of_its_own(way):
    def made(x):
        layer = torch.nn.Linear(6, 2)
        layer(x * 2 + 1)
        return layer

    fused = rs.fuse(made)
    layers = [weakref.ref(fused(sample(seed))) for seed in range(CALLS)]
    gc.collect()
    assert not any(layer() for layer in layers)
