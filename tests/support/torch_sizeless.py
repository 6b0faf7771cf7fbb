"""`sizeless` for PyTorch code: `python -m tests.support.torch_sizeless --programs 1000`.

Strides, aliasing and errors must be eager PyTorch's too, at every size.
"""

import random
import warnings

import numpy as np
import torch

from tests.support import programs, sizeless, torch_programs

STEPS = (
    "x.movedim(0, -1)", "x.transpose({axis}, 1)", "x.flip({axis})", "x[k:]", "x[..., :-1:2]", "x[..., k : k + 5]",
    "x[len(x) // 3 :]", "x[..., j - 2 :]", "x[k % len(x)][None]", "x[..., k, None]", "x.narrow({axis}, k, j)",
    "x[: int(len(x) * f) + 1]", "x[..., : max(1, min(j, x.size(-1) // 2))]", "x.squeeze().unsqueeze({axis})",
    "x.reshape(-1, x.shape[-1])", "x.reshape(x.shape[::-1])", "x.view(len(x), -1)", "x.flatten(1)", "x.contiguous()",
    "x[: len(x) // 2 * 2].reshape(-1, 2, x.shape[-1])", "x.unflatten(-1, (2, -1))", "x.chunk(2, {axis})[-1]",
    "x.split([1, x.size(-1) - 1], -1)[1]", "x.unbind(0)[-1][None]", "x.unfold({axis}, 2, 2).amax(-1)",
    "x[..., :1].expand(x.shape) + 1", "x.expand(2, *x.shape).clone()", "x.clone()", "x.to({dtype})",
    "x[None].contiguous(memory_format=torch.channels_last)", "x[None].to({dtype}, memory_format=torch.channels_last)",
    "F.pad(x, (k, j), value=7)", "F.pad(x, (k - 2, -1, 1, j - 3))", "F.pad(x, (0, -x.shape[-1] % 4), {mode})",
    "F.pad(x, (k, 1, 0, j), {mode})", "x.roll(k - j, {axis})", "x.roll(3)", "torch.cat([x, x.flip(0)], {axis})",
    "torch.cat([x, x[:2, :3]], {axis})", "torch.stack([x, -x], {axis})", "x.repeat(2, *[1] * x.ndim)", "x.tril(k - 2)",
    "x.repeat_interleave(2, {axis})", "x.diff(dim={axis})", "x.amax({axis}, keepdim=True)", "x.min({axis}).values",
    "x.argmax({axis}, keepdim=True)", "x - x.min()", "(x > 3).sum({axis}, keepdim=True) + x", "(x > 8).any({axis})",
    "torch.where(x > k, x, x * 2)", "x * k", "x + x.mT", "x + x[0]", "x[:, :1] * x[:1]", "x.mT.contiguous().mT + x",
    "x + torch.arange(x.shape[-1])", "x + torch.ones(x.shape)", "torch.zeros_like(x) + x.numel() % 3",
    "x if x.shape[0] > x.shape[-1] else x.flip(0)", "x + 1 if x.is_contiguous() else x - 1", "x.clone().clamp_(k, 5)",
    "f * x + (1 - f) * x.flip(0)", "(x / f).clamp(max=j * f)", "f - x / len(x)", "x // k", "x.float().add(x, alpha=j)",
    "x.clone().fill_(k * 70)", "x.half() * f",
    "onto_canvas(x, k)", "erased(x, k, j)", "F.max_pool2d(x.float(), 2)", "F.avg_pool2d((x > 0).float(), 2, 1, 1)",
    "F.pixel_unshuffle(x, 2)", "x.sort({axis}).values", "x[[0, -1]]", "x.cumsum({axis}, dtype=torch.int64)",
    "F.interpolate(x[None].to(torch.uint8), (9, k + 4), mode={method}, antialias=True)[0]",
    "F.interpolate(x[None].to(torch.uint8), scale_factor=1.5, mode={method})[0]",
    "F.interpolate(x[None].float(), scale_factor=2)[0]",
)  # fmt: skip
LAYOUTS = ("x", "x", "x.movedim(0, -1).contiguous().movedim(-1, 0)", "x.repeat_interleave(2, -1)[..., ::2]", "x[:, 1:]")


def onto_canvas(x, k):
    canvas = x.new_full((len(x) + 3, *x.shape[1:]), 5)
    canvas[k % 4 : k % 4 + len(x)] = x
    return canvas


def erased(x, k, j):
    x = x.clone()
    x[k : k + 3, ..., j:] = 0
    return x


NAMES = {"torch": torch, "F": torch.nn.functional, "onto_canvas": onto_canvas, "erased": erased}


def random_source(rng):
    def step():
        return rng.choice(STEPS).format(
            axis=rng.choice([0, -1, -2]),
            mode=repr(rng.choice(["constant", "replicate", "reflect", "circular"])),
            dtype=rng.choice(["torch.float32", "torch.int16", "torch.float64"]),
            method=repr(rng.choice(["bilinear", "bicubic"])),
        )

    body = "".join(f"    x = {step()}\n" for _ in range(rng.randint(1, 4)))
    return f"arguments = None\ndef program(x, k, j, f):\n{body}    return x, x.shape, x.numel() + k\n"


def maker_of_arguments(rng):
    dtype, layout = rng.choice(["uint8", "int16", "float32"]), rng.choice(LAYOUTS)
    spreads = [rng.choice([(3, 3), (1, 6), (2, 6), (8, 14), (30, 60)]) for _ in range(rng.choice([2, 3, 3]))]
    has_fixed_numbers = rng.random() < 0.5

    def arguments(seed):
        draw = random.Random(seed)
        x = torch_programs.sample(np.random.default_rng(seed), [draw.randint(*spread) for spread in spreads], dtype)
        numbers = (1, 3, 0.6) if has_fixed_numbers else (draw.randint(0, 4), draw.randint(1, 6), draw.uniform(0.3, 1.5))
        return eval(layout, {"x": x.abs()}), *numbers

    return arguments


def check_program(seed, describe=False, new_sizes=True):
    rng = random.Random(seed)
    program, arguments = programs.Program(random_source(rng)), maker_of_arguments(rng)
    function, _ = program.load(NAMES)
    calls = range(seed, seed + sizeless.CALLS) if new_sizes else [seed] * sizeless.CALLS
    with warnings.catch_warnings(action="ignore"):
        return torch_programs.compare_with_eager(seed, program, function, arguments, calls, describe)


if __name__ == "__main__":
    programs.run_many(check_program, __doc__)
