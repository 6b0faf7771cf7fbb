"""Whole pipelines of torchvision and MONAI under `fuse`, against the libraries themselves."""

import collections
import importlib.util
import pickle
import re
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from tests.support.vision import import_torchvision

torch = pytest.importorskip("torch")
if importlib.util.find_spec("torchvision"):
    import_torchvision()
v2 = pytest.importorskip("torchvision.transforms.v2")

from torch.utils._pytree import tree_flatten  # noqa: E402
from torchvision import tv_tensors  # noqa: E402

from restride.frontend.torch.vision import capture, passes  # noqa: E402

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
MODES = v2.InterpolationMode


def finish():
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def pixels(seed, varies=False, channels=3):
    random = np.random.default_rng(seed)
    height, width = random.integers(48, 90, 2) if varies else (52, 67)
    values = random.integers(10, 250, (height, width, channels), np.uint8)
    values[:4, :4] = random.choice([0, 128, 255], (4, 4, channels))  # ties between channels, and greys
    return torch.from_numpy(values).permute(2, 0, 1)


def photo(seed):
    return (tv_tensors.Image(pixels(seed, varies=True)),)


def planar(seed):
    return (pixels(seed).contiguous(),)


def floats(seed):
    return (tv_tensors.Image(pixels(seed).contiguous() / 255),)


def annotated(seed):
    image = pixels(seed, varies=True)
    boxes = tv_tensors.BoundingBoxes([[3, 5, 30, 40]], format="XYXY", canvas_size=image.shape[-2:])
    mask = tv_tensors.Mask(image[0].contiguous() // 8)
    return tv_tensors.Image(image), {"mask": mask, "boxes": boxes, "labels": torch.tensor([seed]), "name": "a"}


def assert_same(got, expected, tolerance=0):
    (got, got_tree), (expected, tree) = tree_flatten(got), tree_flatten(expected)
    assert got_tree == tree
    for ours, theirs in zip(got, expected):
        assert type(ours) is type(theirs)
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)
        allowed = 0 if isinstance(theirs, tv_tensors.Mask) else tolerance
        allowed *= 1e-5 if theirs.is_floating_point() else 1
        assert (ours.double() - theirs.double()).abs().max() <= allowed


def check(transform, make, calls=3, tolerance=0, backend="llvm"):
    fused = rs.fuse(transform)
    for seed in range(calls):
        given, plain_given = make(seed), make(seed)
        torch.manual_seed(seed)
        expected, state = transform(*plain_given), torch.get_rng_state()
        torch.manual_seed(seed)
        with rs.config(backend=backend):
            assert_same(fused(*given), expected, tolerance)
        assert torch.equal(torch.get_rng_state(), state)
        assert_same(given, plain_given)


@pytest.fixture(autouse=True)
def _no_programs():
    passes.forget()


def kernels():
    return sum(len(program.kernels) + len(program.symbolic_kernels) for program in passes._programs.values())


# With how far a byte may be from the library's. A float may be so many hundred-thousandths away.
STEPS = {
    "brightness": (lambda: v2.ColorJitter(brightness=0.9), 0),
    "contrast": (lambda: v2.ColorJitter(contrast=0.9), 1),
    "saturation": (lambda: v2.ColorJitter(saturation=0.9), 1),
    "hue": (lambda: v2.ColorJitter(hue=0.5), 0),
    "grey": (lambda: v2.Grayscale(3), 1),
    "blur": (lambda: v2.GaussianBlur((3, 5)), 1),
    "sharpness": (lambda: v2.RandomAdjustSharpness(1.7, 1), 1),
    "solarize": (lambda: v2.Compose([v2.RandomSolarize(0.7, 1), v2.RandomInvert(1), v2.RandomVerticalFlip(1)]), 0),
    "autocontrast": (lambda: v2.RandomAutocontrast(1), 0),
    "nearest affine": (lambda: v2.RandomAffine(40, (0.2, 0.2), (0.7, 1.3), 10, fill=[1, 0, 1]), 0),
    "linear rotation": (lambda: v2.RandomRotation(170, MODES.BILINEAR, center=(20, 9), fill=1), 1),
    "cubic resize": (lambda: v2.Resize(40, MODES.BICUBIC, antialias=False), 1),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("make", "backend"), [(planar, "llvm"), (floats, "numpy")])
def test_a_step_has_a_kernel_that_new_parameters_share(name, make, backend):
    transform, tolerance = STEPS[name]
    check(transform(), make, tolerance=tolerance, backend=backend)
    assert kernels() == 1


def test_this_version_of_torchvision_is_understood():
    assert (capture._IS_RANDOM[v2.Normalize], capture._IS_RANDOM[v2.RandomGrayscale]) == (False, True)
    assert v2.RandAugment not in capture._IS_RANDOM


def test_photos_of_new_sizes_compile_nothing():
    transform = v2.Compose(
        [v2.RandomResizedCrop(40, (0.6, 1)), v2.RandomHorizontalFlip(), *finish(), v2.RandomErasing()]
    )
    check(transform, photo, calls=25)
    has_own_kernel = [program.is_photo and passes.photos.resize is not None for program in passes._programs.values()]
    assert kernels() <= 2 or not any(has_own_kernel)


def test_the_orders_of_colour_jitter_share_four_programs():
    check(v2.ColorJitter(0.4, 0.4, 0.4, 0.1), planar, calls=30, tolerance=3, backend="numpy")
    assert kernels() == 4


def test_a_warp_serves_new_sizes_by_one_recipe():
    transform = v2.Compose(
        [v2.RandomAffine(30, fill={tv_tensors.Mask: 255, "others": 7}), v2.CenterCrop(32), v2.RandomHorizontalFlip(1)]
    )
    check(transform, annotated, calls=8)
    tries = [symbolic.recipes._tries for program in passes._programs.values() for symbolic in program.symbolic_kernels]
    assert 0 < max(tries, default=1) <= 2


def test_boxes_masks_and_labels_come_out_as_plain():
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    steps = [v2.RandomResize(60, 120), v2.RandomCrop(56), v2.RandomHorizontalFlip(), v2.ToDtype(dtypes, scale=True)]
    check(v2.Compose([*steps, v2.ClampBoundingBoxes(), v2.Normalize(MEAN, STD), v2.ToPureTensor()]), annotated, calls=6)


def test_only_the_cropped_part_is_resized():
    fused = rs.fuse(v2.Compose([v2.Resize(600), v2.CenterCrop(32), *finish()]))
    assert "[3, 32, 32]" in (text := str(fused.explain(*planar(0))))
    assert "600" not in text


def test_a_last_crop_is_a_view_of_the_whole():
    check(v2.Compose([v2.Resize(70), v2.CenterCrop(40)]), photo)


@pytest.mark.parametrize("policy", ["RandAugment", "TrivialAugmentWide"])
def test_policies_on_pillow_images(policy, scale):
    def picture(seed):
        return (v2.functional.to_pil_image(pixels(seed)),)

    options = {"num_ops": 1} if policy == "RandAugment" else {}
    check(v2.Compose([v2.ToImage(), getattr(v2, policy)(**options)]), picture, 25 * scale, tolerance=1, backend="numpy")
    assert kernels() > 4


def test_batches_are_mixed():
    def batch(seed):
        return torch.stack([pixels(seed + at) for at in range(4)]), torch.arange(4)

    mixing = v2.RandomChoice([v2.MixUp(num_classes=4), v2.CutMix(num_classes=4)])
    check(v2.Compose([finish()[0], mixing, finish()[1]]), batch, calls=6, backend="numpy")
    assert any(form[0].__name__ == "mixed" for key in passes._programs for form in key[4:])


def test_other_code_gets_finished_samples():
    seen = []

    def look(image):
        seen.append((type(image), image.numpy().sum()))
        return image

    hooked = v2.RandomInvert(1)
    hooked.register_forward_hook(lambda module, inputs, output: look(inputs[0]))
    check(v2.Compose([v2.RandomInvert(1), look, v2.RandomInvert(1), hooked, v2.RandomApply([look], 1)]), photo, 1)
    assert seen[:3] == seen[3:]


def test_unusual_samples():
    pair = collections.namedtuple("pair", "first second")
    transform = v2.Compose([v2.RandomInvert(1), v2.RandomCrop(40, padding=3), v2.RandomPosterize(3, 1)])
    for make in (
        lambda seed: (*planar(seed), *planar(seed + 1)),  # only the first is an image
        lambda seed: planar(seed) * 2,
        lambda seed: (pair(tv_tensors.Image(*planar(seed)), 1), *planar(seed)),
        lambda seed: (tv_tensors.Video(torch.stack(planar(seed) * 2)),),
        lambda seed: (pixels(seed, channels=1),),
    ):
        check(transform, make, calls=1, backend="numpy")


def test_a_type_without_a_kernel_in_torchvision_is_passed_by():
    check(v2.Grayscale(), lambda seed: (tv_tensors.Video(pixels(seed)[None]),), calls=1, backend="numpy")


def test_values_for_each_type_may_be_in_any_dict():
    fill = collections.defaultdict(int, {tv_tensors.Mask: 255, "others": 3})
    dtypes = collections.OrderedDict({tv_tensors.Mask: torch.int64, "others": None})
    check(v2.Compose([v2.RandomRotation((30, 40), fill=fill), v2.ToDtype(dtypes)]), annotated, 1, backend="numpy")
    with rs.config(backend="numpy"), pytest.raises(ValueError, match=re.escape(f"for type {tv_tensors.Image}")):
        rs.fuse(v2.ToDtype({tv_tensors.Mask: torch.int64}))(*photo(0))


def test_untouched_samples_are_the_callers_own():
    sample = {"image": photo(0)[0]}
    with rs.config(backend="numpy"):
        assert rs.fuse(v2.Compose([v2.RandomInvert(0), v2.RandomHorizontalFlip(0)]))(sample) is sample


def test_writes_in_place_reach_the_callers_image():
    check(
        v2.Compose([v2.CenterCrop(30), v2.Normalize(MEAN, STD, inplace=True), v2.RandomErasing(1, inplace=True)]),
        floats,
    )
    check(v2.Compose([v2.RandomErasing(1), v2.Normalize(MEAN, STD, inplace=True)]), floats, backend="numpy")


def test_writes_in_place_keep_a_views_strides():
    steps = [v2.CenterCrop(30), v2.RandomErasing(1, inplace=True), v2.Normalize(MEAN, STD, inplace=True)]
    check(v2.Compose([finish()[0], *steps]), planar, calls=1, backend="numpy")


def test_gradients_pass():
    image = floats(0)[0].as_subclass(torch.Tensor).requires_grad_()
    with rs.config(backend="numpy"):
        rs.fuse(v2.Compose([v2.Normalize(MEAN, STD)]))(image).sum().backward()
    torch.testing.assert_close(image.grad[:, 0, 0], 1 / torch.tensor(STD))


def test_errors_and_warnings_are_the_librarys():
    with rs.config(backend="numpy"):
        with pytest.raises(TypeError, match="should be a float tensor"):
            rs.fuse(v2.Compose([v2.RandomInvert(1), v2.Normalize(MEAN, STD)]))(*planar(0))
        with warnings.catch_warnings(record=True, action="always") as heard:
            rs.fuse(v2.RandomErasing(1))(*annotated(0))
    assert sum("tv_tensors.Mask" in str(each.message) for each in heard) == 1


def test_default_settings_reach_kernels_and_survive_pickling():
    transform = v2.Compose([v2.RandomResizedCrop(160), v2.ColorJitter(hue=0.2)])
    fused, image = pickle.loads(pickle.dumps(rs.fuse(transform))), pixels(0).repeat(1, 4, 4)
    for seed in range(2000):
        torch.manual_seed(seed)
        result = fused(image)
        if any(program.trials for program in passes._programs.values()):
            break
    else:
        pytest.fail("no kernel has run")
    torch.manual_seed(seed)
    assert_same(result, transform(image))


@pytest.mark.skipif(sys.platform != "linux", reason="a spawned worker cannot import this build of torchvision")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_example_runs_in_workers(capsys):
    runpy.run_path(Path(__file__).parents[3] / "examples" / "augmentation.py")["main"]()
    assert capsys.readouterr().out.count("(32, 3, 224, 224) torch.float32") == 2


@pytest.mark.parametrize("limits", [(0.0, 1.0, True), (None, 0.5, True), (-1, 2, False)])
def test_monai_keeps_values_metadata_and_generators(limits):
    monai = pytest.importorskip("monai")
    both = ["image", "label"]
    pipeline = monai.transforms.Compose(
        [
            monai.transforms.ScaleIntensityRanged("image", -175, 250, *limits),
            monai.transforms.RandSpatialCropd(both, 8, random_size=False),
            monai.transforms.RandFlipd(both, 0.5, 1),
            monai.transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
        ]
    )
    volume = monai.data.MetaTensor(torch.randn(1, 12, 11, 10) * 300, affine=torch.eye(4) * 2, meta={"id": 3})
    sample, runs = {"image": volume, "label": volume > 0}, []
    for function in (pipeline, rs.fuse(pipeline)):
        pipeline.set_random_state(0)
        with rs.config(backend="numpy"):
            runs.append([function(sample) for _ in range(4)] + [each.R.rand() for each in pipeline.transforms[1:]])
    assert_same(runs[1], runs[0])
    for ours, theirs in zip(runs[1][:4], runs[0]):
        assert repr(vars(ours["image"])) == repr(vars(theirs["image"]))
    assert volume.applied_operations == []
    assert kernels() == 1
