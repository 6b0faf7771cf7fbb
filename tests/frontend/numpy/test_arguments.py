"""Arguments in containers, arguments that share memory, images, and calls from several threads."""

import collections
import dataclasses
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from differential import assert_same, compare, leaves
from numpy import zeros
from PIL import Image

import restride as rs

pytestmark = pytest.mark.usefixtures("without_compiling")

LUT = np.arange(256.0)


@dataclasses.dataclass
class Sample:
    image: np.ndarray
    scale: float = 2.0


class Holder:
    def __init__(self, image):
        self.image = image


def grid(seed):
    return np.random.default_rng(seed).integers(0, 256, (4, 6, 3), "u1")


def overlapping(seed):
    x = grid(seed)
    return (x[1:], x[:-1]) if seed % 2 else (x[1:], x[:-1].copy())


def unaligned(seed):
    x = np.zeros(25, "u1")[seed % 2 :][:24].view("f4")
    x[...] = seed
    return (x,)


def flip_entry(sample):
    sample["image"] = sample["image"][::-1] / 2
    sample.setdefault("log", []).append("flipped")
    del sample["label"]
    return sample


def scale_field(sample):
    sample.image = sample.image * sample.scale
    sample.scale += 1


def add_into_first(a, b):
    a += 1
    return a + b


def write_then_read(pair):
    pair[0][0] = 7
    return pair[1] + 1


def share_entry(sample):
    sample["a"] = sample["image"] + 1
    sample["b"] = sample["a"]


def into_out(x, out):
    return np.add(x, 1, out=out)


def fail_halfway(sample):
    sample["image"] += 1
    sample["seen"] = True
    return sample["image"].reshape(7)


def on_image(image):
    if isinstance(image, Image.Image) and image.mode != "L":
        image = image.convert(image.mode)
    return np.array(image)[: image.height // 2] / 255, np.asarray(image, "f4"), np.stack([image, image]), image.size


def drawn_on(image):
    pixels = np.array(image)
    pixels[0] = 1
    return pixels, np.asarray(image)


WHOLE = [
    (flip_entry, lambda seed: ({"image": grid(seed), "label": 3},)),
    (flip_entry, lambda seed: (collections.OrderedDict(label=seed, image=grid(seed), log=["read"]),)),
    (scale_field, lambda seed: (Sample(grid(seed), seed // 2),)),
    (lambda sample: dataclasses.replace(sample, image=sample.image[::2]), lambda seed: (Sample(grid(seed)),)),
    (lambda tiles: tiles.pop() + tiles[0], lambda seed: ([grid(seed), grid(seed + 1)],)),
    (add_into_first, lambda seed: (x := grid(seed), x if seed % 2 else x.copy())),
    (write_then_read, lambda seed: ([x := grid(seed), x],)),
    (share_entry, lambda seed: ({"image": grid(seed)},)),
    (into_out, lambda seed: (grid(seed), np.zeros((4, 6, 3), order="F"))),
    (lambda x, k: x * k, lambda seed: (grid(seed), [2, 2.0, np.int64(2), np.array(2)][seed])),
    (lambda x: (x + 1, x[()], x.sum(), np.asarray(x), x.astype("f4")), lambda seed: (np.array(seed),)),
    (lambda x: x * 2, lambda seed: (grid(seed).astype(">u2"),)),
    *[(on_image, lambda seed, m=m: (Image.fromarray(grid(seed)).convert(m),)) for m in ("RGB", "L", "1", "F", "P")],
    (drawn_on, lambda seed: (Image.fromarray(grid(seed)),)),
    (lambda images: np.hstack([*map(np.asarray, images)]), lambda seed: ([Image.fromarray(grid(seed))] * 2,)),
]
OTHERS = [
    (add_into_first, overlapping),
    (add_into_first, lambda seed: (np.broadcast_to(x := grid(seed), x.shape) if seed % 2 else grid(seed), 1)),
    (fail_halfway, lambda seed: ({"image": grid(seed)},)),
    (lambda x: x + x.flags.aligned, unaligned),
    (lambda x: np.frombuffer(x.tobytes(), "u1"), lambda seed: (grid(seed).astype(">u2"),)),
    (lambda x: x.mean(0).filled(0), lambda seed: (np.ma.masked_less(grid(seed), 99),)),
    (lambda x: x["a"] + x["b"], lambda seed: (grid(seed).reshape(-1).view([("a", "u1"), ("b", "u1")]),)),
    (lambda x: (x[1:] - x[0], x.max()), lambda seed: (grid(seed).astype("M8[s]"),)),
    (lambda x: (x == "1", x[0, 0, 0], x + x), lambda seed: (grid(seed).astype(str),)),
    (lambda x: (x[::-1].tolist(), x.sum()), lambda seed: (grid(seed).astype(object),)),
    (lambda image: np.array(image.convert("L").resize((2, 2))), lambda seed: (Image.fromarray(grid(seed)),)),
    (lambda image: image, lambda seed: (Image.fromarray(grid(seed)),)),
    (lambda image: (np.asarray(image) + 1, image), lambda seed: (Image.fromarray(grid(seed)),)),
    (lambda x: Image.fromarray(x[::-1]), lambda seed: (grid(seed),)),
    (lambda a, b: np.asarray(a) * (a == b), lambda seed: (Image.fromarray(grid(0)), Image.fromarray(grid(seed)))),
]


@pytest.mark.parametrize(("function", "arguments"), WHOLE)
def test_arguments_that_are_followed(function, arguments):
    compare(rs.fuse(function, strict=True), function, arguments, range(4))


@pytest.mark.parametrize(("function", "arguments"), OTHERS)
def test_other_arguments_give_what_the_plain_function_gives(function, arguments):
    compare(rs.fuse(function), function, arguments, range(4))


def test_a_new_object_in_each_call_is_not_taken_for_the_last():
    fused = rs.fuse(lambda holder: holder.image + 1)
    for seed in range(4):
        np.testing.assert_array_equal(fused(Holder(grid(seed))), grid(seed) + 1)


def test_an_argument_that_views_the_state_that_is_changed():
    buffer = np.ones(6)

    def drained(x):
        doubled = x * 2
        buffer[:] = 0
        return doubled

    np.testing.assert_array_equal(rs.fuse(drained)(buffer[:3]), [2, 2, 2])


def looked_up(x, k):
    canvas = zeros((k + 4, 6, 3))
    canvas[k:] = LUT[x]
    return canvas + LUT[:3].copy(), LUT.astype("f4")[:2] * np.ones(2)


def test_threads_trace_and_call_at_once():
    fused, start, interval = rs.fuse(looked_up, strict=True), threading.Barrier(4), sys.getswitchinterval()

    def work(thread):
        start.wait()
        with rs.config(backend="numpy"):
            for k in range(10):
                assert_same(*[leaves(f(grid(thread), k), "result") for f in (fused, looked_up)])

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert (type(LUT), zeros, type(np)) == (np.ndarray, np.zeros, types.ModuleType)
