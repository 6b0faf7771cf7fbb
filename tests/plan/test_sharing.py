"""Several results of the same reads."""

import random

import fuzz
import numpy as np
import pytest
from oracle import assert_same

from tests.support.fusing import fuse_to_new

FUNCTIONS = {
    "arithmetic": lambda x: (x * 2, x + 1, x - 3),
    "dtypes": lambda x: (x.astype(np.float64), x.astype(np.uint8), x.astype(np.float16) * 2),
    "one inside another": lambda x: (x, x * 2, x * 2 + 1, x * 2),
    "transposed": lambda x: (x.T * 2, x.T.astype(np.int16)),
    "padded": lambda x: (np.pad(x, 1) + 1, np.pad(x, 1, constant_values=5) * 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.opencl_cases(2)
def test_the_source_is_read_once(name, backend):
    x, function = np.arange(67 * 130, dtype=np.float32).reshape(67, 130) % 200, FUNCTIONS[name]
    plan = fuse_to_new(function).explain(x)
    assert (plan.passes, plan.bytes_read) == (1, x.nbytes)
    assert plan.bytes_written == sum(result.nbytes for result in function(x))
    assert "<svg" in plan._repr_html_()
    for result, expected in zip(fuse_to_new(function)(x), function(x), strict=True):
        assert_same(result, np.ascontiguousarray(expected))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(256, 1024), (515, 513)])
def test_large_results_at_any_alignment(name, shape, on_llvm):
    rng, function = random.Random(0), FUNCTIONS[name]
    x = (np.arange(shape[0] * shape[1], dtype=np.float32) % 200).reshape(shape)
    with fuzz.schedule_like_large_work(rng, 32, streams_from=0):
        fused = fuse_to_new(function)
        outs = tuple(fuzz.guarded(rng, np.empty(each.shape, each.dtype)) for each in function(x))
        for results in (fused(x), fused(x, out=outs)):
            for result, expected in zip(results, function(x), strict=True):
                assert_same(result, np.ascontiguousarray(expected))


def test_passes_count_the_times_that_a_source_is_read():
    x = np.ones((300, 200), np.float32)
    plan = fuse_to_new(lambda x: (x * 2, x.T, x[::-1])).explain(x)
    assert (plan.passes, plan.bytes_read) == (3, 3 * x.nbytes)
    assert fuse_to_new(lambda x: (x[:100], x[100:].T)).explain(x).passes == 1
    assert fuse_to_new(lambda x: (x[:, ::2], x[:, 1::2].T)).explain(x).passes == 1
