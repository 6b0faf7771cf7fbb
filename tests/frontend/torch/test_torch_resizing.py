"""`F.interpolate` and torchvision's resizes under `fuse`."""

import importlib.util

import pytest

import restride as rs
from tests.support.vision import import_torchvision

torch = pytest.importorskip("torch")
if importlib.util.find_spec("torchvision"):
    import_torchvision()
vision = pytest.importorskip("torchvision.transforms.v2.functional")
F = torch.nn.functional

FUNCTIONS = {
    "resize": lambda x: vision.resize(x, [12, 20]),
    "resized_crop": lambda x: vision.resized_crop(x, 3, 5, 20, 30, [25, 16], vision.InterpolationMode.BICUBIC),
    "bilinear": lambda x: F.interpolate(x.flip(0)[None], (50, 17), mode="bilinear"),
    "nearest": lambda x: F.interpolate(x[None], (50, 17)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_a_resize_and_its_neighbours_are_one_pass(name, dtype):
    def prepare(x):
        return F.pad(FUNCTIONS[name](x), (1, 2)).float() / 255

    x = torch.randint(0, 256, (31, 47, 3), generator=torch.Generator().manual_seed(0)).to(dtype).permute(2, 0, 1)
    fused = rs.fuse(prepare, strict=True, semantics="torch")
    torch.testing.assert_close(fused(x), prepare(x))
    explanation = fused.explain(x)
    assert (explanation.passes, explanation.breaks) == (1, [])
    assert "resize of 2 axes" in repr(explanation)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(name):
    x = torch.rand(3, 31, 47, dtype=torch.float64, requires_grad=True)
    functions = FUNCTIONS[name], rs.fuse(FUNCTIONS[name], strict=True, semantics="torch")
    torch.testing.assert_close(*[torch.autograd.grad(function(x).square().sum(), x) for function in functions])


def test_bytes_of_width_1_are_left_to_pytorch(without_compiling):
    def stretched(x):
        return F.interpolate(x, (74, 1), mode="bicubic")

    x = torch.arange(256, dtype=torch.uint8).view(2, 8, 16, 1)
    assert len(rs.fuse(stretched).explain(x).breaks) == 1
