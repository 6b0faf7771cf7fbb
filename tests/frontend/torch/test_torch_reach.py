"""Code that is more than arithmetic on plain tensors, and fuses all the same."""

import copy
import importlib.util

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import restride as rs
from tests.support import torch_differential, vision

CALLS = 3


def sample(seed, *shape, grad=False):
    values = torch.randint(-4, 5, shape or (3, 4, 6), generator=torch.Generator().manual_seed(seed)) / 2
    return values.requires_grad_(grad)


def library(name):
    if importlib.util.find_spec("torchvision"):
        vision.import_torchvision()
    return pytest.importorskip(name)


def fuses(function, way, arguments=lambda seed: [sample(seed)], *, breaks=0, passes=None, **options):
    """It agrees with the plain function, has lines in the way at hand, and its explanation has no more `breaks`."""
    torch_differential.compare(
        rs.fuse, lambda: copy.deepcopy(function), arguments, range(CALLS), rounds=True, **options
    )
    assert way["lines"]
    explanation = rs.fuse(copy.deepcopy(function)).explain(*arguments(0))
    assert len(explanation.breaks) <= breaks, explanation.breaks
    assert 0 < explanation.passes <= (passes or breaks + 1)


def test_a_tv_tensor(way):
    tv_tensors = library("torchvision.tv_tensors")

    def function(x):
        return tv_tensors.wrap((x.flip(-1) * 2 + 1).clamp(0, 3), like=x)

    fuses(function, way, lambda seed: [tv_tensors.Image(sample(seed))], breaks=1, passes=1)
    fuses(lambda x: x.to(torch.float64).mul_(2).add_(1), way, lambda seed: [tv_tensors.Image(sample(seed))])


def test_a_meta_tensor(way):
    data = library("monai.data")

    def function(x):
        y = (x.flip(-1) * 2 + 1).clamp(0, 3)
        return y, y.affine, y.meta["name"]

    def arguments(seed):
        return [data.MetaTensor(sample(seed), affine=torch.eye(4) * (seed + 1), meta={"name": f"scan {seed}"})]

    fuses(function, way, arguments, breaks=9)


def test_random_draws(way):
    fuses(lambda x: ((x * 2 + 1) * torch.rand(6) + torch.randn_like(x)).relu(), way, breaks=2)


def test_a_generator_of_its_own(way):
    def function(x, seed):
        generator = torch.Generator().manual_seed(seed)
        noisy = (x * 2 + 1).relu() + torch.randn(x.shape, generator=generator) * 0.5
        return noisy, generator.get_state()

    fuses(function, way, lambda seed: [sample(seed), seed], breaks=2)


def test_an_item_that_differs_in_each_call(way):
    fuses(lambda x: (x - (x * x + 1).mean().item()).relu() * 2, way, breaks=1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_custom_function_is_a_break(way):
    function = lambda x: Reversed.apply(x * 2 + 1).relu() * x  # noqa: E731
    fuses(function, way, lambda seed: [sample(seed, grad=True)], breaks=1, relations=True)


def test_a_hook_is_a_break(way):
    def function(x):
        h = x * 2 + 1
        h.register_hook(lambda gradient: gradient * 5)
        return h.relu() * x

    fuses(function, way, lambda seed: [sample(seed, grad=True)], breaks=2, passes=2, relations=True)


class Cache:
    keys = torch.zeros(0, 4, 6)

    def __call__(self, key):
        self.keys = torch.cat([self.keys, key * 2 + 1])
        return (self.keys * key[0]).sum(0)


def test_a_cache_that_grows(way):
    ours, theirs = Cache(), Cache()
    fused = rs.fuse(ours)
    for seed in range(4):
        torch.testing.assert_close((fused(sample(seed)), ours.keys), (theirs(sample(seed)), theirs.keys))
    explanation = fused.explain(sample(0))
    assert way["kernels"] + way["replays"] and not explanation.breaks and explanation.passes


def test_foreach_operators(way):
    def function(averages, values):
        torch._foreach_mul_(averages, 0.75)
        torch._foreach_add_(averages, torch._foreach_mul(values, values), alpha=0.25)
        torch._foreach_addcmul_(averages, values, values, [0.5, 2.0])

    fuses(function, way, lambda seed: [[sample(seed + at), sample(seed + at, 9)] for at in (0, 7)], passes=2)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_the_steps_of_an_optimiser(name, foreach, way):
    def trained(fuse):
        weights = [nn.Parameter(sample(0)), nn.Parameter(sample(1, 9))]
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimiser = getattr(torch.optim, name)(weights, 0.1, weight_decay=0.1, foreach=foreach, **options)
        step = fuse(optimiser.step)
        for seed in range(4):
            for weight in weights:
                weight.grad = sample(seed + 5, *weight.shape)
            step()
        return weights, optimiser.state_dict()["state"]

    torch.testing.assert_close(trained(rs.fuse), trained(lambda step: step))
    assert way["lines"]


def from_numpy_to_pytorch(a):
    b = a * 2 + 1
    t = torch.from_numpy(b)
    before = t * 3
    b += 1
    t.mul_(2)
    return before, b - 1, t + 1


def from_pytorch_to_numpy(a):
    t = torch.from_numpy(a) * 2 + 1
    b = t.numpy()
    before = b * 3
    t.add_(1)
    b *= 2
    return before, t - 1, b + 1


def both_given(a, t):
    before = a * 2, t * 2
    t.add_(1)
    between = a * 2
    a *= 3
    return before, between, t * 2


@pytest.mark.parametrize("function", [from_numpy_to_pytorch, from_pytorch_to_numpy])
def test_numpy_and_pytorch_share_memory(function, way):
    fuses(function, way, lambda seed: [sample(seed).numpy()], breaks=2, passes=8)


@pytest.mark.parametrize("owner", ["numpy", "torch"])
def test_an_array_and_a_tensor_that_are_one(owner, way):
    def arguments(seed):
        t = sample(seed)
        return (t.numpy(), t) if owner == "torch" else (a := np.array(t.numpy()), torch.from_numpy(a))

    fuses(both_given, way, arguments, passes=8)


def test_a_harmless_call_forfeits_nothing(way):
    def function(x):
        h = x * 2 + 1
        return h if torch.distributed.is_available() and torch.distributed.is_initialized() else F.gelu(h)

    fuses(function, way)


def test_a_fast_image_processor(way):
    transformers = library("transformers")
    processor = transformers.Qwen2VLImageProcessor(min_pixels=28 * 28, max_pixels=56 * 56)

    def function(image):
        return processor(image, return_tensors="pt")["pixel_values"]

    fuses(function, way, lambda seed: [(sample(seed, 3, 56, 56) * 50 + 100).byte()], breaks=9)


def test_a_kornia_augmentation(way):
    augmentation = library("kornia.augmentation")
    jitter = augmentation.RandomBrightness((0.8, 1.2), p=1.0)
    fuses(lambda x: jitter(x), way, lambda seed: [sample(seed, 2, 3, 4, 6) / 4 + 0.5], breaks=20)
