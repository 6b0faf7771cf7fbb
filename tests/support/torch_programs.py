"""Random whole PyTorch programs against eager: `python -m tests.support.torch_programs --programs 10000`."""

import functools
import random
import warnings
from typing import ClassVar

import numpy as np
import torch

import restride as rs
from tests.support import differential, programs, torch_differential


def sample(generator, shape, dtype):
    return torch.from_numpy(programs.sample(generator, shape, dtype))


def leaf(tensor):
    """No view, since PyTorch loses the gradient of a leaf that is one after a write."""
    return tensor.detach().requires_grad_(tensor.is_floating_point())


class Doubling(torch.autograd.Function):
    """Its gradient is not the true one."""

    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class TorchWriter(programs.Writer):
    NAMES: ClassVar = {
        "np": np,
        "torch": torch,
        "F": torch.nn.functional,
        "sample": sample,
        "grown": programs.grown,
        "leaf": leaf,
        "Doubling": Doubling,
    }
    LAYOUTS = (
        "{}", "{}", "leaf({})", "leaf({})", "{}.transpose(0, -1).contiguous().transpose(0, -1)",
        "leaf({}.transpose(0, -1).contiguous().transpose(0, -1))", "{}.repeat_interleave(2, -1)[..., ::2]",
    )  # fmt: skip
    ALIASES = ("{}", "{}.transpose(0, -1)", "{}[1:]", "{}[..., ::2]")
    VIEWS = (
        "{x}", "{x}[{index}]", "{x}[{index}]", "{x}.permute({order})", "{x}.transpose({axis}, {axis})",
        "{x}.movedim({axis}, 0)", "{x}.unsqueeze({axis})", "{x}.squeeze()", "{x}.chunk(2, {axis})[-1]",
        "{x}.unbind({axis})[0]", "{x}.narrow({axis}, 1, 2)", "{x}.diagonal()", "{x}.expand(2, *{x}.shape)",
        "{x}.unfold({axis}, 2, 2)", "{x}.unfold({axis}, 2, 1)", "{x}.view({reshaped})", "{x}.detach()",
        "{x}.view({x}.dtype)", "{x}.as_subclass(torch.Tensor)", "{x}.split(1, {axis})[0]",
        "{x}.data", "{x}.mT", "torch.no_grad()(lambda x: x[1:])({x})", "torch.from_numpy({x}.detach().numpy())",
        # Whether these copy depends on strides or dtype.
        "{x}.reshape({reshaped})", "{x}.reshape({reshaped})", "{x}.flatten()", "{x}.contiguous()", "{x}.to({dtype})",
        "{x}.float()", "{x}[None].contiguous(memory_format=torch.channels_last)",
    )  # fmt: skip
    ALLOCATIONS = (
        "torch.zeros({shape}, dtype={dtype})", "torch.full({shape}, {scalar})", "torch.zeros_like({x})",
        "torch.ones_like({x}, dtype={dtype})", "{x}.new_zeros({shape})", "{x}.clone()", "{x}.clone()",
        "torch.arange({x}.numel()).view({x}.size())",
    )  # fmt: skip
    COMPUTATIONS = (
        "{x} {arithmetic} {operand}", "{x} {arithmetic} {operand}", "{scalar} {arithmetic} {x}", "{x} / 4", "-{x}",
        "{x}.abs()", "{whole} // 3", "{whole} % -3", "{whole} & {operand}", "~{whole}", "{mask}", "F.relu({x})",
        "torch.where({mask}, {x}, {operand})", "{x}.masked_fill({mask}, {scalar})", "torch.{ufunc}({x}, {peer})",
        "{x}.clamp(1, 5)", "{x}.floor()", "{x}.round()", "{x}.sign()", "torch.cat([{x}, {peer}], {axis})",
        "torch.stack([{x}, {peer}], {axis})", "F.pad({x}, (1, 2))", "F.pad({x}, (1, -1), value=2)",
        "F.pad({x}, (1, 1), {pad_mode})", "{x}.roll({scalar_int}, {axis})", "{x}.flip({axis})",
        "{x}.repeat(2, *[1] * {x}.dim())", "{x}.repeat_interleave(2, {axis})", "{x}.tril()", "{x}[{fancy}]",
        "{x}.index_select({axis}, torch.tensor([1, 0, 1]))", "{x}.gather(-1, {x}.argmax(-1, keepdim=True))",
        "F.one_hot({x}.long() % 3, 3)", "F.max_pool2d({x}, 2)", "F.pixel_unshuffle({x}, 2)", "F.unfold({x}, 2)",
        "torch.slice_scatter({x}, {x}[-1:], 0, 0, 1)", "{x}.{reduction}({axis})", "{x}.{reduction}()",
        "{x}.max({axis}).values", "{x} - {x}.amax({axis}, keepdim=True)", "{x}.clamp(0, 9).round().sum({axis})",
        "{whole}.sum({axis})", "torch._foreach_mul([{x}, {peer}], 2)[-1]", "torch.no_grad()(lambda x: x * 2)({x})",
        "torch.from_numpy({x}.detach().numpy() * 2)", "Doubling.apply({x})",
    )  # fmt: skip
    BREAKS = (
        "{x}.sort(dim={axis}, stable=True).values", "{whole} @ {whole}.mT", "{whole}.cumsum({axis})", "{x}.nonzero()",
        "{x}.clamp(0, 9).round() @ {x}.clamp(0, 9).round().mT", "{x}[{mask}]", "{x} + {x}.argmax().item()",
        "{x} + torch.randint(3, {x}.shape)",
    )  # fmt: skip
    # PyTorch leaves a write undefined when its source partly overlaps it, so sources that may are copied first.
    WRITES = (
        "{x}[{index}] = {scalar}", "{x}[{region}] = {filling}.clone()", "{x}[{region}] = {filling} * 2",
        "{x}[{region}] {arithmetic}= {filling}.clone()", "{x} {arithmetic}= {scalar}", "{x}.copy_({peer}.flip(0))",
        "{x}[1:] = {x}[:-1].clone()", "{x}[{mask}] = {scalar}", "{x}.masked_fill_({mask}, {scalar})",
        "{x}[{fancy}] = {scalar}", "{x}.add_({peer}.clone())", "{x}.mul_({scalar})", "{x}.clamp_(1, 5)", "{x}.relu_()",
        "{x}.zero_()", "{x}.fill_({scalar})", "torch.{ufunc}({x}, {peer}.clone(), out={x})",
        "for i in range(min(len({x}), 3)):\n    {x}[i] += i",
        "{new} = torch.empty_like({x})\n{new}[:1] = {scalar}\n{new}[1:] = {x}[:-1]",
        "{new} = torch.empty({x}.shape, dtype={dtype})\n{new}[...] = {x}\n{x}.add_(1)",
        "with torch.no_grad():\n    {x}.mul_(2)", "{x}.detach().add_(1)", "{x}.data.mul_(2)",
        "{x}.detach().numpy()[...] *= 2", "torch._foreach_add_([{x}], 1)",
    )  # fmt: skip
    BREAKING_WRITES = (
        "{whole}.cumsum_({axis})", "{x}.retain_grad()",
        # PyTorch crashes on a hook for a view whose `grad_fn` is out of date.
        "(lambda x: [x.grad_fn, x.register_hook(lambda g: g if g is None else g * 2)])({x})",
        "{x}.requires_grad_()", "{x}.detach_()", "{x}.unsqueeze_(0)",
    )  # fmt: skip
    CONDITIONS = ("{x}.flatten()[0] > 0", "{x}.argmax() % 2", "({x}.flatten()[:2] > 1).any()")

    def _replay(self):
        torch.manual_seed(0)  # a draw may decide a branch, and so a shape
        super()._replay()

    def is_array(self, value):
        return isinstance(value, torch.Tensor)

    def allows(self, table):
        """A write into a tensor whose cells share memory is undefined too."""
        if table not in (self.WRITES, self.BREAKING_WRITES):
            return True
        reach = 0
        for stride, extent in sorted(zip(self.value.stride(), self.value.shape)):
            if extent > 1 and stride <= reach:
                return False
            reach += stride * (extent - 1)
        return True

    def spell_dtype(self, name):
        return f"torch.{name}"

    def ufunc(self):
        return self.rng.choice(["add", "sub", "mul", "maximum", "minimum"])

    def reduction(self):
        return self.rng.choice(["amax", "amin", "argmax", "argmin", "any", "all"])

    def pad_mode(self):
        return repr(self.rng.choice(["replicate", "reflect", "circular"]))

    def step(self):
        return self.rng.choice([2, 3])


class GradientWriter(TorchWriter):
    """Every argument needs a gradient, and many views and intermediates are still alive at a flush."""

    DTYPES, RESULTS = ("float32", "float64"), 5
    LAYOUTS = tuple([layout for layout in TorchWriter.LAYOUTS if layout.startswith("leaf")])
    ALLOCATIONS = (
        "({x} * 2).chunk(2, {axis})[-1]", "({x} + 1).unbind({axis})[-1]", "(-{x}).mT.split(2, {axis})[-1][..., 1:]",
        "torch.mul(*({x} - 1).chunk(2, {axis}))", "{x}.tensor_split(3, {axis})[1]", "{x}.chunk(3, {axis})[1]",
        "torch.broadcast_tensors({x} * 2, {peer} + 1)[1]", "({x} * 3)[{index}]", "({x} / 2).permute({order})",
    )  # fmt: skip
    VIEWS = (*[view for view in TorchWriter.VIEWS if "data" not in view and "numpy" not in view], *ALLOCATIONS)
    WRITES = tuple([write for write in TorchWriter.WRITES if "data" not in write and "numpy" not in write])


class Marked(torch.Tensor):
    """It passes its type on to results, by the `__torch_function__` that it inherits."""


def _as_subclass(arguments, seed):
    first, *rest = arguments(seed)
    return first.detach().as_subclass(Marked).requires_grad_(first.requires_grad), *rest


def _is_refused_by_autograd(function, arguments, calls):
    """PyTorch cannot describe some views after a write, and takes some tensors of a subclass for leaves."""
    try:
        seen = [torch_differential.observe(function, None, arguments(seed), seed, True, True) for seed in calls]
    except RuntimeError as error:
        return "view" in str(error)
    return any(
        "a leaf Variable" in str(each.get("error")) and isinstance(each["arguments"][0], Marked) for each in seen
    )


def compare_with_eager(seed, program, function, arguments, calls, describe):
    """A failure shows the seed and the source. With `describe`, also says how the function fuses."""
    if seed % 4 == 3:
        arguments = functools.partial(_as_subclass, arguments)
    if _is_refused_by_autograd(function, arguments, calls):
        return differential.Fusion("refused", "by autograd")
    try:
        torch_differential.compare(
            rs.fuse, lambda: function, arguments, calls, zero_signs=False, relations=seed % 3 > 0
        )
    except Exception as error:
        error.add_note(f"# seed {seed}\n{program.source}")
        raise
    return differential.how_it_fuses(function, arguments(0), {}) if describe else None


def check_program(seed, describe=False, new_sizes=False):
    with warnings.catch_warnings(action="ignore"):
        program = (GradientWriter if seed % 5 < 2 else TorchWriter)(random.Random(seed)).write()
        function, arguments = program.load(TorchWriter.NAMES)
        return compare_with_eager(seed, program, function, arguments, programs.calls(new_sizes), describe)


if __name__ == "__main__":
    programs.run_many(check_program, __doc__)
