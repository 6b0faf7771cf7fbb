"""Random whole NumPy programs against their plain selves: `python -m tests.support.programs --programs 10000`.

A program is source text, grown one statement at a time. Each statement is tried on sample arguments and kept if it
runs, so the generator needs no shape rules of its own. All arithmetic is exact or correctly rounded: bits must agree.
"""

import argparse
import collections
import functools
import linecache
import math
import random
import sys
import traceback
import warnings
from typing import ClassVar, NamedTuple

import numpy as np

import restride as rs
from tests.support import differential

CALLS, CALLS_ON_NEW_SIZES = 4, 10
LARGEST = 3000


def sample(generator, shape, dtype):
    """Small values with many ties. Floats are quarters, so that their sums are exact in any order."""
    values = generator.integers(0 if dtype in ("uint8", "bool") else -9, 2 if dtype == "bool" else 10, shape)
    return (values / 4 if dtype.startswith("float") else values).astype(dtype)


def grown(shape, seed):
    """The shape itself for the first seeds, and then others. Extents that are equal, or 1, mostly stay so."""
    return [
        n if seed < CALLS else n + random.Random(seed * 100 + n).choice([0, 0, 0, 1, 2, 5] if n > 1 else [0] * 7 + [1])
        for n in shape
    ]


def calls(new_sizes):
    """The seeds of a program's calls."""
    return range(CALLS - 1, CALLS + CALLS_ON_NEW_SIZES) if new_sizes else range(CALLS)


class Program(NamedTuple):
    """`source` defines `arguments(seed)` and `program`."""

    source: str

    def load(self, names):
        filename = f"<program {hash(self.source):x}>"
        linecache.cache[filename] = (len(self.source), None, self.source.splitlines(keepends=True), filename)
        names = {"__name__": "generated", **names}
        exec(compile(self.source, filename, "exec"), names)
        return names["program"], names["arguments"]


class Writer:
    """Writes one program. The tables are templates, whose fields are the methods of the same names.

    `{x}` is one variable throughout a statement, and the other fields are made to suit it.
    """

    NAMES: ClassVar = {"np": np, "sample": sample, "grown": grown}
    DTYPES = ("float32", "float32", "float64", "int32", "int64", "uint8", "int16", "bool")
    LAYOUTS = ("{}", "{}", "{}", "np.asfortranarray({})", "{}[::-1]", "{}.repeat(2, -1)[..., ::2]")
    ALIASES = ("{}", "{}[::-1]", "{}.T", "{}[1:]", "{}[..., ::2]")
    VIEWS = (
        "{x}", "{x}[{index}]", "{x}[{index}]", "{x}.T", "{x}.transpose({order})", "np.moveaxis({x}, {axis}, 0)",
        "np.flip({x}, {axis})", "{x}[..., None]", "{x}.squeeze()", "np.rot90({x})", "np.atleast_2d({x})",
        "np.array_split({x}, 2, {axis})[1]", "np.asarray({x})", "{x}.diagonal()",
        "np.lib.stride_tricks.sliding_window_view({x}, 2, {axis})", "np.broadcast_to({x}, (2, *{x}.shape))",
        # Whether these copy depends on strides or dtype.
        "{x}.reshape({reshaped})", "{x}.reshape({reshaped})", "{x}.reshape({reshaped}, order='F')", "{x}.ravel()",
        "{x}.ravel('F')", "np.ascontiguousarray({x})", "{x}.astype({dtype}, copy=False)",
    )  # fmt: skip
    ALLOCATIONS = (
        "np.zeros({shape}, {dtype})", "np.ones({shape}, {dtype})", "np.full({shape}, {scalar})", "np.zeros_like({x})",
        "np.ones_like({x}, dtype={dtype})", "np.full_like({x}, {scalar})", "np.zeros({shape}, {dtype}, order='F')",
        "{x}.copy()", "np.array({x})", "{x}.flatten()", "np.arange({x}.size).reshape({x}.shape)",
    )  # fmt: skip
    COMPUTATIONS = (
        "{x} {arithmetic} {operand}", "{x} {arithmetic} {operand}", "{scalar} {arithmetic} {x}", "{x} / 4", "-{x}",
        "abs({x})", "{whole} // {divisor}", "{whole} % {divisor}", "{whole} & {operand}", "{whole} ^ {operand}",
        "{whole} >> 1", "~{whole}", "{mask}", "({mask}) | ({mask})", "np.where({mask}, {x}, {operand})",
        "np.{ufunc}({x}, {operand})", "np.clip({x}, 1, 5)", "np.floor({x})", "np.round({x})", "np.sign({x})",
        "{x}.astype({dtype})", "np.concatenate([{x}, {peer}], {axis})", "np.stack([{x}, {peer}], {axis})",
        "np.hstack([{x}, {peer}])", "np.pad({x}, (1, 2), {pad_mode})", "np.roll({x}, {scalar_int}, {axis})",
        "np.tile({x}, 2)", "{x}.repeat(2, {axis})", "np.tril({x})", "np.diff({x}, axis={axis})",
        "np.delete({x}, 0, {axis})", "{x}[{fancy}]", "{x}[{fancy}]",
        "np.take_along_axis({x}, {x}.argmax(-1, keepdims=True), -1)", "{x}.ravel()[{any}.astype(np.int64) % {x}.size]",
        "{x}.{reduction}({axis})", "{x}.{reduction}({axis}, keepdims=True)", "{x}.{reduction}()", "{whole}.sum({axis})",
        "{x} - {x}.max({axis}, keepdims=True)", "np.clip({x}, 0, 9).round().sum({axis})",
        "np.cumsum({x}, {axis})", "{x}.cumsum()", "np.maximum.accumulate({x}, {axis})", "np.isin({x}, [1, 4, 5])",
        "{whole}[..., :3] @ np.arange(6).reshape(3, 2)", "np.add.outer({x}[..., 0], np.arange(3))",
    )  # fmt: skip
    BREAKS = (
        "np.sort({x}, {axis})", "np.argsort({x}, {axis}, kind='stable')", "{whole} @ {whole}.swapaxes(-1, -2)",
        "np.subtract.accumulate({whole})", "np.nonzero({x})[0]", "{x}[{mask}]", "np.unique({x})",
        "{x} + int({x}.argmax())",
    )  # fmt: skip
    WRITES = (
        "{x}[{index}] = {scalar}", "{x}[{region}] = {filling}", "{x}[{region}] = {filling}",
        "{x}[{region}] {arithmetic}= {filling}", "{x} {arithmetic}= {operand}", "{x}[...] = {peer}",
        "{x}[1:] = {x}[:-1]", "{x}[:-1] += {x}[1:]", "{x}[...] = {x}[::-1]", "{x}[0], {x}[-1] = {x}[-1], {x}[0]",
        "{x}[{mask}] = {scalar}", "{x}[{mask}] += 1", "{x}[{fancy}] = {scalar}", "{x}[{fancy}] += 1",
        "{x}[[-1, 0]] = {x}[:2]", "np.{ufunc}({peer}, {operand}, out={x})", "np.add({x}, 1, out={x}, where={mask})",
        "np.clip({x}, 1, 5, out={x})", "np.copyto({x}, {operand})", "np.copyto({x}, {peer}, where={mask})",
        "{x}.fill({scalar})", "for i in range(min(len({x}), 3)):\n    {x}[i] += i",
        "{new} = np.empty_like({x})\n{new}[:1] = {scalar}\n{new}[1:] = {x}[:-1]",
        "{new} = np.empty((2, *{x}.shape), {dtype})\n{new}[0] = {x}\n{new}[1] = {operand}",
    )  # fmt: skip
    BREAKING_WRITES = ("{x}.sort({axis})", "np.cumsum({whole}, {axis}, out={whole})")
    RESULTS = 2  # at most, beside the last variable
    CONDITIONS = ("{x}.ravel()[0] > 0", "{x}.argmax() % 2", "({x}.ravel()[:2] > 1).any()")

    def __init__(self, rng):
        self.rng, self.setup, self.lines = rng, [], []
        self.parameters = []
        self._choose_arguments()
        self._replay()

    def write(self):
        may_break = self.rng.random() < 0.35
        wanted = self.rng.randint(2, 9)
        for _ in range(8 * wanted):
            if len(self.lines) < wanted:
                self._try(may_break)
        results = list(self.variables)[-1:] + self.rng.choices(
            list(self.variables), k=self.rng.randint(0, self.RESULTS)
        )
        returned = self.rng.choice(["{}", "{}", "[{}]", "{{'parts': ({},)}}"]).format(", ".join(results))
        body = "\n".join([*self.lines, f"return {returned}"]).replace("\n", "\n    ")
        return Program(f"{self._arguments_source()}\n\ndef program({', '.join(self.parameters)}):\n    {body}\n")

    def is_array(self, value):
        return isinstance(value, np.ndarray | np.generic)

    def allows(self, table):
        """Whether a statement from this table has a defined meaning for the chosen variable."""
        return True

    def _operands(self, table, template):
        """The variables that a statement may read. A negative float has no defined value in an unsigned array."""
        if table is self.WRITES and ("uint8" in str(self.value.dtype) or "{dtype}" in template):
            return {name: x for name, x in self.variables.items() if name == self.name or "float" not in str(x.dtype)}
        return self.variables

    def _choose_arguments(self):
        rng = self.rng
        shape = tuple(rng.choice([1, 2, 3, 4, 4, 6, 9, 17]) for _ in range(rng.choice([1, 2, 2, 3])))
        for name in "abc"[: rng.randint(1, 3)]:
            if self.parameters and rng.random() < 0.25:
                made = rng.choice(self.ALIASES).format(rng.choice(self.parameters))
            else:
                own = shape if rng.random() < 0.7 else shape[rng.randrange(len(shape)) :]
                made = rng.choice(self.LAYOUTS).format(
                    f"sample(generator, grown({own}, seed), {rng.choice(self.DTYPES)!r})"
                )
            self.setup.append(f"{name} = {made}")
            self.parameters.append(name)
        self.setup.append("k = int(generator.integers(1, 3))")
        self.parameters.append("k")

    def _arguments_source(self):
        lines = ["generator = np.random.default_rng(seed)", *self.setup, f"return {', '.join(self.parameters)}"]
        return "def arguments(seed):\n" + "".join(f"    {line}\n" for line in lines)

    def _replay(self):
        """Brings the sample variables to the state after the statements that were kept."""
        self.state = dict(self.NAMES)
        exec(self._arguments_source(), self.state)
        self.state.update(zip(self.parameters, self.state["arguments"](0)))
        exec("\n".join(self.lines), self.state)

    @property
    def variables(self):
        return {name: value for name, value in self.state.items() if self.is_array(value)}

    def _try(self, may_break):
        rng, names = self.rng, list(self.variables)
        self.name, self.fresh = rng.choice(names + names[-2:] * 2), f"v{len(self.lines)}"
        self.value = self.state[self.name]
        tables = [self.VIEWS] * 2 + [self.ALLOCATIONS] + [self.COMPUTATIONS] * 3 + [self.WRITES] * 3
        table = rng.choice(tables + [self.BREAKS, self.BREAKS, self.BREAKING_WRITES, self.CONDITIONS] * may_break)
        if not self.allows(table):
            return
        template = rng.choice(table)
        self.operands = self._operands(table, template)
        if table is self.CONDITIONS:
            taken, otherwise = rng.choices(self.VIEWS + self.COMPUTATIONS[:3], k=2)
            template = f"if {template}:\n    {{new}} = {taken}\nelse:\n    {{new}} = {otherwise}"
        elif table not in (self.WRITES, self.BREAKING_WRITES):
            template = "{new} = " + template
        try:
            statement = template.format_map(self)
            exec(statement, self.state)
            fits = all(math.prod(value.shape) <= LARGEST for value in self.variables.values())
        except (ArithmeticError, AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            fits = False
        if fits:
            self.lines.append(statement)
        else:
            self._replay()

    def __getitem__(self, field):
        return getattr(self, field)()

    def x(self):
        return self.name

    def new(self):
        return self.fresh

    def any(self):
        return self.rng.choice(list(self.operands))

    def whole(self):
        if "float" in str(self.value.dtype):
            raise TypeError("needs whole numbers")
        return self.name

    def shape(self):
        return tuple(extent + self.rng.choice([0, 0, 2]) for extent in self.value.shape)

    def dtype(self):
        # A negative float has no defined unsigned value.
        unsafe = "uint8" if "float" in str(self.value.dtype) else None
        return self.spell_dtype(self.rng.choice([dtype for dtype in self.DTYPES if dtype != unsafe]))

    def spell_dtype(self, name):
        return f"np.{name}"

    def axis(self):
        return self.rng.randrange(-self.value.ndim, self.value.ndim)

    def order(self):
        return tuple(self.rng.sample(range(self.value.ndim), self.value.ndim))

    def reshaped(self):
        size = math.prod(self.value.shape)
        factor = self.rng.choice([factor for factor in range(1, 10) if size % factor == 0])
        return self.rng.choice([(-1,), (factor, -1), (-1, factor), tuple(self.value.shape)[::-1]])

    def scalar_int(self):
        return self.rng.choice(["0", "1", "2", "3", "-2", "k"])

    def scalar(self):
        return self.rng.choice([self.scalar_int(), self.scalar_int(), "0.5", "1.25", "True"])

    def arithmetic(self):
        return self.rng.choice("++-*")

    def ufunc(self):
        return self.rng.choice(["add", "subtract", "multiply", "maximum", "minimum"])

    def reduction(self):
        return self.rng.choice(["max", "min", "argmax", "argmin", "any", "all"])

    def pad_mode(self):
        return repr(self.rng.choice(["constant", "edge", "reflect", "wrap", "symmetric"]))

    def shaped_like(self, shape):
        """A variable, or a corner of one, that has this shape."""
        found = []
        for name, value in self.operands.items():
            if value.shape == shape:
                found += [name, name]
            elif value.ndim == len(shape) and all(have >= need for have, need in zip(value.shape, shape)):
                corner = (self.rng.choice([f":{need}", f"{have - need}:"]) for have, need in zip(value.shape, shape))
                found.append(f"{name}[{', '.join(corner)}]")
        return self.rng.choice(found)

    def peer(self):
        return self.shaped_like(self.value.shape)

    def operand(self):
        return self.rng.choice([self.scalar, self.peer, self.peer, self.any])()

    def divisor(self):
        """A whole number, often 0. A float would lead to NaN, which no integer type can hold."""
        return self.rng.choice([self.scalar_int(), f"{self.peer()}.astype(np.int16)"])

    def mask(self):
        return f"{self.peer()} {self.rng.choice(['>', '<=', '==', '!='])} {self.rng.choice([self.scalar, self.peer])()}"

    def step(self):
        return self.rng.choice([2, 3, -1, -2])

    def index(self):
        def part(extent):
            low, high = sorted(self.rng.choices(range(extent + 1), k=2))
            return self.rng.choice(
                [":", f"{low}:{high + 1}", f"{low}:", f":{high or -1}", f"::{self.step()}", f"{low - 1}", "k:", "None"]
            )

        return ", ".join(part(extent) for extent in self.value.shape[: self.rng.randint(1, 3)]) or "..."

    def region(self):
        """An index, for which `filling` then gives a value."""
        index = self.index()
        self.region_shape = eval(f"{self.name}[{index}].shape", self.state)
        return index

    def filling(self):
        return self.shaped_like(self.region_shape[self.rng.random() < 0.2 :])

    def fancy(self):
        count = self.rng.randint(1, 4)
        lists = [str([self.rng.randrange(-n, n) for _ in range(count)]) for n in self.value.shape[:3]]
        kept = self.rng.randrange(len(lists))
        return ", ".join(part if axis == kept or self.rng.random() < 0.5 else ":" for axis, part in enumerate(lists))


def check_program(seed, describe=False, new_sizes=False):
    """Checks one program. With `describe`, also says how it fuses."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        program = Writer(random.Random(seed)).write()
        function, arguments = program.load(Writer.NAMES)
        views = seed % 4 == 0
        try:
            fused = rs.fuse(function, views=views)
            # NumPy's own choice between 0.0 and -0.0 in `maximum` and `clip` depends on the CPU and on strides.
            differential.compare(fused, function, arguments, calls(new_sizes), zero_signs=False)
        except Exception as error:
            error.add_note(f"# seed {seed}, views={views}\n{program.source}")
            raise
        return differential.how_it_fuses(function, arguments(0), {}, views=views) if describe else None


def run_many(check, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--backend", default="llvm")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--frames", type=int, default=3, help="how much of each traceback to print")
    parser.add_argument("--new-sizes", action="store_true", help="give each call of a program other extents")
    options = parser.parse_args()
    check = functools.partial(check, new_sizes=True) if options.new_sizes else check
    kinds, reasons = collections.Counter(), collections.Counter()
    with rs.config(backend=options.backend):
        for seed in range(options.first_seed, options.first_seed + options.programs):
            try:
                fusion = check(seed, describe=True)
            except Exception:
                traceback.print_exc(-options.frames, sys.stdout)
                fusion = differential.Fusion("wrong")
            kinds[fusion.kind] += 1
            reasons[fusion.reason.partition("(<program")[0][:100]] += bool(fusion.reason)
    for reason, count in (+reasons).most_common(15):
        print(f"{count:6} {reason}")
    print(", ".join(f"{kind}: {count} ({count / options.programs:.0%})" for kind, count in kinds.most_common()))
    sys.exit(kinds["wrong"] > 0)


if __name__ == "__main__":
    run_many(check_program, __doc__)
