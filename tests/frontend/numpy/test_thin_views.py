"""A row that a line spreads is copied first, which must not show."""

import numpy as np

import restride as rs


def test_a_broadcast_row_leaves_the_order_of_axes_to_the_other_operand():
    def shifted(volume, table):
        return volume + np.broadcast_to(table[:64, :1], (64, 64))

    arguments = np.ones((64, 64, 64), order="F"), np.ones((600, 600))
    assert rs.fuse(shifted, strict=True)(*arguments).strides == shifted(*arguments).strides
