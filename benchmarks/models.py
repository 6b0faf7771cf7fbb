"""Whole PyTorch jobs from public libraries, beside eager PyTorch and Inductor: `python -m benchmarks.models`."""

import argparse
import functools
import importlib

import torch

import restride as rs
from benchmarks import race
from tests.support.vision import import_torchvision

import_torchvision()
torchvision, transformers, losses = map(importlib.import_module, ("torchvision", "transformers", "monai.losses"))

SHAPES = [(768, 768)] * 8 + [(3072, 768), (768, 3072)] * 2 + [(768,)] * 12
"""The parameters of two layers of a transformer."""


def convnext():
    model = transformers.ConvNextV2Model(
        transformers.ConvNextV2Config(depths=[2, 2, 4, 2], hidden_sizes=[64, 128, 256, 512])
    )
    model.eval().requires_grad_(False)
    return lambda images: model(images).last_hidden_state, (torch.randn(8, 3, 224, 224),)


def swin():
    model = torchvision.models.swin_t().eval().requires_grad_(False)
    return model, (torch.randn(2, 3, 224, 224),)


def small_llama():
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4
    )
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def llama():
    model = small_llama()
    return lambda tokens: model(tokens).logits, (torch.randint(2000, (2, 256)),)


def generate():
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return functools.partial(small_llama().generate, **options), (torch.randint(1, 2000, (1, 32)),)


def adamw(**options):
    parameters = [torch.randn(shape, requires_grad=True) for shape in SHAPES]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return torch.optim.AdamW(parameters, **options).step, ()


def ema():
    averages, parameters = ([torch.randn(shape) for shape in SHAPES] for _ in range(2))

    @torch.no_grad()
    def update(averages, parameters):
        for average, parameter in zip(averages, parameters):
            average.copy_(0.999 * average + (1 - 0.999) * parameter)

    return update, (averages, parameters)


def dice():
    logits, labels = torch.randn(2, 4, 64, 96, 96, requires_grad=True), torch.rand(2, 4, 64, 96, 96).round()
    return losses.DiceLoss(sigmoid=True), (logits, labels)


def focal():
    logits, labels = torch.randn(40000, 91, requires_grad=True), torch.rand(40000, 91).round()
    return functools.partial(torchvision.ops.sigmoid_focal_loss, reduction="sum"), (logits, labels)


def image_processor():
    processor = transformers.Qwen2VLImageProcessor()
    images = [torch.randint(256, (3, 672, 896), dtype=torch.uint8) for _ in range(4)]
    return lambda images: processor(images, return_tensors="pt")["pixel_values"], (images,)


JOBS = {
    "ConvNeXtV2": convnext,
    "AdamW step": adamw,
    "EMA update": ema,
    "Dice loss, with backward": dice,
    "focal loss, with backward": focal,
    "Qwen2-VL image processor": image_processor,
    "Swin": swin,
    "Llama": llama,
    "generate": generate,
}
COMPILERS = {
    "Inductor": functools.partial(torch.compile, dynamic=False),
    "our backend": functools.partial(torch.compile, backend="restride", dynamic=False),
}


def version(name, wrap, job=None):
    """A call of the job on state of its own."""
    torch.manual_seed(0)
    function, arguments = (job or JOBS[name])()
    function = wrap(function)
    if "backward" in name:
        return lambda: torch.autograd.grad(function(*arguments), arguments[0])
    return functools.partial(function, *arguments)


def measure(name, peers, rounds, warm_seconds):
    """The eager time, and the gain over it of `fuse` and of each peer."""
    calls = {"fuse": version(name, rs.fuse)} | {peer: version(name, COMPILERS[peer]) for peer in peers}
    if JOBS[name] is adamw:
        calls["fused=True"] = version(name, lambda step: step, functools.partial(adamw, fused=True))
    eager = version(name, lambda function: function)
    for call in calls.values():
        race.warm_up(call, warm_seconds)
        torch.testing.assert_close(call(), eager(), rtol=1e-3, atol=1e-3)
    ratios, seconds = race.race(calls, eager, rounds)
    return seconds, {peer: 1 / ratio for peer, ratio in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(JOBS), help="the beginnings of names")
    parser.add_argument("--peers", nargs="*", choices=COMPILERS, default=[])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm-seconds", type=float, default=5)
    options = race.parse_options(parser)
    race.print_row("job", "eager, ms", "gain", "peers' gains", header=True)
    for name in [name for name in JOBS if name.startswith(tuple(options.only))]:
        seconds, gains = measure(name, options.peers, options.rounds, options.warm_seconds)
        race.print_row(name, seconds * 1e3, gains.pop("fuse"), ", ".join(f"{a} {b:.2f}" for a, b in gains.items()))


if __name__ == "__main__":
    main()
