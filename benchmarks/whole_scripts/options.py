"""Option prices by Monte Carlo. Drawing the numbers cannot be fused."""

import numpy as np


def draw(random, paths):
    return random.standard_normal(paths)


def payoff(z, strike, rate=0.03, volatility=0.2):
    price = 100 * np.exp(rate - volatility**2 / 2 + volatility * z)
    return (np.exp(-rate) * np.maximum(price - strike, 0)).mean()


def main():
    random = np.random.default_rng(0)
    for _ in range(20):
        z = draw(random, 2_000_000)
        print([round(payoff(z, strike), 2) for strike in np.linspace(80, 120, 8)])


main()
