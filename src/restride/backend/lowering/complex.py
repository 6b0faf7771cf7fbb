"""Complex arithmetic on pairs of floats."""

from restride.backend.lowering.writer import Parts, where


def equal(x: Parts, y: Parts) -> Parts:
    return (x[0].equals(y[0]).op("and", x[1].equals(y[1])),)


def multiply(x: Parts, y: Parts) -> Parts:
    (a, b), (c, d) = x, y
    return a * c - b * d, a * d + b * c


def divide(x: Parts, y: Parts) -> Parts:
    """Smith's method scales by the larger part of the divisor, so that no product overflows needlessly."""
    (a, b), (c, d) = x, y
    tall = c.writer.magnitude(c) < d.writer.magnitude(d)
    large, small, first, second = (where(tall, *pair) for pair in ((d, c), (c, d), (b, a), (a, b)))
    ratio = small / large
    scale = 1 / (large + small * ratio)
    crossed = where(tall, b * ratio - a, b - a * ratio)
    zero = large.equals(0)
    results = (first + second * ratio) * scale, crossed * scale
    return tuple(where(zero, part / 0, result) for part, result in zip(x, results))
