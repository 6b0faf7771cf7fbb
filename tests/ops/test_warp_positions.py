"""Positions in float32 are taken as the numbers that they are."""

import numpy as np
import pytest

import restride as rs


def test_the_nearest_cell_of_a_position_just_below_a_half(backend):
    positions = np.float32([[0.49999997, 0.5, -0.5, 1.4999999]])
    assert rs.warp(np.float32([1, 2, 3]), positions, method="nearest").tolist() == [1, 2, 1, 2]


def test_a_whole_position_far_along_an_axis_is_that_cell(without_compiling):
    x = np.zeros(2**23 + 3, np.uint8)
    x[2**23 + 1] = 1
    assert rs.warp(x, np.float32([[2**23 + 1]]), method="nearest").tolist() == [1]


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "wrap"])
def test_folding_keeps_the_bits_of_a_position(mode, without_compiling):
    x, positions = np.random.default_rng(0).random(4000, np.float32), np.float32([-0.3001, -1.7003])
    expected = np.interp(positions, np.arange(-2, 4002), np.pad(x, 2, mode))
    np.testing.assert_allclose(rs.warp(x, positions[None], mode=mode), expected, atol=2e-7)
