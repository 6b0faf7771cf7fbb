"""Unchanged PyTorch functions under `fuse`, beside eager PyTorch and Inductor: `python -m benchmarks.pytorch`."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import restride as rs
from benchmarks import race

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def shift_and_partition(x):
    batch, height, width, channels = x.shape
    x = torch.roll(x, (-3, -3), (1, 2)).view(batch, height // 7, 7, width // 7, 7, channels)
    return x.permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, 49, channels)


def merge_and_unshift(windows):
    channels = windows.size(-1)
    x = windows.view(-1, 8, 8, 7, 7, channels).permute(0, 1, 3, 2, 4, 5).contiguous()
    return torch.roll(x.view(-1, 56, 56, channels), (3, 3), (1, 2))


def patch_merging(x):
    return torch.cat([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)


def rotary(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def repeat_heads(x):
    batch, heads, length, width = x.size()
    return x.unsqueeze(2).expand(batch, heads, 4, length, width).reshape(batch, heads * 4, length, width)


def focus(x):
    return torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1)


def normalise(images):
    return (images.permute(0, 3, 1, 2).float() / 255 - MEAN) / STD


def vision_patches(frames):
    """Patches of 2 frames by 14 by 14 pixels, ordered so that each 2x2 group of them is adjacent."""
    count, channels, height, width = frames.shape
    x = frames.view(count // 2, 2, channels, height // 28, 2, 14, width // 28, 2, 14)
    return x.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, channels * 2 * 14 * 14)


def mixup(x):
    return x.roll(1, 0).mul_(0.3).add_(x.mul(0.7))


JOBS = {
    "swin_partition": (shift_and_partition, lambda n: [torch.randn(2 * n, 56, 56, 96)]),
    "swin_reverse": (merge_and_unshift, lambda n: [torch.randn(2 * n * 64, 49, 96)]),
    "patch_merging": (patch_merging, lambda n: [torch.randn(2 * n, 56, 56, 96)]),
    "rotary": (rotary, lambda n: [torch.randn(n, 8, 512, 128), torch.randn(512, 128), torch.randn(512, 128)]),
    "repeat_heads": (repeat_heads, lambda n: [torch.randn(n, 4, 512, 128)]),
    "focus": (focus, lambda n: [torch.randn(n, 3, 480, 480)]),
    "normalise": (normalise, lambda n: [torch.randint(256, (4 * n, 224, 224, 3), dtype=torch.uint8)]),
    "vision_patches": (vision_patches, lambda n: [torch.randn(2 * n, 3, 336, 336)]),
    "mixup": (mixup, lambda n: [torch.randn(4 * n, 3, 224, 224)]),
}
"""Each function, and its arguments for a batch size."""

COMPILERS = {"restride": rs.fuse, "Inductor": functools.partial(torch.compile, dynamic=False)}


def with_backward(function, arguments, gradient):
    return torch.autograd.grad(function(*arguments), arguments[0], gradient)


def measure(function, arguments, backward, peers, rounds):
    """Each peer's time as a multiple of ours, and ours in seconds."""
    torch.compiler.reset()
    functions = {"eager": function} | {name: COMPILERS[name](function) for name in COMPILERS if name in peers}
    functions["restride"] = rs.fuse(function)
    arguments[0].requires_grad_(backward)
    gradient = torch.randn_like(function(*arguments).float())
    calls = {
        name: functools.partial(with_backward, version, arguments, gradient)
        if backward
        else functools.partial(version, *arguments)
        for name, version in functions.items()
    }
    race.warm_up(calls["restride"])
    for call in calls.values():
        torch.testing.assert_close(call(), calls["eager"]())
    ours = calls.pop("restride")
    return race.race(calls, ours, rounds)


def first_call_seconds(name, compiler, batch):
    """Measured in a new process with an empty Inductor cache, after the imports of torch and restride."""
    with tempfile.TemporaryDirectory() as cache:
        code = f"from benchmarks.pytorch import print_first_call; print_first_call({name!r}, {compiler!r}, {batch})"
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def print_first_call(name, compiler, batch):
    function, make_arguments = JOBS[name]
    arguments = make_arguments(batch)
    start = time.perf_counter()
    COMPILERS[compiler](function)(*arguments)
    print(time.perf_counter() - start)


def report_steady(options, backward):
    print("\nForward and backward:\n" if backward else "\nForward:\n")
    race.print_row("job", "restride, ms", *(f"{peer} / restride" for peer in options.peers), header=True)
    rows = []
    for name in options.only:
        function, make_arguments = JOBS[name]
        arguments = make_arguments(options.batch)
        if arguments[0].is_floating_point() or not backward:
            ratios, seconds = measure(function, arguments, backward, options.peers, options.rounds)
            rows.append([ratios[peer] for peer in options.peers])
            race.print_row(name, seconds * 1e3, *rows[-1])
    race.print_row("geometric mean", "", *map(statistics.geometric_mean, zip(*rows)))


def report_first_calls(options):
    print("\nThe first call in a process:\n")
    race.print_row("job", "restride, s", "Inductor, s", "Inductor / restride", header=True)
    for name in options.only:
        ours, theirs = (first_call_seconds(name, compiler, options.batch) for compiler in COMPILERS)
        race.print_row(name, ours, theirs, theirs / ours)


def main():
    parts = ["forward", "backward", "first"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", nargs="+", choices=["eager", "Inductor"], default=["eager", "Inductor"])
    parser.add_argument("--batch", type=int, default=8, help="scales every job; at 8 most results are about 20 MB")
    parser.add_argument("--rounds", type=int, default=5)
    options = race.parse_options(parser)
    for part in options.parts:
        if part == "first":
            report_first_calls(options)
        else:
            report_steady(options, backward=part == "backward")


if __name__ == "__main__":
    main()
