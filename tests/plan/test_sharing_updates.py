import numpy as np

import restride as rs


def step(weights, gradient, mean, variance):
    mean[...] = 0.9 * mean + 0.1 * gradient
    variance[...] = 0.99 * variance + gradient * gradient
    weights[...] = 0.5 * weights - mean / np.sqrt(variance)


def test_updates_that_have_any_read_in_common_share_one_pass(backend):
    ours, theirs = (list(np.random.default_rng(0).random((4, 70, 90), np.float32).copy()) for _ in range(2))
    ours = [array.copy() for array in ours]
    assert rs.fuse(step).explain(*ours).passes == 1 or backend not in ("llvm", "numpy")
    rs.fuse(step)(*ours)
    step(*theirs)
    np.testing.assert_array_equal(ours, theirs)
