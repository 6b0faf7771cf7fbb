"""Work on which `fuse` could lose, beside the usual code: `python -m benchmarks.never_slower --parts jobs`.

The rule under test: after the first 50 ms, any sequence of calls takes at most 1.2x the plain time plus 3 us a call.
"""

import argparse
import functools
import gc
import importlib
import itertools
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

import restride as rs
from benchmarks import race
from restride._support.background import Task
from restride._support.trees import leaves_of
from tests.real.case import SMALL
from tests.support.vision import import_torchvision

FREE_SECONDS = 0.05
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
TENSOR_MEAN, TENSOR_STD = (torch.from_numpy(each).view(3, 1, 1) for each in (MEAN, STD))


def pad_and_stack(sequences):
    longest = max(len(sequence) for sequence in sequences)
    return torch.stack([torch.cat([x, x.new_zeros(longest - len(x), *x.shape[1:])]) for x in sequences])


def append_step(cache, step):
    return torch.cat([cache, step], dim=2)


def onto_canvas(images):
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    canvas = images[0].new_zeros(len(images), 3, height, width)
    for place, image in enumerate(images):
        canvas[place, :, : image.shape[1], : image.shape[2]] = image
    return canvas


def crop_and_flip(image, top, left, flip):
    image = image.narrow(1, top, 224).narrow(2, left, 224)
    return image.flip(-1) if flip else image.contiguous()


def many_steps(x):
    for _ in range(10_000):
        x = x[::-1] + 1
    return x


def tensor_view(x):
    return x.permute(1, 0)[1:]


def array_view(x):
    return x.T[1:]


def small_work(x):
    return torch.cat([x[:, 8:], x[:, :8]], 1).permute(1, 0) * 2


def to_model_input(image, top, left, flip):
    image = np.asarray(image)[top : top + 224, left : left + 224]
    image = image[:, ::-1] if flip else image
    return np.ascontiguousarray(((image.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1))


def jobs():
    """For each name: the usual code, a maker of ours, a maker of the arguments of call `n`, the calls, and the goal."""
    draw = random.Random(0).randint
    padded = functools.partial(pad_sequence, batch_first=True)
    import_torchvision()
    vision = importlib.import_module("torchvision.transforms.v2.functional")
    photo = torch.randint(256, (3, 256, 256), dtype=torch.uint8)
    frame = torch.randint(256, (800, 800, 3), dtype=torch.uint8)
    pixels = photo.permute(1, 2, 0).contiguous().numpy()

    def fused(function, **options):
        return functools.partial(rs.fuse, function, **options)

    def tokens(_):
        return [[torch.randint(30_000, (draw(16, 512),)) for _ in range(32)]]

    def spectrograms(_):
        return [[torch.rand(draw(200, 1000), 80) for _ in range(16)]]

    def cache(n):
        return [torch.rand(1, 8, 16 + n, 64), torch.rand(1, 8, 1, 64)]

    def images(_):
        return [[torch.rand(3, draw(200, 400), draw(200, 400)) for _ in range(8)]]

    def crops(_):
        return [photo, draw(0, 32), draw(0, 32), draw(0, 1) == 1]

    def array_crops(number):
        return [pixels, *crops(number)[1:]]

    def torchvision_crop_and_flip(image, top, left, flip):
        image = vision.crop(image, top, left, 224, 224)
        return vision.horizontal_flip(image) if flip else image.contiguous()

    def transforms(image, top, left, flip):
        image = vision.crop(image, top, left, 224, 224)
        image = vision.to_dtype(vision.horizontal_flip(image) if flip else image, torch.float32, scale=True)
        return vision.normalize(image, MEAN.tolist(), STD.tolist())

    def frames(_):
        return [frame[: draw(400, 800), : draw(400, 800)].contiguous()]

    def pieces(count):
        return lambda _: [[np.ones((draw(1, 8), 4), np.float32) for _ in range(count)]]

    def matrix(_):
        return [torch.rand(16, 16)]

    def learned(_):
        return [torch.rand(16, 16, requires_grad=True)]

    def array(_):
        return [np.ones((16, 16))]

    return {
        "tokens": (padded, fused(padded), tokens, 100, "1.2x"),
        "tokens_by_hand": (pad_and_stack, fused(pad_and_stack), tokens, 100, "1.2x"),
        "tokens_collate": (padded, lambda: rs.collate, tokens, 100, "0.5x"),
        "spectrograms": (padded, fused(padded), spectrograms, 30, "1.2x"),
        "spectrograms_collate": (padded, lambda: rs.collate, spectrograms, 30, "0.7x"),
        "growing_cache": (append_step, fused(append_step), cache, 100, "1.2x"),
        "canvas": (onto_canvas, fused(onto_canvas), images, 10, "0.5x"),
        "canvas_collate": (onto_canvas, lambda: rs.collate, images, 10, "0.5x"),
        "crop_and_flip": (torchvision_crop_and_flip, fused(crop_and_flip), crops, 2000, "0.5x"),
        "crop_flip_normalise": (to_model_input, fused(to_model_input), array_crops, 1000, "1.2x"),
        "crop_flip_normalise_torchvision": (transforms, fused(transforms), crops, 3000, "0.5x"),
        "planes_of_new_sizes": (tensor_planes, fused(tensor_planes), frames, 500, "1.2x"),
        "concatenate_1000": (np.concatenate, lambda: rs.concatenate, pieces(1000), 10, "1.2x"),
        "concatenate_10000": (np.concatenate, lambda: rs.concatenate, pieces(10_000), 3, "1.2x"),
        "many_steps_first_call": (many_steps, lambda: lambda x: rs.fuse(many_steps)(x), array, 1, "1.2x"),
        "tensor_view": (tensor_view, fused(tensor_view), matrix, 2000, "+3 us"),
        "array_view": (array_view, fused(array_view, views=True), array, 2000, "+3 us"),
        "small_call": (small_work, fused(small_work), matrix, 2000, "+3 us"),
        "small_call_with_gradient": (small_work, fused(small_work), learned, 2000, "1.3x"),
    }


def race_calls(plain, ours, make_arguments, calls, rounds):
    """Seconds a call, plain and ours. Each round has new arguments, and nothing is excused but the first 50 ms."""
    numbers = itertools.count()
    gc.collect()
    gc.freeze()  # making the arguments brings on full collections, which take 0.2 s over the libraries' objects
    start = time.perf_counter()
    while time.perf_counter() - start < FREE_SECONDS:
        ours(*make_arguments(next(numbers)))
    plain(*make_arguments(0))
    times = {plain: [], ours: []}
    for turn in range(rounds):
        batch = [make_arguments(next(numbers)) for _ in range(calls)]
        for function in (plain, ours) if turn % 2 else (ours, plain):
            start = time.perf_counter()
            for arguments in batch:
                function(*arguments)
            times[function].append((time.perf_counter() - start) / calls)
    # Means, since a median would hide the rounds that paid for tracing or compiling.
    return statistics.mean(times[plain]), statistics.mean(times[ours])


def chosen(name, options):
    return not options.only or any(part in name for part in options.only)


def report_jobs(options):
    race.print_row("job", "usual, us", "restride, us", "restride / usual", "goal", header=True)
    for name, (usual, make_ours, make_arguments, calls, goal) in jobs().items():
        if chosen(name, options):
            ours, arguments = make_ours(), make_arguments(0)
            torch.testing.assert_close(ours(*arguments), usual(*arguments), rtol=0, atol=0)
            theirs, mine = race_calls(usual, ours, make_arguments, calls, options.rounds)
            race.print_row(name, theirs * 1e6, mine * 1e6, mine / theirs, goal)


def planes(image):
    return (image.transpose(2, 0, 1).astype(np.float32) - MEAN[:, None, None]) / STD[:, None, None]


def tensor_planes(image):
    return (image.permute(2, 0, 1).float().contiguous() / 255 - TENSOR_MEAN) / TENSOR_STD


def padded_to_32(image):
    return np.pad(image, [(0, 32 - extent % 32) for extent in image.shape[:2]] + [(0, 0)], "reflect")


def report_sizes(options):
    """With the kernels left out, what remains of a call is finding its plan."""
    draw, memory = random.Random(0).randint, np.zeros(1 << 24, np.uint8)

    def image():
        shape = draw(800, 2000), draw(800, 2000), 3
        return memory[: math.prod(shape)].reshape(shape)

    unknown = planes(rs.input(("h", "w", 3), np.uint8, "x"))
    cases = {
        "normalised planes": (rs.fuse(planes, strict=True), lambda: [image()]),
        "the same in PyTorch": (rs.fuse(tensor_planes, strict=True), lambda: [torch.from_numpy(image())]),
        "a reflect pad to a multiple of 32": (rs.fuse(padded_to_32, strict=True), lambda: [image()]),
        "a crop at a new corner": (
            rs.fuse(to_model_input, strict=True),
            lambda: [memory[: 3 << 20].reshape(1024, 1024, 3), draw(0, 800), draw(0, 800), False],
        ),
        "normalised planes of `rs.input`": (lambda x: unknown.compute(x=x), lambda: [image()]),
    }
    race.print_row("a call, apart from its kernels", "new numbers, us", "the same again, us", header=True)
    for name, (function, arguments) in cases.items():
        times = []
        for calls in ([arguments() for _ in range(400)], [arguments()] * 400):
            with mock.patch("restride.backend.llvm.pool.run", lambda *_: None):
                times.append(
                    statistics.median(timeit.timeit(functools.partial(function, *each), number=1) for each in calls)
                )
        race.print_row(name, *(round(seconds * 1e6) for seconds in times))


FIRST_CALL = """
import time, numpy as np, {module}
x = np.ones((16, 3, 512, 512), np.float32)
start = time.perf_counter()
np.asarray({compiler}(lambda x: x[:, :, ::-1, 8:-8].transpose(0, 2, 3, 1) * 2)(x))
print(time.perf_counter() - start)
"""


def report_first_call(options):
    def seconds(compiler):
        code = FIRST_CALL.format(module=compiler.partition(".")[0], compiler=compiler)
        return float(subprocess.check_output([sys.executable, "-c", code]))

    ratios, theirs = race.race({"ours": "restride.fuse"}, "jax.jit", options.rounds, seconds)
    print(f"The first large call in a process takes {ratios['ours']:.2f}x JAX's {theirs * 1e3:.0f} ms (goal 0.5x).")


class Photos(torch.utils.data.Dataset):
    """Gives each sample beside the seconds that its transform took."""

    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        draw = random.Random(number).randint
        with Image.open(self.paths[number]) as file:
            image = file.convert("RGB")
        start = time.perf_counter()
        sample = self.transform(image, draw(0, image.height - 224), draw(0, image.width - 224), draw(0, 1) == 1)
        return sample, time.perf_counter() - start


def write_photos(folder, count):
    generator = np.random.default_rng(0)
    paths = [Path(folder, f"{number}.jpg") for number in range(count)]
    for path in paths:
        blobs = Image.fromarray(generator.integers(0, 256, (24, 32, 3), np.uint8))
        blobs.resize(tuple(generator.integers(256, 500, 2).tolist()), Image.Resampling.BICUBIC).save(path)
    return paths


def epoch(paths, transform):
    """The seconds of one epoch with new workers, those of a worker's first transform, and the last batch."""
    start = time.perf_counter()
    firsts = []
    for batch in torch.utils.data.DataLoader(Photos(paths, transform), batch_size=16, num_workers=2):
        firsts.append(batch[1][0].item())
    return time.perf_counter() - start, max(firsts[:2]), batch[0]


def report_loader(options):
    transforms = {"plain": to_model_input, "restride": rs.fuse(to_model_input)}
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(folder, options.photos)
        turns = [{name: epoch(paths, each) for name, each in transforms.items()} for _ in range(options.rounds)]
    torch.testing.assert_close(turns[0]["restride"][2], turns[0]["plain"][2], rtol=0, atol=0)
    race.print_row(f"{options.photos} JPEG files", "epoch, ms", "a worker's first call, ms", header=True)
    for name in transforms:
        race.print_row(name, *(statistics.median(turn[name][part] for turn in turns) * 1e3 for part in (0, 1)))


def new_sizes():
    """Sizes of 64 to 512 cells a side, no two with the same area, in a fixed random order."""
    sizes = list({math.prod(size): size for size in itertools.product(range(64, 513, 8), repeat=2)}.values())
    random.Random(0).shuffle(sizes)
    return sizes


def race_case(suite, case, size_of_call, seconds):
    """The plain function's time for a sequence of calls, ours from its very first call, and the number of calls."""

    def arguments(number):
        return suite.arguments(case, size_of_call(number), number)

    plain = case.with_options(suite.load(case))
    ours = case.with_options(rs.fuse(suite.load(case), views=gives_views(plain, arguments(0))))

    def timed(function, numbers):
        total = 0.0
        for first in numbers[::batch]:
            calls = [arguments(number) for number in range(first, min(first + batch, numbers.stop))]
            start = time.perf_counter()
            for given in calls:
                function(*given)
            total += time.perf_counter() - start
        return total

    batch, start = 3, time.perf_counter()
    each = timed(plain, range(3)) / 3
    with_arguments = (time.perf_counter() - start) / 3
    count, batch = max(int(min(seconds / each, 4 * seconds / with_arguments)), 4), max(int(0.002 / each), 1)
    before, our_time = timed(plain, range(count // 2)), timed(ours, range(count))
    Task(lambda: None).wait(60)  # a compile that is still running would slow the plain calls
    return before + timed(plain, range(count // 2, count)), our_time, count


def gives_views(function, arguments):
    """Without `views=True`, such results of NumPy code are copied, which the rule does not cover."""
    given = [leaf for leaf in leaves_of(arguments) if isinstance(leaf, np.ndarray)]
    results = [leaf for leaf in leaves_of(function(*arguments)) if isinstance(leaf, np.ndarray)]
    return any(not x.flags.c_contiguous or any(np.may_share_memory(x, other) for other in given) for x in results)


def report_suite(options, name):
    suite, sizes = importlib.import_module(f"tests.real.{name}_cases"), new_sizes()
    shapes = {
        "small": lambda _: SMALL,
        "large": lambda _: (options.large, options.large),
        "never repeating": lambda number: sizes[number % len(sizes)],
    }
    print("Our time less 50 ms, over the plain function's. A star marks a time above 1.2x plus 3 us a call.\n")
    race.print_row("function", *shapes, header=True)
    rows, slower, excess = [], [], []
    for case in suite.CASES:
        if chosen(case.name, options) and not case.raises:
            suite.load(case)
            gc.collect()  # or the imports and the earlier cases would leave a full collection to fall on this one
            races = [race_case(suite, case, shape, options.seconds) for shape in shapes.values()]
            rows.append([max(ours - FREE_SECONDS, 0) / plain for plain, ours, _ in races])
            excess.append([ours - FREE_SECONDS - 1.2 * plain - 3e-6 * calls for plain, ours, calls in races])
            slower.append([seconds > 0 for seconds in excess[-1]])
            race.print_row(case.name, *(f"{ratio:.2f}{' *' * star}" for ratio, star in zip(rows[-1], slower[-1])))
    race.print_row("median", *map(statistics.median, zip(*rows)))
    race.print_row(f"of {len(rows)}, break the rule", *map(sum, zip(*slower)))
    race.print_row("by at most, ms", *[round(max(0, *column) * 1e3) for column in zip(*excess)])


PARTS = {
    "jobs": report_jobs,
    "sizes": report_sizes,
    "first": report_first_call,
    "loader": report_loader,
    "numpy": functools.partial(report_suite, name="numpy"),
    "torch": functools.partial(report_suite, name="torch"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", nargs="+", help="parts of the names of jobs and functions")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--large", type=int, default=768, help="the side of a large image, a multiple of 8")
    parser.add_argument("--seconds", type=float, default=0.12, help="of plain calls, in each race of a suite")
    parser.add_argument("--photos", type=int, default=512)
    options = race.parse_options(parser)
    warnings.simplefilter("ignore", rs.FusionWarning)
    for part in options.parts:
        PARTS[part](options)
        print()


if __name__ == "__main__":
    main()
