"""Simulation kernels under `fuse`, beside NumPy, JAX and Numba: `python -m benchmarks.simulations`."""
