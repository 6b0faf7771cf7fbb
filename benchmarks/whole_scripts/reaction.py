"""Gray-Scott patterns, in one long call."""

import numpy as np


def simulate(n, steps):
    u, v = np.ones((n, n)), np.zeros((n, n))
    v[n // 3 : n // 2, n // 3 : n // 2] = 0.25
    for _ in range(steps):
        lu = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u
        lv = np.roll(v, 1, 0) + np.roll(v, -1, 0) + np.roll(v, 1, 1) + np.roll(v, -1, 1) - 4 * v
        reacted = u * v * v
        u += 0.16 * lu - reacted + 0.035 * (1 - u)
        v += 0.08 * lv + reacted - 0.1 * v
    return v


print(simulate(700, 300).mean().round(6))
