"""Random simulation code against its plain self, in tiny strips: `python -m tests.support.stencils --programs 2000`.

Values are small integers held as floats, and are wrapped after each statement, so every sum is exact in any order.
"""

import argparse
import contextlib
import random
import sys
from unittest import mock

import numpy as np

import restride as rs
from restride.frontend.log import programs
from restride.plan import reuse
from restride.plan.halos import grouping, machines, sizing
from tests.support.programs import Program

FIELDS = "a", "b", "c"


@contextlib.contextmanager
def tiny_strips(held=600):
    """Arrays of a few hundred cells are then grouped and cut as those of millions are."""
    small = {"near_bytes": held, "most_bytes": 8 * held, "least_run_bytes": 16, "call_work": 0}
    device = machines.DEVICE._replace(**small, workers=2, most_repetition=2.5)
    with (
        mock.patch.multiple(grouping, LEAST_SAVED_BYTES=1, LARGE_BYTES=64),
        mock.patch.multiple(machines, HOST=machines.HOST._replace(**small), DEVICE=device),
        mock.patch.object(sizing, "pass_work", lambda size, plan_bytes: 1000 * size),
        mock.patch.object(reuse, "LEAST_STRIPPED_BYTES", 0),
    ):
        yield


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        rank = self.random.choice([1, 2, 2, 2, 3, 3])
        low, high = {1: (90, 400), 2: (14, 60), 3: (7, 22)}[rank]
        self.shape = [self.random.randint(low, high) for _ in range(rank)]
        self.dtype = self.random.choice(["float64", "float32", "int32"])

    def window(self, margins, shifts=None):
        shifts = shifts or [self.random.randint(-margin, margin) for margin in margins]
        return ", ".join(f"{m + s}:{n - m + s}" for m, s, n in zip(margins, shifts, self.shape))

    def term(self, margins):
        field, axis = self.random.choice(FIELDS), self.random.randrange(len(self.shape))
        whole = self.random.choices(
            [
                field,
                f"np.roll({field}, {self.random.choice([-2, -1, 1])}, {axis})",
                f"np.flip({field}, {axis})",
                f"({field} - {field}.max({axis}, keepdims=True))",
                f"({field} + {field}.sum({axis}, keepdims=True, dtype={field}.dtype))",
                f"({field} * {field} - np.maximum({field}, 2) * 3 + 1)",
                f"np.pad({field}, 1, {self.random.choice(['edge', 'reflect', 'wrap'])!r})",
                f"({field} + {field}[{':, ' * axis}:1])",
            ],
            [20, 3, 0.5, 1.5, 1.5, 3, 1, 0.5],
        )[0]
        return f"{whole}[{self.window(margins)}]"

    def formula(self, margins):
        terms = [self.term(margins) for _ in range(self.random.randint(2, 5))]
        return "(" + "".join(term + self.random.choice([" + ", " - "]) for term in terms) + "1) % 17"

    def statement(self):
        field, axis = self.random.choice(FIELDS), self.random.randrange(len(self.shape))
        margins, none = [self.random.choice([0, 1, 1, 2]) for _ in self.shape], [0] * len(self.shape)
        before, at = ":, " * axis, self.random.randrange(self.shape[axis] - 2)
        return self.random.choices(
            [
                f"{field}[{self.window(margins, none)}] = {self.formula(margins)}",
                f"{field}[{self.window(margins)}] -= {self.formula(margins)}",
                f"{field} = {self.formula(none)}",
                f"{field}[{before}0] = {field}[{before}{self.random.choice([1, -2])}]",
                f"{field}[{before}-1] = 3",
                f"{field}[{before}{at}:{at + 2}] = 5",
                f"{field}[{before}{self.random.randrange(2)}::2] *= -1",
                f"{field}[{before}step + 1] = ({field}[{before}step] * 2 + b[{before}step + 2]) % 17",
                "a, b = b, a",
            ],
            [8, 3, 3, 2, 1, 1, 0.7, 1.5, 1],
        )[0]

    def array(self, number):
        layout = self.random.choices(
            [
                "x",
                "np.asfortranarray(x)",
                "np.stack([x, x], -1)[..., 1]",
                "np.pad(x, 2)[(slice(2, -2),) * x.ndim]",
                "np.flip(x)",
            ],
            [10, 1, 1, 1, 0.5],
        )[0]
        values = f"np.random.default_rng([seed, {number}]).integers(0, 9, {self.shape}).astype({self.dtype!r})"
        return f"(lambda x: {layout})({values})"

    def program(self):
        body = [self.statement() for _ in range(self.random.randint(1, 4))]
        results = self.random.choices(
            ["None", "a", "a, b + 1", "a.sum(-1), c", "a * 2, a - b, b.max(0)"], [4, 2, 1, 1, 1]
        )[0]
        lines = [
            "def arguments(seed):",
            f"    return {', '.join(map(self.array, range(len(FIELDS))))}",
            "def program(a, b, c):",
            f"    for step in range({self.random.randint(1, 4)}):",
            *[f"        {line}" for line in body],
            f"    return {results}",
        ]
        return Program("\n".join(lines))


def check(seed, backend="llvm"):
    """The stages of the program's plans. Raises if a result, or an argument afterwards, is not the plain one."""
    program = Writer(seed).program()
    function, arguments = program.load({"np": np})
    plain, ours = arguments(seed), arguments(seed)
    programs.forget()
    with tiny_strips(random.Random(seed).choice([300, 1200, 5000])), rs.config(backend=backend, threads=2):
        got, expected = rs.fuse(function, strict=True)(*ours), function(*plain)
    np.testing.assert_equal((got, ours), (expected, plain), err_msg=program.source)
    kernels = [each.kernel for _, each in programs._programs.items() if each.kernel and each.kernel._prepared]
    return [stage for kernel in kernels for stage in kernel._prepared.explain()._plan.stages]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backend", help="by default, plans this small run on NumPy, strip by strip")
    options = parser.parse_args()
    groups = failures = 0
    for seed in range(options.first_seed, options.first_seed + options.programs):
        try:
            groups += sum(hasattr(stage, "runs") for stage in check(seed, options.backend))
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!r:.300}", flush=True)
    print(f"{options.programs} programs, {groups} halo groups, {failures} failures")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
