"""Each resizing dialect against the real library, on random sizes."""

import random

import chains
import numpy as np
import pytest

import restride as rs
from restride.dialects import opencv, pillow
from restride.dialects import torch as torch_dialect


@pytest.fixture(params=[("numpy", 6), ("llvm", 1)], ids=lambda param: param[0])
def images(request, scale):
    """Images with a new height and width: up, down, one cell and huge ratios."""

    def cases(dtype, channels):
        for seed in range(request.param[1] * scale):
            rng = random.Random(f"{seed} {dtype}")
            extents = [rng.choice([1, rng.randint(2, 12), rng.randint(2, 60), rng.randint(2, 300)]) for _ in range(4)]
            yield chains.values(rng, (*extents[:2], *rng.choice(channels)), np.dtype(dtype)), *extents[2:], rng

    with rs.config(backend=request.param[0]):
        yield cases


def assert_within(ours, theirs, tolerance):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert abs(ours.astype(float) - theirs).max() <= tolerance


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_pillow(images, dtype):
    module = pytest.importorskip("PIL.Image", minversion="13")
    for x, height, width, _ in images(dtype, [(), (2,), (3,), (3,), (4,)] if dtype == "uint8" else [()]):
        x = x // 2 + 16384 if dtype == "uint16" else x  # where Pillow overshoots 16 bits, it saturates one byte only
        for resample in module.Resampling:
            theirs = np.asarray(module.fromarray(x).resize((width, height), resample))
            assert_within(pillow.resize(x, (width, height), resample), theirs, 1e-4)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_opencv(images, dtype):
    cv2 = pytest.importorskip("cv2")
    for x, height, width, rng in images(dtype, [(), (1,), (3,), (4,)]):
        size = ((width, height), 0, 0) if rng.random() < 0.7 else (None, rng.uniform(0.51, 2), rng.uniform(0.51, 2))
        for flag in range(7):
            theirs = cv2.resize(x, size[0], fx=size[1], fy=size[2], interpolation=flag)
            tolerance = 0 if flag in (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT) else 0.01 if dtype == "float32" else 1
            assert_within(opencv.resize(x, *size, flag), theirs, tolerance)


MODES = [
    *[{"mode": mode} for mode in ("nearest", "nearest-exact", "area")],
    *[{"mode": m, "align_corners": c, "antialias": a} for m in ("bilinear", "bicubic") for c in (0, 1) for a in (0, 1)],
]


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_torch(images, dtype):
    torch = pytest.importorskip("torch")
    for x, height, width, rng in images(dtype, [(1,), (3,), (4,)]):
        x = x.transpose(2, 0, 1)[None].copy()
        size = rng.choice([{"size": (height, width)}, {"scale_factor": rng.choice([1.01, 1.5, 2.02, (1.3, 3)])}])
        for options in MODES:
            options = {name: value if name == "mode" else bool(value) for name, value in options.items()} | size
            if dtype == "uint8" and options["mode"] == "area":
                continue
            theirs = torch.nn.functional.interpolate(torch.from_numpy(x), **options).numpy()
            if not (options.get("antialias") and theirs.shape[-1] == 1):  # PyTorch then reads the wrong cells
                tolerance = {"uint8": 0, "float32": 0.01, "float64": 1e-9}[dtype]
                assert_within(torch_dialect.interpolate(x, **options), theirs, tolerance)


@pytest.mark.parametrize(("mode", "size"), [("linear", (17,)), ("trilinear", (3, 9, 20)), ("area", (2, 11, 3))])
def test_torch_with_one_and_three_axes(mode, size):
    torch = pytest.importorskip("torch")
    x = torch.rand(2, 2, *[7] * len(size))
    theirs = torch.nn.functional.interpolate(x, size, mode=mode)
    torch.testing.assert_close(torch_dialect.interpolate(x, size, mode=mode), theirs)


def test_unknown_extents(without_compiling):
    calls = [
        lambda x: pillow.resize(x, (9, 12)),
        lambda x: opencv.resize(x, (9, 12), interpolation=3),
        lambda x: opencv.resize(x, None, 0.5, 1.5),
        lambda x: torch_dialect.interpolate(x[None], scale_factor=1.5),
    ]
    for call in calls:
        tensor = call(rs.input(("h", "w", 4), "uint8", name="x"))
        for shape in ((12, 9, 4), (41, 11, 4), (5, 13, 4)):
            x = chains.values(random.Random(0), shape, np.dtype("uint8"))
            assert_within(tensor.compute(x=x), call(x), 0)


IMAGE, BATCH = np.zeros((4, 4), np.uint8), np.zeros((1, 1, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pillow.resize(IMAGE, (0, 2)), "must be positive"),
        (lambda: pillow.resize(IMAGE, (2, 2, 2)), "width, height"),
        (lambda: pillow.resize(IMAGE, (2, 2), 9), "filter numbers"),
        (lambda: pillow.resize(BATCH, (2, 2)), "an image has shape"),
        (lambda: opencv.resize(IMAGE, None), "fx and fy"),
        (lambda: opencv.resize(IMAGE, None, 1, float("nan")), "fy must be positive"),
        (lambda: opencv.resize(IMAGE, (2, 2), interpolation=7), "flags"),
        (lambda: torch_dialect.interpolate(BATCH), "either size or scale_factor"),
        (lambda: torch_dialect.interpolate(BATCH, 2, mode="linear"), "3 axes"),
        (lambda: torch_dialect.interpolate(BATCH, 2, align_corners=True), "takes no align_corners"),
        (lambda: torch_dialect.interpolate(BATCH, 2, antialias=True), "antialias is only for"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()
