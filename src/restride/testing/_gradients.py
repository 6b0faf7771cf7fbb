"""`check_grad`: the pullback of a function against finite differences of its values."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from restride._support.dtypes import FLOAT64, Array, epsilon_of, is_inexact
from restride.frontend.gradient import vjp
from restride.graph import walk
from restride.testing._calls import Call, computed

_MOST_PROBES = 128


def check_grad(
    fn: Callable[..., Any], inputs: Any, *, step: float | None = None, rtol: float = 1e-4, atol: float = 1e-6
) -> None:
    """Assert that `vjp` of `fn` matches central differences of `fn(*inputs)`, for each array of floats.

    `inputs` is as in `check_output`. Floats are widened to float64. Integer arrays are held fixed, unless there
    is no float: then the first array is the data. Elements that are NaN or infinite are not varied. At a kink, any
    slope between those on its two sides passes.
    """
    if step is not None and not step > 0:
        raise ValueError(f"check_grad: step must be positive, not {step}")
    call = Call(fn, inputs)
    if not call.arrays:
        raise TypeError("check_grad: inputs must hold at least one array")
    varied = [position for position, array in enumerate(call.arrays) if is_inexact(array.dtype)] or [0]
    arrays = [
        array.astype(np.promote_types(array.dtype, FLOAT64)) if position in varied else array
        for position, array in enumerate(call.arrays)
    ]
    # The narrowest float inside `fn` limits what a difference can resolve.
    floats = [node.dtype for node in walk(call.nodes(arrays)) if node.operands and is_inexact(node.dtype)]
    precision = max(map(epsilon_of, [FLOAT64, *floats]))
    step = precision ** (1 / 3) / 4 if step is None else step
    rng = np.random.default_rng(0)
    results, pullback = vjp(call, *arrays)
    if not results:
        raise TypeError("check_grad: fn must return at least one array")
    cotangents = [_cotangent(rng, computed(result)) for result in results]
    gradients = pullback(cotangents)

    def values(position: int, direction: Array, distance: float) -> Array:
        moved = [*arrays[:position], arrays[position] + distance * direction, *arrays[position + 1 :]]
        outputs = list(map(computed, call(*moved)))
        with np.errstate(invalid="ignore"):
            return np.concatenate(
                [(y.astype(complex) * g.astype(complex)).real.ravel() for y, g in zip(outputs, cotangents)]
            )

    for position in varied:
        gradient = computed(gradients[position])
        for direction, magnitude in _probes(rng, arrays[position]):
            probed, distance = direction != 0, step * magnitude
            claimed = float(np.sum(gradient[probed] * direction[probed]).real)
            along = functools.partial(values, position, direction)
            measured, noise = _slope(along, -distance, distance, precision)
            tolerance = atol + rtol * abs(measured) + noise
            if not (abs(claimed - measured) <= tolerance or _at_kink(along, claimed, distance, tolerance)):
                first = tuple(np.argwhere(probed)[0].tolist())
                where = f"element {first}" if probed.sum() == 1 else f"a group of elements that begins at {first}"
                raise AssertionError(
                    f"check_grad: for {where} of array {position}, vjp gives the slope {claimed:.6g} "
                    f"and finite differences give {measured:.6g}"
                )


def _probes(rng: np.random.Generator, array: Array) -> Iterator[tuple[Array, float]]:
    """Directions to move `array` in, each with the magnitude of the elements that it moves, or 1 if that is more.

    Every finite element is moved: alone if the array is small, and otherwise in one of a few random groups.
    """
    groups = np.arange(array.size).reshape(array.shape)
    weights = np.where(np.isfinite(array), np.maximum(abs(array), 1), 0)
    if array.size > _MOST_PROBES:
        groups = rng.permuted(groups) % _MOST_PROBES
        weights = weights * rng.choice([-1, 1], array.shape)
    turn = 0.8 + 0.6j if array.dtype.kind == "c" else 1
    for group in range(min(array.size, _MOST_PROBES)):
        direction = np.where(groups == group, weights, 0)
        if magnitude := float(abs(direction).max()):
            yield np.asarray(direction / magnitude * turn), magnitude


def _cotangent(rng: np.random.Generator, result: Array) -> Array:
    """Weights that are never near zero, and that a half float holds exactly. Integer results have no slope."""
    real, imaginary = rng.integers(32, 128, (2, *result.shape)) / 64 * rng.choice([-1, 1], (2, *result.shape))
    weights = real + 1j * imaginary if result.dtype.kind == "c" else real * is_inexact(result.dtype)
    return np.asarray(weights).astype(result.dtype)


def _slope(along: Callable[[float], Array], start: float, stop: float, precision: float = 0) -> tuple[float, float]:
    """A secant's slope, and how much of it rounding may account for."""
    low, high = along(start), along(stop)
    changed = (low != high) & ~(np.isnan(low) & np.isnan(high))
    noise = 2 * precision * np.sum(np.maximum(abs(low), abs(high)), where=changed)
    return float(np.sum(high[changed] - low[changed]) / (stop - start)), float(noise / (stop - start))


def _at_kink(along: Callable[[float], Array], claimed: float, distance: float, tolerance: float) -> bool:
    """Whether `claimed` lies between the slopes on the two sides. Across a jump, those change with the distance."""
    (left, right), (near_left, near_right) = (
        [_slope(along, 0, side * reach)[0] for side in (-1, 1)] for reach in (distance, distance / 2)
    )
    steady = max(abs(left - near_left), abs(right - near_right)) <= 4 * tolerance
    return steady and min(left, right) - tolerance <= claimed <= max(left, right) + tolerance
