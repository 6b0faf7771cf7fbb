"""Each rule of the table against eager PyTorch: values, dtypes, strides, aliasing and gradients."""

# ruff: noqa: E501

import functools
import warnings
import zlib

import pytest
import torch
import torch.nn.functional as F

import restride as rs
from restride.frontend.torch.operators import arithmetic
from tests.support import torch_differential

FLOATS = (torch.float32, torch.bfloat16, torch.float64, torch.float16)
OTHERS = (torch.uint8, torch.int64, torch.int8, torch.bool)
# Times 2, some values land on the kinks of hardswish, where the kernels of older releases disagree with each other.
SCALE = 2 if torch.__version__ >= "2.13" else 1.9

EXACT = """
x.view(2, -1) + 0; x.reshape(8, -1) * 1; x.permute(0, 2, 3, 1).contiguous(); x.transpose(1, 3).clone(); x[0, 0].t() + y[0, 0].t()
x[:, 1::2, -4:, :100] * y[:, :2, :4]; x[-1, :, None, 2] * y[0, :, :1]; x[:, :1].expand(-1, 3, -1, -1).clone()
torch.cat(x.chunk(3, 2)[::-1], 2); torch.cat(x.split([1, 3], 1)[::-1], 1); torch.stack(x.unbind(1), -1)
x.narrow(2, 1, 3).flip(0, -1); x.unfold(3, 3, 2).clone(); x.diagonal(1, 2, 3).clone(); x.squeeze().unsqueeze(1).clone()
x.as_strided((3, 4), (2, 5)).clone(); (x + y).as_strided((3, 4), (7, 1), 9).clone(); x.float().detach().view(torch.int32) & 255
torch.cat([x, torch.empty(0), y.long()]); x.roll((1, -2), (2, 3)); x.roll(5); x.rot90(1, (2, 3)); x.rot90(-1, (1, 3)); x.rot90(2)
x.repeat(2, 1, 1, 2, 1); x.tile(2); x.repeat_interleave(2, 1); x.repeat_interleave(torch.tensor([2, 1]), 0)
F.pad(x, (1, 2, -1, 3), value=1); F.pad(x, (2, -1, 1, 3), "reflect"); F.pad(x, (2, 1, -1, 3), "replicate"); F.pad(x, (1, 2, 2, 0), "circular")
F.pixel_shuffle(x, 2); F.pixel_unshuffle(x, 2); F.channel_shuffle(x, 2); F.unfold(x, (2, 3), (2, 1), 1, (1, 2))
F.fold(x.flatten(2), (6, 5), 2, padding=(1, 1), dilation=(2, 1)); x.tril(1); x.triu(-1); torch.diag_embed(x[0, 0], 1)
x.slice_scatter(y[:, :2], 1, 0, 4, 2); x.select_scatter(y[0], 0, -1); x.index_select(2, torch.tensor([5, 0, 5])); x.index_select(1, i[0, 0, 0])
x.gather(1, i[:, :3, :5]); x.scatter(1, i[:, :1], 1); x.detach().scatter(1, i[:1, :1], y.detach()); x.take_along_dim(i, 1)
x[:, i[0, 0]]; x[i[0, 0] % 2, :, -i[0, 1]]; x[:, torch.tensor([True, False, True, True])]; x.index_fill(1, i[0, 0, 0, :2], 1)
x.index_add(1, i[0, :, 0, 0], y); F.one_hot(i, 5); F.embedding(i[0], x[0, :, 0]); x.masked_fill(y > 0, 1); x.index_put((y > 0,), x.new_ones(()))
torch.where(x > y, x, 2); torch.where(x[0] < 1, 0.1, y); x.to(torch.float64); x.half(); x.bool(); x.abs().to(torch.uint8); x.to(memory_format=torch.channels_last)
torch.zeros_like(x) + x.new_ones(6); torch.full_like(x, 1) * x; x * torch.arange(6); x + torch.linspace(0, 1, 6); x * torch.eye(6); x.new_full((5000,), 1)
x + y; x - y[0, 0]; x * y; x / (y.abs() + 1); x + 0.1; 0.1 - x; x * 0.1; x / 0.3; x / 255; x + 300; x * i; x * torch.tensor(0.1, dtype=torch.float64)
torch.tensor(0.1) * x; x * y.detach().double()[0, 0, 0, 0]; torch.add(x, y, alpha=2); torch.rsub(x, y, alpha=3); 2 / (x.abs() + 1); -x; x.abs(); x.sign()
x.detach() // 2; x.detach() // -0.75; x % 3; x % -2; x.fmod(2); torch.div(x, 2, rounding_mode="trunc"); x**2; x**3; x.square(); x.floor(); x.ceil(); x.round(); x.trunc(); x.frac()
x == y; x != 1; x < 0.5; x <= y; x > 257; x >= i; x.isnan(); (x / y).isinf(); (x / y).isfinite(); x.signbit(); (x / y).detach().nan_to_num(1, 2)
x & y; x | 1; x ^ y; ~x; x << 2; x >> 1; x.logical_and(y); x.logical_or(y); x.logical_xor(y); x.logical_not()
torch.maximum(x, y); torch.minimum(x, y); x.clamp(-1, 1); x.clamp(min=0.5); x.clamp_max(1); x.clamp(y - 1, y + 1); x.addcmul(y, y, value=2); x.lerp(y, 0.75)
F.relu(x); F.relu6(x * 3); F.hardtanh(x); F.threshold(x, 1, 3); F.leaky_relu(x, 0.1); F.prelu(x, y[0, :, 0, 0]); F.hardshrink(x); F.softshrink(x)
x.sum(); x.sum((1, 3), keepdim=True); x.amax(1); x.amin((0, 2)); x.max(); x.max(1); x.min(-1, True); x.argmax(); x.argmin(2); x.any(1); x.all(); x.detach().aminmax(dim=1)
x.detach().index_copy(1, torch.tensor([2, 0]), y.detach()[:, :2]); x.take(i); x.scatter_add(1, i[:, :3], y); x.diagonal_scatter(y[:, :, 0, 1:], 1, 2, 3)
x.cumsum(1); x.cumsum(-1, dtype=torch.float64); x.clone().cumsum_(2); x[0, 0, 0, 0].cumsum(0); x.cumprod(1)
x.fmax(y); x.fmin(y); (x / y).isposinf(); (x / y).isneginf(); x.nansum(1); x.count_nonzero(1); x.detach().to(torch.complex64).real * 2
F.max_pool2d(x, 2); F.max_pool2d(x, 3, 2, 1, ceil_mode=True); F.max_pool2d(x, 6); F.max_pool1d(x[0], 2, 1, dilation=2); F.max_pool3d(x, 2); F.adaptive_max_pool2d(x, 3)
F.interpolate(x, scale_factor=2); F.interpolate(x, (3, 10)); F.interpolate(x[0], scale_factor=1.7, mode="nearest-exact")
"""
ROUNDED = """
x.exp(); x.exp2(); x.expm1(); (x.abs() + 1).log(); (x.abs() + 1).log2(); (x.abs() + 1).log10(); x.abs().log1p(); (x.abs() + 1).sqrt(); (x.abs() + 1).rsqrt()
x.sin(); x.cos(); x.tanh(); x.erf(); x.atan(); x.atan2(y.abs() + 1); x.hypot(y.abs() + 1); (x.abs() + 1) ** 1.7; 2**x.float(); (x.abs() + 1) ** -2.0; x.deg2rad(); x.round(decimals=1)
x.sigmoid(); (x * 100).sigmoid(); F.silu(x); F.glu(x); F.gelu(x); F.gelu(x, approximate="tanh"); F.softplus(x * 9); F.mish(x); F.logsigmoid(x); F.elu(x); F.selu(x); F.celu(x, 2)
F.hardsigmoid(x * 2); F.hardswish(x * SCALE); x.addcdiv(y, y.abs() + 1); x.softmax(1); x.log_softmax(-1); F.normalize(x); x.norm(1, 2); x.norm(torch.inf)
x.logsumexp((1, 2)); F.mse_loss(x, y); x.logit(0.1); x.detach().to(torch.complex64).abs(); x.mean(); x.mean((2, 3)); x.var(1); x.std((0, 2), correction=0); torch.var_mean(x, 1); torch.std_mean(x); F.layer_norm(x, (6,), y[0, 0, 0], y[0, 0, 1]); F.group_norm(x, 2, y[0, :, 0, 0])
F.batch_norm(x, y[0, :, 0, 0].detach(), y[0, :, 0, 1].detach().abs() + 1, y[1, :, 0, 0], y[1, :, 0, 1])
F.avg_pool2d(x, 2); F.avg_pool2d(x, 3, 2, 1, True); F.avg_pool2d(x, 3, 2, 1, True, False); F.avg_pool3d(x, 2, divisor_override=3); F.adaptive_avg_pool2d(x, 1); F.adaptive_avg_pool2d(x, (3, 4))
F.interpolate(x, (9, 4), mode="bilinear"); F.interpolate(x, scale_factor=1.5, mode="bicubic", align_corners=True); F.interpolate(x, (4, 3), mode="bilinear", antialias=True)
F.interpolate(x[0], 11, mode="linear"); F.interpolate(x[None], (3, 7, 5), mode="trilinear")
"""


def _cases(text, rounds):
    return [pytest.param(case.strip(), rounds, id=case.strip()) for case in text.replace("\n", ";").split(";") if case]


def _arguments(dtype, channels_last, seed):
    """Halves from -2 to 2, so that ties and kinks are common and sums are exact."""
    generator = torch.Generator().manual_seed(seed)

    def sample():
        x = torch.randint(-4, 5, (2, 4, 6, 6), generator=generator)
        x = (x / 2 if dtype.is_floating_point else x).to(dtype)
        x = x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        return x.requires_grad_(dtype.is_floating_point)

    return sample(), sample(), torch.randint(4, (2, 4, 6, 6), generator=generator)


def _runs(function, arguments):
    try:
        function(*arguments)
    except (RuntimeError, TypeError):
        return False
    return True


@pytest.mark.parametrize(("source", "rounds"), [*_cases(EXACT, False), *_cases(ROUNDED, True)])
def test_an_operator_is_fused_and_agrees_with_eager(source, rounds, scale, without_compiling):
    function = eval(f"lambda x, y, i: {source}", {"torch": torch, "F": F, "SCALE": SCALE})
    # The comparison has no tolerance as wide as one step of bfloat16.
    dtypes = [dtype for dtype in (*FLOATS, *OTHERS) if not (rounds and dtype == torch.bfloat16)]
    layouts = [(dtype, channels_last) for dtype in dtypes for channels_last in (False, True)]
    with warnings.catch_warnings(action="ignore"):
        layouts = [layout for layout in layouts if _runs(function, _arguments(*layout, 0))]
    chosen = layouts if scale > 1 else {layouts[0], layouts[zlib.crc32(source.encode()) % len(layouts)]}
    is_break = arithmetic._HAS_OTHER_TIES and source in ("x.clamp(y - 1, y + 1)", "x.fmax(y)", "x.fmin(y)")
    for dtype, channels_last in chosen:
        fuse = functools.partial(rs.fuse, strict=dtype == layouts[0][0] and not is_break)
        arguments = functools.partial(_arguments, dtype, channels_last)
        try:
            torch_differential.compare(fuse, lambda: function, arguments, [0], rounds=rounds, zero_signs=False)
        except Exception as error:
            error.add_note(f"{dtype}, channels_last={channels_last}")
            raise


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.opencl_cases(1)
def test_arithmetic_keeps_pytorchs_bits(dtype, backend):
    def arithmetic(x, y, scale):
        return (x * 0.1 + y) / 0.3 - 0.7, scale * x * scale, 1 - x / y, x * y.long()

    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(2, 515, generator=generator) * 3).to(dtype)
    arguments = x, y, torch.tensor(0.1234567)
    for got, expected in zip(rs.fuse(arithmetic, strict=True)(*arguments), arithmetic(*arguments), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_running_totals_keep_pytorchs_bits(dtype, without_compiling):
    def totals(x):
        return x.cumsum(0), x.cumsum(1), (x / 9 + 1).cumprod(1)

    x = torch.randn(40, 70, generator=torch.Generator().manual_seed(0)).to(dtype)
    for got, expected in zip(rs.fuse(totals, strict=True)(x), totals(x), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "source", ["x.gather(0, i)", "x.index_select(0, i)", "x[i * 9]", "F.one_hot(i, 3)", "x.scatter(0, i, 1)"]
)
@pytest.mark.parametrize("position", [-1, 3])
def test_an_index_out_of_bounds_raises_what_eager_raises(source, position):
    function = eval(f"lambda x, i: {source}", {"F": F})
    fused, x, bad = rs.fuse(function, strict=True, semantics="torch"), torch.arange(3.0), torch.tensor([0, position])
    fused(x, torch.tensor([0, 0]))
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(x, bad)
    with pytest.raises(expected.type):
        fused(x, bad)


@pytest.mark.parametrize(("is_newer", "expected"), [(False, [1, 1, 1, 0]), (True, [0, 1, 0, 0])])
def test_the_gradient_on_a_bound_of_clamp_in_each_version(is_newer, expected, monkeypatch, without_compiling):
    monkeypatch.setattr("restride.frontend.torch.operators.arithmetic._HAS_OTHER_TIES", is_newer)
    x = torch.tensor([-1.0, 0, 1, 2], requires_grad=True)
    rs.fuse(lambda x: x.clamp(-1, 1))(x).sum().backward()
    assert x.grad.tolist() == expected


@pytest.mark.parametrize(
    "source",
    [
        "torch.maximum(x, y, out=x)", "torch.minimum(x, y, out=x.clone())", "x.clamp_(min=y)", "x.clone().clamp_max_(y)",
        "torch.add(x, y, out=x.float())", "x.clone().mul_(y)", "torch.lt(x, y, out=x.clone())", "x.clone().ge_(y)",
        "torch.div(x, y, out=x.double())", "x.clone().div_(y, rounding_mode='floor')", "x.clone().floor_divide_(y)",
        "torch.addcmul(x, x, x, out=y.clone())", "torch.where(x > 3, x, x, out=x.clone())", "x.clone().remainder_(y)",
    ],
)  # fmt: skip
def test_a_write_of_another_dtype_is_cast_last(source, without_compiling):
    function = eval(f"lambda x, y: {source}", {"torch": torch})

    def arguments(seed):
        return [torch.tensor([3, 200, 9], dtype=torch.uint8), torch.tensor([-8, 300, 7], dtype=torch.int32)]

    torch_differential.compare(functools.partial(rs.fuse, semantics="torch"), lambda: function, arguments, range(2))
