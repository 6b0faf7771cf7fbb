"""`conform`: search for the smallest call on which an operator and a dialect function differ."""

import copy
import inspect
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._support.dtypes import Array, DType, as_dtype
from restride._support.trees import leaves_of
from restride.runtime import config
from restride.testing._calls import computed, difference
from restride.testing._domains import DOMAINS, Domain

_REFUSALS = (ValueError, IndexError, TypeError)


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    args: tuple[Any, ...]

    def data(self) -> Array:
        """Distinct values, none of them 0. Bytes count down from the top, so that their sums wrap."""
        numbers = np.arange(math.prod(self.shape)).reshape(self.shape)
        narrow = self.dtype.kind in "iu" and self.dtype.itemsize == 1
        return np.asarray(np.iinfo(self.dtype).max - numbers % 127 if narrow else numbers + 1).astype(self.dtype)

    def size(self) -> tuple[int, ...]:
        numbers = [abs(2 * leaf - (leaf < 0)) for leaf in leaves_of(self.args) if isinstance(leaf, int)]
        cells = math.prod(max(extent, 1) for extent in self.shape)
        return cells, len(self.shape), sum(self.shape), len(numbers), sum(numbers)


def conform(
    implementation: Callable[..., Any],
    reference: Callable[..., Any],
    *,
    cases: int = 2000,
    seed: int = 0,
    dtypes: Sequence[Any] | None = None,
) -> None:
    """Assert that `implementation` behaves as the dialect function `reference` does, on many seeded small calls.

    It gets a NumPy array, then each of the reference's other arguments by position, as Python ints and lists.
    Raising is behaviour too: both must refuse, with any exception, or both must give the same array. The
    `AssertionError` shows the smallest call found on which they differ.
    """
    if reference not in DOMAINS:
        raise TypeError(f"conform: the reference must be one of {', '.join(map(_name, DOMAINS))}, not {reference!r}")
    domain, rng = DOMAINS[reference], random.Random(seed)
    kinds = list(map(as_dtype, domain.dtypes if dtypes is None else dtypes))
    if cases < 1 or not kinds:
        raise ValueError(f"conform: it needs at least one case and one dtype, not {cases} and {kinds}")
    drawn = ((domain.draw(rng), rng.choice([kinds[0], rng.choice(kinds)])) for _ in itertools.count())
    defined = (Case(tuple(shape), dtype, args) for (shape, args), dtype in drawn if domain.defines(shape, *args))

    def first_failure(candidates: Any) -> tuple[Case, str] | None:
        reports = ((case, _disagreement(implementation, reference, case)) for case in candidates)
        return next(((case, report) for case, report in reports if report), None)

    def size(case: Case) -> tuple[int, ...]:
        return (*case.size(), kinds.index(case.dtype))

    found = first_failure(sorted(itertools.islice(defined, cases), key=size))
    while found:
        case, report = found
        near = [case._replace(dtype=kinds[0]), *_simpler(case, domain)]
        smaller = [other for other in near if size(other) < size(case) and domain.defines(other.shape, *other.args)]
        found = first_failure(sorted(smaller, key=size))
        if not found:
            raise AssertionError(report)


def _disagreement(implementation: Callable[..., Any], reference: Callable[..., Any], case: Case) -> str | None:
    with config(backend="numpy"):  # compiling a kernel for each case would take far longer than running it
        expected = _outcome(reference, case, _REFUSALS)
    actual = _outcome(implementation, case, (Exception,))
    if isinstance(actual, Exception) and isinstance(expected, Exception):
        return None
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        problem: str | None = "only one of them refuses"
    elif (problem := difference(actual, expected)) is None:
        return None
    data, *names = inspect.signature(reference).parameters
    return "\n".join(
        [
            f"The smallest disagreement found with {_name(reference)}: {problem}",
            f"  {data} = {_shown(case.data())}",
            "  " + ", ".join(f"{name}={value!r}" for name, value in zip(names, case.args)),
            f"  implementation: {_shown(actual)}",
            f"  reference:      {_shown(expected)}",
        ]
    )


def _outcome(function: Callable[..., Any], case: Case, refusals: tuple[type[Exception], ...]) -> Array | Exception:
    try:
        return computed(function(case.data(), *copy.deepcopy(case.args)))
    except refusals as refusal:
        return refusal


def _shown(outcome: Array | Exception) -> str:
    if isinstance(outcome, Exception):
        return f"raises {type(outcome).__name__}: {outcome}"
    return f"{outcome.tolist()} ({outcome.dtype}, shape {outcome.shape})"


def _name(function: Callable[..., Any]) -> str:
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def _simpler(case: Case, domain: Domain) -> Iterator[Case]:
    """Cases one step away. A shape and its arguments often have to shrink together to keep a fault in view."""
    shapes = [case.shape, *[tuple(shape) for shape in _simpler_lists(list(case.shape)) if min(shape, default=0) >= 0]]
    together = [tuple([_nearer(arg) for arg in case.args]), *_without_an_entry(case.args)]
    for shape, args in itertools.product(shapes, [case.args, *together]):
        yield Case(shape, case.dtype, args)
    for position, arg in enumerate(case.args):
        options = [None, *_simpler_lists(arg)] if isinstance(arg, list) else _simpler_ints(arg)
        for option in options:
            if option is not None or position in domain.optional:
                args = (*case.args[:position], option, *case.args[position + 1 :])
                yield Case(case.shape, case.dtype, args)
                yield Case(tuple(domain.refit(case.shape, *args)), case.dtype, args)


def _simpler_ints(value: Any) -> list[int]:
    if not isinstance(value, int):
        return []
    return list(
        dict.fromkeys([0, 1, -1, 2, -2, -value, int(value / 2), _nearer(value), value & (value - 1), 2**31 - 1])
    )


def _simpler_lists(values: list[int]) -> Iterator[list[int]]:
    for position, value in enumerate(values):
        for replacement in ([], *[[simpler] for simpler in _simpler_ints(value)]):
            yield [*values[:position], *replacement, *values[position + 1 :]]


def _nearer(value: Any) -> Any:
    """One nearer to zero. Signs stay, and so do the extremes, whose exact value may matter."""
    if isinstance(value, list):
        return list(map(_nearer, value))
    return value - (value > 0) + (value < 0) if isinstance(value, int) and 1 < abs(value) < 2**30 else value


def _without_an_entry(args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    for entry in range(max([len(arg) for arg in args if isinstance(arg, list)], default=0)):
        yield tuple([[*arg[:entry], *arg[entry + 1 :]] if isinstance(arg, list) else arg for arg in args])
