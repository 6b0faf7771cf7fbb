"""MONAI's warps under `fuse`, against MONAI itself."""

import re

import numpy as np
import pytest

import restride as rs

torch = pytest.importorskip("torch")
monai = pytest.importorskip("monai")
T = monai.transforms

BOTH, MODES = ["image", "label"], ["bilinear", "nearest"]
WARPS = {
    "reflected": lambda: T.RandAffined(BOTH, prob=0.7, rotate_range=(1, 1, 1), shear_range=0.2, mode=MODES),
    "cropped": lambda: T.RandAffined(BOTH, (6, 6, 7), 0.7, translate_range=9, padding_mode="zeros", cache_grid=True),
    "ties": lambda: T.Affined(BOTH, scale_params=(0.5, 2, 1), translate_params=0.5, mode=MODES, padding_mode="border"),
    "elastic": lambda: T.Rand3DElasticd(BOTH, (1, 2), (3, 9), prob=1, mode=MODES),
    "rotated": lambda: T.OneOf([T.RandRotated(BOTH, 1, 1, prob=1, keep_size=False, mode=MODES)]),
    "spaced": lambda: T.Spacingd(BOTH, (1, 4, 1.5), mode=MODES),
}


def sample(dtype=torch.float32):
    values = torch.from_numpy(np.random.default_rng(0).uniform(0, 9, (2, 9, 8, 7)))
    volume = monai.data.MetaTensor(values.to(dtype), affine=torch.eye(4) * 2, meta={"id": 3})
    return {"image": volume, "label": volume[:1].to(torch.uint8)}


def described(tensor):
    """`RandRotate` notes the identity of a `Rotate` that it makes for each call."""
    state = re.sub(r"'Rotate', id: \d+", "", repr(sorted(vars(tensor).items())))
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), state


@pytest.mark.parametrize("name", WARPS)
@pytest.mark.parametrize("backend", ["numpy", pytest.param("llvm", marks=pytest.mark.large)])
def test_values_masks_metadata_and_generators_are_monais(name, backend):
    warp, runs = WARPS[name](), []
    pipeline = T.Compose([T.RandFlipd(BOTH, 0.5, 1), warp])
    for function in (pipeline, rs.fuse(pipeline)):
        pipeline.set_random_state(0)
        with rs.config(backend=backend), rs.profile() as report:
            runs.append([function(sample()) for _ in range(3)])
        runs[-1].append(pipeline(sample()))
    assert report.rows[0].fused_calls > 0
    for theirs, ours in zip(*runs):
        assert [*map(described, ours.values())] == [*map(described, theirs.values())]
        torch.testing.assert_close(ours["image"].as_tensor(), theirs["image"].as_tensor())
        assert name == "cropped" or torch.equal(ours["label"], theirs["label"])
    if name != "elastic":
        assert pipeline.inverse(runs[1][0])["image"].shape == (2, 9, 8, 7)


@pytest.mark.parametrize("options", [{}, {"mode": 1}, {"lazy": True}, {"mode": "bicubic"}])
@pytest.mark.parametrize("image", [np.arange(63.0).reshape(1, 9, 7), torch.arange(63).reshape(1, 7, 9).mT])
def test_one_transform_on_a_plane(options, image):
    warp, runs = T.RandAffine(1.0, 1.0, **options), []
    for function in (warp, rs.fuse(warp)):
        warp.set_random_state(0)
        with rs.config(backend="numpy"):
            runs.append((function(image), warp.rand_affine_grid.rotate_params, warp.R.rand()))
    assert described(runs[1][0]) == described(runs[0][0]) and runs[1][1:] == runs[0][1:]
    torch.testing.assert_close(runs[1][0].as_tensor(), runs[0][0].as_tensor())
