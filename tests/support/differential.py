"""Compares a fused function with its plain self, call by call. The plain function is the oracle."""

import dataclasses
import random
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import restride as rs

ROUNDING_STEPS = 128
"""How far a rounded result may stray, in units of the last place of its array's largest value."""


def leaves(value, path):
    """Every part of a nested value beside its path. A container is listed as its type, before its contents."""
    if isinstance(value, Mapping):
        parts = [(f"{path}[{key!r}]", part) for key, part in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"{path}[{place}]", part) for place, part in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(f"{path}.{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        return [(path, value)]
    return [(path, type(value)), *(leaf for inner, part in parts for leaf in leaves(part, inner))]


def assert_same_values(got, expected, path, epsilon=0.0, zero_signs=True):
    """With an `epsilon` of 0 the bits must agree, except for those that tell one NaN from another."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (
        f"{path} is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    )
    if expected.dtype.kind == "c":
        assert_same_values(got.real, expected.real, f"{path}.real", epsilon, zero_signs)
        assert_same_values(got.imag, expected.imag, f"{path}.imag", epsilon, zero_signs)
        return
    same = got == expected
    if expected.dtype.kind == "f":
        if epsilon:
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            with np.errstate(all="ignore"):
                same |= np.abs(got - expected) <= ROUNDING_STEPS * max(epsilon, np.finfo(got.dtype).eps) * largest
        elif zero_signs:
            same &= np.signbit(got) == np.signbit(expected)
        same |= np.isnan(got) & np.isnan(expected)
    if not np.all(same):
        first = tuple(np.argwhere(~same)[0].tolist())
        raise AssertionError(
            f"{path} differs in {np.sum(~same)}/{same.size} cells: {got[first]!r} at {first}, not {expected[first]!r}"
        )


def assert_same(got, expected, epsilon=0.0, zero_signs=True):
    """Compares two lists from `leaves`."""
    for (got_path, ours), (path, theirs) in zip(got, expected):
        assert got_path == path, f"found {got_path} in place of {path}"
        assert type(ours) is type(theirs), f"{path} is a {type(ours)}, not a {type(theirs)}"
        if isinstance(theirs, np.ndarray | np.generic | float) or hasattr(theirs, "__array_interface__"):
            assert_same_values(np.asarray(ours), np.asarray(theirs), path, epsilon, zero_signs)
        else:
            assert ours == theirs, f"{path} is {ours!r}, not {theirs!r}"
    assert len(got) == len(expected), f"there are {len(got)} parts, not {len(expected)}"


def coarsest_epsilon(parts):
    """The precision of the narrowest float among `leaves`, which bounds that of all that is computed from it."""
    floats = [part.dtype for _, part in parts if isinstance(part, np.ndarray | np.generic) and part.dtype.kind in "fc"]
    return max((float(np.finfo(dtype).eps) for dtype in floats), default=float(np.finfo(float).eps))


def observe(function, arguments, seed):
    """All that a caller sees of one call: its result or its exception, its arguments after it, and the next draws."""
    random.seed(seed)
    np.random.seed(seed)
    try:
        outcome = {"result": function(*arguments)}
    except Exception as error:
        outcome = {"error": error}
    return outcome | {"arguments": arguments, "draws": (random.random(), np.random.random())}


def assert_same_outcome(got, expected):
    """Both calls return, or both raise one kind of exception. Takes the exceptions out of the observations."""
    ours, theirs = got.pop("error", None), expected.pop("error", None)
    if ours is not None and not isinstance(ours, type(theirs)):
        raise AssertionError(f"raised {ours!r}, where the plain function gives {theirs or 'a result'!r}") from ours
    assert (ours is None) == (theirs is None), f"returned, where the plain function raises {theirs!r}"


def compare(fused, plain, make_arguments, seeds, *, rounds=False, zero_signs=True):
    """Calls both functions on fresh arguments for each seed. `rounds` allows for float sums and transcendentals.

    Comparing waits for the last call, so that a result whose memory a later call reuses is caught.
    """
    calls = [[observe(function, make_arguments(seed), seed) for function in (fused, plain)] for seed in seeds]
    for number, (got, expected) in enumerate(calls, 1):
        assert_same_outcome(got, expected)
        got, expected = leaves(got, f"call {number}"), leaves(expected, f"call {number}")
        assert_same(got, expected, coarsest_epsilon(expected) if rounds else 0.0, zero_signs)


class Fusion(NamedTuple):
    """How a call runs: `whole`, with `breaks`, `plain`, or `refused` with an exception."""

    kind: str
    reason: str = ""


def how_it_fuses(function, arguments, options, **fuse_options):
    try:
        explanation = rs.fuse(function, **fuse_options).explain(*arguments, **options)
    except Exception as error:
        return Fusion("refused", repr(error))
    breaks = explanation.breaks
    if breaks and not explanation.passes:
        return Fusion("plain", str(breaks[0]))
    if breaks:
        first = breaks[0]
        return Fusion("breaks", f"{first.operation}: {first.reason} ({first.filename.rpartition('/')[2]}:{first.line})")
    return Fusion("whole")
