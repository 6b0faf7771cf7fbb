"""Writes src/restride/backend/lowering/coefficients.py, and prints each polynomial's error. It needs mpmath.

Each fit is Lawson's method: least squares, in which the points with the largest errors gain weight until the errors
are level. Coefficients are then rounded one at a time, and the later ones are fitted again to make up for it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpmath import atan, atanh, cos, erf, erfc, expm1, log, lu_solve, matrix, mp, mpf, pi, sin, sqrt

mp.dps = 120
POINTS, ROUNDS = 160, 12
ERF_SATURATES = {4: 4, 8: 6}
DESTINATION = Path(__file__).parents[1] / "src/restride/backend/lowering/coefficients.py"


class Fit(NamedTuple):
    """`P(t)` is to equal `target(t)` on `interval`. Its error times `weight(t)` is the result's relative error."""

    name: str
    formula: str
    target: Callable
    weight: Callable
    interval: tuple[float, float]
    terms: tuple[int, int]  # for float32 and for float64


def of_root(function):
    return lambda t: function(sqrt(t))


FITS = [
    Fit(
        "EXP",
        "exp(t) = 1 + t + t**2 P(t)",
        lambda t: (expm1(t) - t) / t**2,
        lambda t: t**2 / expm1(t),
        (-0.347, 0.347),
        (5, 11),
    ),
    Fit("EXP2", "2**t = 1 + t P(t)", lambda t: (2**t - 1) / t, lambda t: t / 2**t, (-0.501, 0.501), (6, 11)),
    Fit(
        "LOG",
        "log(1 + t) = t + t**2 P(t)",
        lambda t: (log(1 + t) - t) / t**2,
        lambda t: t**2 / log(1 + t),
        (-0.293, 0.4143),
        (8, 0),
    ),
    Fit(
        "LOG2_TAIL",
        "2 atanh(s) / log(2) = 2 s / log(2) + s**3 P(s**2)",
        of_root(lambda s: 2 * (atanh(s) - s) / s**3 / log(2)),
        lambda t: t * log(2) / 2,
        (0, 0.02944),
        (4, 0),
    ),
    Fit(
        "ATANH",
        "2 atanh(s) = 2 s + s**3 P(s**2)",
        of_root(lambda s: 2 * (atanh(s) - s) / s**3),
        lambda t: t / 2,
        (0, 0.02944),
        (0, 7),
    ),
    Fit(
        "ATANH_TAIL",
        "3 atanh(s) = 3 s + s**3 + s**5 P(s**2)",
        of_root(lambda s: (3 * (atanh(s) - s) - s**3) / s**5),
        lambda t: t**2 / 3,
        (0, 0.02944),
        (0, 8),
    ),
    Fit(
        "SIN",
        "sin(r) = r + r**3 P(r**2)",
        of_root(lambda r: (sin(r) - r) / r**3),
        of_root(lambda r: r**3 / sin(r)),
        (0, 0.617),
        (3, 6),
    ),
    Fit(
        "COS",
        "cos(r) = 1 + r**2 P(r**2)",
        of_root(lambda r: (cos(r) - 1) / r**2),
        of_root(lambda r: r**2 / cos(r)),
        (0, 0.617),
        (4, 7),
    ),
    Fit(
        "ARCTAN",
        "arctan(r) = r + r**3 P(r**2)",
        of_root(lambda r: (atan(r) - r) / r**3),
        of_root(lambda r: r**3 / atan(r)),
        (0, 1),
        (8, 20),
    ),
    Fit(
        "ERF",
        "erf(r) = r + r P(r**2), below 1",
        of_root(lambda r: erf(r) / r - 1),
        of_root(lambda r: r / erf(r)),
        (0, 1),
        (0, 12),
    ),
    Fit(
        "ERFC",
        "erf(1 + t) = 1 - 2**P(t), up to where that rounds to 1",
        lambda t: log(erfc(1 + t), 2),
        lambda t: erfc(1 + t) * log(2),
        (0, ERF_SATURATES[8] - 1),
        (0, 17),
    ),
    Fit(
        "LOG_ERFC",
        "erf(r) = -expm1(-r - r P(r)), up to where that rounds to 1",
        lambda r: -log(erfc(r)) / r - 1,
        lambda r: r * erfc(r) / erf(r) + 1e-5,  # the last term keeps the far end from straying
        (0, ERF_SATURATES[4]),
        (9, 0),
    ),
]


def least_squares(points, values, weights, count):
    moments, sums = [mpf(0)] * (2 * count), [mpf(0)] * count
    for point, value, term in zip(points, values, weights):
        for power in range(2 * count):
            moments[power] += term
            if power < count:
                sums[power] += term * value
            term *= point
    return matrix([moments[row : row + count] for row in range(count)]), matrix(sums)


def fitted(fit, count, rounded):
    low, high = map(mpf, fit.interval)
    points = [low + (high - low) * (1 + cos(pi * (n + 0.5) / POINTS)) / 2 for n in range(POINTS)]
    values, scales = [fit.target(t) for t in points], [abs(fit.weight(t)) for t in points]

    def errors(coefficients):
        return [abs(mp.polyval(list(coefficients)[::-1], t) - v) * w for t, v, w in zip(points, values, scales)]

    weights = [scale**2 for scale in scales]
    for _ in range(ROUNDS):
        gram, sums = least_squares(points, values, weights, count)
        found = errors(lu_solve(gram, sums))
        largest = max(found)
        weights = [weight * (error / largest + 0.01) for weight, error in zip(weights, found)]
    chosen = []
    for first in range(count):
        rest = [sums[row] - sum(gram[row, n] * c for n, c in enumerate(chosen)) for row in range(first, count)]
        chosen.append(mpf(float(rounded(float(lu_solve(gram[first:, first:], matrix(rest))[0])))))
    print(f"{fit.name} with {count} terms is within 2**{float(log(max(errors(chosen)), 2)):.1f}")
    return [str(rounded(float(coefficient))) for coefficient in chosen]


def main():
    lines = [
        '"""Polynomials P by the item size of their float, lowest power first. Made by scripts/fit_polynomials.py."""',
        "",
        "# fmt: off",
        "",
        "# From here on, erf rounds to 1.",
        f"ERF_SATURATES = {ERF_SATURATES}",
    ]
    for fit in FITS:
        lines += ["", f"# {fit.formula}", f"{fit.name} = {{"]
        for size, count in zip((4, 8), fit.terms):
            if count:
                texts = fitted(fit, count, np.float32 if size == 4 else np.float64)
                rows = [", ".join(texts[start : start + 4]) for start in range(0, count, 4)]
                lines += [f"    {size}: (", *[f"        {row}," for row in rows], "    ),"]
        lines.append("}")
    DESTINATION.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
