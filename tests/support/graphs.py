"""Graphs built and run without a front end, for tests of the planner and the backends."""

import numpy as np

import restride as rs
from restride.graph import Reduce
from restride.runtime import Segment


def node_of(value):
    return rs.lazy(value)._node


def reduced(value, axes, op="add"):
    node = node_of(value)
    axes = np.lib.array_utils.normalize_axis_tuple(axes, node.ndim)
    return Reduce((node,), tuple(1 if axis in axes else extent for axis, extent in enumerate(node.shape)), op)


def run(*nodes, outs=None):
    segment = Segment(nodes, frozen=True)
    results = segment.run(segment.held, outs)
    return results[0] if len(nodes) == 1 else results


def explain(*nodes, outs=None):
    segment = Segment(nodes, frozen=True)
    return segment.explain(segment.held, outs)
