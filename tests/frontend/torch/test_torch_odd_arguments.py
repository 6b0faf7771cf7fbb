"""Every rule, on invalid and extreme arguments and values: a fused call gives what PyTorch gives, or its error."""

# ruff: noqa: E501

import contextlib
import functools
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import restride as rs
from restride.frontend.torch.operators import table
from tests.support import differential, torch_differential
from tests.support.odd_calls import Pool, spelled

POOLS = {
    "INT": Pool("0; 1; 2; -1", "-2; 5; -7; 2**31; 2**62; -2**62; 2**63; 1.5"),
    "COUNT": Pool("1; 2; 3", "0; -1; 4; 7"),
    "PAD": Pool("0; 1; 2", "-1; -2; 4; 5"),
    "DIM": Pool("0; 1; -1; 2", "3; -2; 4; -5"),
    "DIMS": Pool("DIM; (1, 2); (DIM,)", "(); []; None; (DIM, DIM)"),
    "FLAG": Pool("False; True", "True"),
    "NUMBER": Pool(
        "1; 2; -1; 0.5; 0.1; 3; 0",
        "-0.0; -2.5; 1e-6; 0.7; True; 300; -300; 70000.0; 2**31; 2**60 + 1; -2**63; 2**63; 1e30; 1e300; 1e-300; nan; inf; -inf",
    ),
    "TENSOR": Pool("x", "x[0]; x[0, 0]; x[0, 0, 0]; x[0, 0, 0, 0]; x[:0]; x[..., :0]; x.mT; x[..., :1, :1]; x[:1, :1, :1, :1]"),
    "OTHER": Pool("y", "y[0, 0, 0]; y[0, 0, 0, 0]; y[:1, :1, :1, :1]; x; i; m"),
    "OPERAND": Pool("OTHER; NUMBER", "NUMBER"),
    "INDEX": Pool("i", "i - 1; i + 2; i.int(); i[:0]; i[:1, :1]; i[0, 0, 0, 0]; i * 2**62"),
    "LINE": Pool("i[0, 0, 0, :2]", "i[0, 0, 0, :2] - 1; i[0, 0, 0, :2] + 3; i[0, 0, 0, 0]; i[0, 0, 0, :0]; i[0, 0, 0, :2].int()"),
    "MASK": Pool("m", "m[0, 0, 0]; m[0, 0, 0, 0]; m.byte(); m[0]"),
    "DTYPE": Pool("torch.float32; torch.float64; None", "torch.float16; torch.int64; torch.uint8; torch.bool; torch.int8"),
    "SIZE": Pool("(4, 4); (8, 8); (COUNT, COUNT); (4, 7); (12, 9)", "(0, 2); (1, 1); (4, 12)"),
    "SCALE": Pool("2; 0.5; 1.5; 3", "1; 1.1; 1 / 3; 0; -1; (1, 2)"),
}  # fmt: skip

UNARY = "TENSOR.{0}(); TENSOR.clone().{0}_()"
BINARY = "TENSOR.{0}(OPERAND); TENSOR.clone().{0}_(OPERAND); torch.{0}(OPERAND, TENSOR)"
WINDOW = "COUNT«, COUNT»«, padding=PAD»«, ceil_mode=FLAG»"
EXACT = {
    "neg abs sign sgn frac floor ceil trunc round bitwise_not logical_not relu reciprocal zero": UNARY,
    "isnan isinf signbit isposinf isneginf t squeeze detach": "TENSOR.{0}().clone()",
    "add sub": BINARY,
    "mul div floor_divide remainder fmod copysign eq ne lt le gt ge maximum minimum fmax fmin clamp_min clamp_max": BINARY,
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift logical_and logical_or logical_xor": BINARY,
    "shifts": "TENSOR << OPERAND; TENSOR >> OPERAND; x.clone().__ilshift__(OPERAND); x.clone().__irshift__(OPERAND)",
    "rounded_div": "TENSOR.div(OPERAND, rounding_mode='floor'); TENSOR.div(OPERAND, rounding_mode='trunc')",
    "rsub": "torch.rsub(TENSOR, OPERAND)",
    "clamp": "TENSOR.clamp(NUMBER, NUMBER); TENSOR.clamp(OTHER, OTHER); TENSOR.clamp(max=OPERAND)",
    "nan_to_num": "TENSOR.nan_to_num(«NUMBER, »«posinf=NUMBER, »«neginf=NUMBER»)",
    "hardtanh threshold": "F.{0}(TENSOR, NUMBER, NUMBER)",
    "leaky_relu hardshrink softshrink": "F.{0}(TENSOR, NUMBER)",
    "prelu": "F.prelu(TENSOR, y[0, :, 0, 0])",
    "zeros ones empty": "x.new_{0}((COUNT, COUNT), dtype=DTYPE).zero_() + x.new_{0}(2).fill_(1)[0]; torch.{0}(COUNT, dtype=DTYPE).fill_(NUMBER) + x; torch.{0}_like(TENSOR, dtype=DTYPE).copy_(OTHER)",
    "empty_strided": "torch.empty_strided((COUNT,), (1,)).fill_(y[0, 0, 0, 0]); x.new_empty_strided((4,), (COUNT,)).copy_(y[0, 0, 0])",
    "full": "torch.full_like(TENSOR, NUMBER, dtype=DTYPE); x.new_full((COUNT,), NUMBER); torch.full((4,), NUMBER, dtype=DTYPE) * x",
    "ranges": "torch.arange(«NUMBER, »COUNT, dtype=DTYPE) + x[..., :1]; torch.linspace(NUMBER, NUMBER, COUNT) + x[..., :1]; torch.eye(COUNT, 4, dtype=DTYPE) + x[..., :1, :]",
    "to": "TENSOR.clamp(0, 100).nan_to_num().to(DTYPE); TENSOR.detach().view(DTYPE).clone(); torch.view_as_real(x.detach().cfloat()) * 2",
    "cat stack": "torch.{0}([TENSOR, OTHER«, torch.empty(0)»], DIM); torch.{0}([TENSOR], DIM)",
    "flip": "TENSOR.flip(DIMS)",
    "roll": "TENSOR.roll(INT«, DIM»); TENSOR.roll((INT, INT), (DIM, DIM))",
    "rot90": "TENSOR.rot90(INT, (DIM, DIM))",
    "repeat": "TENSOR.repeat(COUNT, 1, COUNT, COUNT«, COUNT»)",
    "pad": "F.pad(TENSOR, (PAD, PAD«, PAD, PAD»), value=NUMBER)",
    "circular": "F.pad(TENSOR, (abs(PAD), abs(PAD), 0, 1), 'circular')",
    "reflect replicate": "F.pad(x[0], (PAD, PAD), '{0}'); F.pad(TENSOR, (PAD, PAD, PAD, PAD«, 1, PAD»), '{0}')",
    "native_channel_shuffle": "F.{0}(x«.mT», 2«**2»)",  # PyTorch 2.6 crashes on groups that do not fit
    "pixel_shuffle pixel_unshuffle channel_shuffle": "F.{0}(TENSOR, abs(COUNT) or 1)",
    "im2col": "F.unfold(TENSOR, COUNT«, dilation=COUNT»«, padding=PAD»«, stride=COUNT»)",
    "tril triu diag_embed": "TENSOR.{0}(PAD); TENSOR.tril(INT).triu(INT)",
    "diagonal": "TENSOR.diagonal(INT, DIM, DIM).clone(); x.diagonal_scatter(y[..., 0, PAD:], PAD, 2, 3)",
    "slice": "TENSOR[..., INT:INT:COUNT].clone(); x.slice_scatter(y[:, INT:INT], 1, INT, INT); x.slice_scatter(y, DIM«, INT»)",
    "select": "TENSOR.select(DIM, INT).clone(); TENSOR.select_scatter(y[:, 0], DIM, INT)",
    "views": "TENSOR.view(COUNT, -1) * 1; TENSOR.mT.reshape(-1) * 1; TENSOR.unsqueeze(DIM).squeeze(DIMS) * 1; TENSOR[...] * 1; TENSOR.expand(COUNT, -1, 4, 4, 4) * 1; torch.ops.aten._reshape_alias(x, (8, 16), (16, 1)) * 1",
    "permute": "TENSOR.permute(DIM, 0, 3, DIM).clone(); TENSOR.transpose(DIM, DIM).clone(); TENSOR.unfold(DIM, COUNT, COUNT).clone()",
    "split unsafe_split": "[p * 1 for p in TENSOR.{0}(COUNT, DIM)]; [p * 1 for p in TENSOR.{0}_with_sizes([COUNT, COUNT], DIM)]; [p * 1 for p in TENSOR.unbind(DIM)]",
    "index_select": "TENSOR.index_select(DIM, LINE); F.embedding(INDEX, x[0, 0]«, padding_idx=INT»); TENSOR.take(INDEX); F.one_hot(INDEX, COUNT)",
    "gather": "TENSOR.gather(DIM, INDEX); TENSOR.scatter(DIM, INDEX, NUMBER); TENSOR.scatter(1, INDEX[:, :1], OTHER)",
    "index": "TENSOR[«:, »INDEX]; TENSOR[LINE, :, LINE]; torch.ops.aten._unsafe_index(x, [i]); TENSOR.index_put((MASK,), y[0, 0, 0, 0]); TENSOR.index_put((LINE,), y[0])",
    "index_fill": "TENSOR.index_fill(DIM, LINE, OPERAND); TENSOR.index_copy(DIM, LINE[:1], y[:, :1])",
    "where": "torch.where(MASK, TENSOR, OPERAND); torch.where(MASK, NUMBER, OPERAND); TENSOR.masked_fill(MASK, OPERAND)",
    "amax amin any all count_nonzero": "TENSOR.{0}(«DIMS»)",
    "max min argmax argmin": "TENSOR.{0}(«DIM, FLAG»); TENSOR.detach().aminmax(«dim=DIM»)",
    "max_pool2d max_pool3d": "F.{0}(TENSOR, " + WINDOW + "«, dilation=COUNT»); F.adaptive_{0}(TENSOR, COUNT)",
    "nearest nearest-exact": "F.interpolate(TENSOR, SIZE, mode='{0}'); F.interpolate(x«[None]»«[0]», scale_factor=SCALE, mode='{0}')",
}  # fmt: skip
# `nan_to_num` follows a call in which rounding, or the order of the terms, decides between NaN and an infinity.
ROUNDED = {
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tanh erf atan sigmoid deg2rad rad2deg": UNARY,
    "pow atan2 hypot": BINARY,
    "logit": "TENSOR.logit(«NUMBER»); TENSOR.logit(1e-6)",
    "round": "TENSOR.round(decimals=INT); TENSOR.round(decimals=int(NUMBER))",
    "add sub rsub": "torch.{0}(TENSOR, OPERAND, alpha=COUNT); torch.{0}(i, i, alpha=NUMBER)",
    "lerp": "TENSOR.lerp(y, OPERAND)",
    "addcmul addcdiv": "TENSOR.{0}(OTHER, OTHER«, value=NUMBER»)",
    "silu mish logsigmoid hardsigmoid hardswish selu gelu glu": "F.{0}(TENSOR)",
    "tanh_gelu": "F.gelu(TENSOR, approximate='tanh')",
    "elu celu": "F.{0}(TENSOR, NUMBER)",
    "softplus": "F.softplus(TENSOR«, NUMBER»«, threshold=NUMBER»)",
    "cumsum cumprod": "TENSOR.{0}(DIM«, dtype=DTYPE»)",
    "sum nansum mean": "TENSOR.{0}(«DIMS, »«dtype=DTYPE»)",
    "var std": "torch.{0}(TENSOR«, DIMS»«, correction=NUMBER»)",
    "var_mean std_mean": "[p.nan_to_num(0, 0, 0) for p in torch.{0}(TENSOR«, DIMS»«, correction=NUMBER»)]",
    "norm": "torch.linalg.vector_norm(TENSOR«, NUMBER»«, dim=DIMS»«, dtype=DTYPE»)",
    "softmax log_softmax logsumexp": "TENSOR.{0}(DIMS)",
    "smooth_l1_loss": "F.smooth_l1_loss(TENSOR, OTHER«, reduction='none'»«, beta=0.5»)",
    "cross_entropy": "F.binary_cross_entropy_with_logits(TENSOR, OTHER«, reduction='none'»)",
    "mse_loss": "F.mse_loss(TENSOR, OTHER«, reduction='none'»); F.mse_loss(TENSOR, OTHER, reduction='sum')",
    "norms": "F.layer_norm(TENSOR, (4,)«, y[0, 0, 0]»«, eps=NUMBER»); F.group_norm(TENSOR, abs(COUNT) or 1«, eps=NUMBER»); F.batch_norm(TENSOR, *y.detach()[0, 0, :2].abs()«, y[1, 0, 0]»«, eps=NUMBER»)",
    "scatter_add": "TENSOR.scatter_add(DIM, INDEX, OTHER); TENSOR.index_add(DIM, LINE, y[:, :2]«, alpha=NUMBER»)",
    "col2im": "F.fold(x.flatten(2), (5, 5), 2«, padding=PAD»«, stride=COUNT»); F.fold(x.flatten(2), 4, 1)",
    "avg_pool2d avg_pool3d": "F.{0}(TENSOR, " + WINDOW + "«, count_include_pad=FLAG»«, divisor_override=INT»); F.adaptive_{0}(TENSOR, COUNT)",
    "convolution": "F.conv2d(TENSOR, y[0, :, None, :2, :3]«, y[1, 0, 0]»«, stride=COUNT»«, padding=PAD»«, dilation=COUNT», groups=4).nan_to_num(0, 0, 0)",
    "grid_sample": "F.grid_sample(x, y[..., :2].nan_to_num(0, 0, 0).detach(), align_corners=FLAG).nan_to_num(0, 0, 0); F.grid_sample(x[:, None], y[:, None, ..., :3].nan_to_num(0, 0, 0).detach(), align_corners=FLAG).nan_to_num(0, 0, 0)",
    "affine_grid": "F.affine_grid(y[:, 0, :2, :3], (2, 1, COUNT, COUNT), align_corners=FLAG).nan_to_num(0, 0, 0)",
    "lanczos": "F.interpolate(TENSOR, SIZE, mode='lanczos', antialias=True).nan_to_num(0, 0, 0)",
    "bilinear bicubic": "F.interpolate(TENSOR, SIZE, mode='{0}', align_corners=FLAG, antialias=FLAG); F.interpolate(x, scale_factor=SCALE, mode='{0}', antialias=FLAG).nan_to_num(0, 0, 0)",
    "linear": "F.interpolate(x[0], COUNT, mode='linear', align_corners=FLAG); F.interpolate(x[None], (COUNT, *SIZE), mode='trilinear')",
}  # fmt: skip
TEMPLATES = [
    (name, [call.strip() for call in calls.replace("{0}", name).split(";")], rounds)
    for rounds, group in enumerate((EXACT, ROUNDED))
    for names, calls in group.items()
    for name in names.split()
]
DTYPES = (*[torch.float32] * 3, torch.float16, torch.float64, torch.uint8, torch.int64, torch.int8, torch.bool)


def _function(source):
    return eval(f"lambda x, y, i, m: {source}", {"torch": torch, "F": F, "nan": torch.nan, "inf": torch.inf})


def _arguments(dtypes, is_extreme, needs_gradient, seed):
    generator = torch.Generator().manual_seed(seed)

    def drawn(values, dtype):
        return torch.tensor(values, dtype=dtype)[torch.randint(len(values), (2, 4, 4, 4), generator=generator)]

    def sample(dtype):
        if dtype.is_floating_point:
            values = [0, 1, -1, 0.5, -0.25, 2, 1.5, -2.75] * 6 + [torch.nan, torch.inf, -torch.inf, -0.0] * is_extreme
            return drawn(values, dtype).requires_grad_(needs_gradient)
        # The least int64 over -1 kills the process in PyTorch.
        limits = [torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max] if is_extreme and dtype != torch.bool else []
        return drawn([0, 1, 2, 3, 7, *limits], dtype)

    return *map(sample, dtypes), drawn([0, 1], torch.int64), drawn([False, True], torch.bool)


def _is_regular(source, arguments):
    """Gradients are compared only where they, and the results, are finite in PyTorch."""
    seen = torch_differential.observe(_function(source), None, arguments, 0, layouts=False)
    parts = differential.leaves([seen.get("result"), seen["gradients"]], "")
    return all(part.isfinite().all() for _, part in parts if isinstance(part, torch.Tensor))


def check(calls, rounds, rng):
    source, first, is_extreme = spelled(rng.choice(calls), POOLS, rng), rng.choice(DTYPES), rng.random() > 0.5
    first = torch.bfloat16 if first == torch.float16 and not rounds and rng.random() > 0.5 else first
    dtypes = first, rng.choice([first, first, rng.choice(DTYPES)])
    fuse, seed = functools.partial(rs.fuse, semantics="torch"), rng.randrange(1000)
    with warnings.catch_warnings(action="ignore"), rs.config(backend="numpy"):
        needs_gradient = (
            first.is_floating_point and not is_extreme and _is_regular(source, _arguments(dtypes, False, True, seed))
        )
        arguments = functools.partial(_arguments, dtypes, is_extreme, needs_gradient)
        try:
            torch_differential.compare(
                fuse, lambda: _function(source), arguments, [seed], rounds=rounds, zero_signs=False
            )
        except Exception as error:
            error.add_note(f"{source} with {dtypes}, {is_extreme=}, {needs_gradient=}, {seed=}")
            raise
    return True


@pytest.mark.parametrize(("calls", "rounds"), [pytest.param(*rest, id=name) for name, *rest in TEMPLATES])
def test_a_rule_agrees_with_pytorch(calls, rounds, scale):
    @settings(max_examples=3 * scale)
    @given(st.integers())
    def run(seed):
        check(calls, rounds, random.Random(f"{calls[0]} {seed}"))

    run()


def test_the_calls_reach_every_rule():
    reached = {table.rule_of("one_hot")}  # which is recorded whole, above the dispatcher

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            reached.add(table.rule_of(operator.__name__))
            return operator(*args, **kwargs or {})

    rng = random.Random(0)
    for arguments in (_arguments([dtype] * 2, False, False, 0) for dtype in (torch.float32, torch.int64)):
        for call in [call for _, calls, _ in TEMPLATES for call in calls] * 8:
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception), Noting():
                _function(spelled(call, POOLS, rng))(*arguments)
    names = [name for name, rule in table._RULES.items() if rule not in reached]
    assert [name for name in names if hasattr(torch.ops.aten, name.partition(".")[0])] == []
