"""Dense linear algebra and a scalar loop, where fuse has nothing to give."""

import numpy as np


def solve(random):
    matrix = random.random((900, 900))
    return np.linalg.solve(matrix @ matrix.T, matrix[0])


def collatz(n):
    steps = 0
    while n > 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


random = np.random.default_rng(0)
print(len([solve(random) for _ in range(30)]), max(collatz(n) for n in range(1, 60_000)))
