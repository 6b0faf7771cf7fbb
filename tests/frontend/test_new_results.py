"""With `views=False`, results are new and C-contiguous, whichever way a call goes."""

import collections
import sys

import numpy as np
import pytest
from fusing import fuse_to_new
from oracle import assert_same

import restride as rs
from restride._support.trees import leaves_of

KEPT = np.ones((2, 3))


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: x, lambda x: x.T, lambda x: x.T + 1, lambda x: x[1:], lambda x: KEPT, lambda x: KEPT.ravel()),
        *(lambda x: (x + 1).ravel(), lambda x: np.broadcast_to(x + 1, x.shape), lambda x: [y := x + 1, y, y[:1]]),
        lambda x: {"a": (x, x.T), "b": x + 0},
    ],
)
def test_results_are_new_and_c_contiguous(function):

    x, fused = np.arange(6.0).reshape(2, 3), fuse_to_new(function)
    for _ in range(5):
        arrays = leaves_of(fused(x))
        for position, (found, expected) in enumerate(zip(arrays, leaves_of(function(x)), strict=True)):
            assert_same(found, expected)
            assert found.flags.c_contiguous and found.flags.writeable
            assert not any(np.shares_memory(found, other) for other in (x, KEPT, *arrays[:position]))


def mirrored(sample):
    sample["image"], sample["top"] = sample["image"][:, ::-1], sample["image"][:1]
    sample["table"] = KEPT
    return sample


@pytest.mark.parametrize("name", ["auto", "numpy"])
@pytest.mark.parametrize("function", [mirrored, lambda sample: (mirrored(sample), 1)])
def test_what_is_stored_in_a_returned_argument_is_new_and_c_contiguous(function, name):
    x, fused = np.arange(6.0).reshape(2, 3), fuse_to_new(function)
    for _ in range(5):
        sample = {"image": x, "mask": x.T}
        with rs.config(backend=name):
            result = fused(sample)
        assert (result if function is mirrored else result[0]) is sample
        assert sample["mask"].base is x.base
        for key, expected in (("image", x[:, ::-1]), ("top", x[:1])):
            assert_same(sample[key], expected)
            assert sample[key].flags.c_contiguous and not np.shares_memory(sample[key], x)


def test_results_in_a_user_dict_are_c_contiguous():
    fused = fuse_to_new(lambda x: collections.UserDict(pixels=x.T))
    assert all(fused(KEPT)["pixels"].flags.c_contiguous for _ in range(5))


def test_a_large_result_owns_its_data_and_can_be_resized(on_llvm):
    fused, x = rs.fuse(lambda x: x + 1), np.arange(1 << 20, dtype=np.float64)
    for _ in range(3):
        result = fused(x)
    assert result.flags.owndata and result.base is None
    assert sys.platform != "linux" or result.ctypes.data % 64 == 0
    result.resize(1 << 21, refcheck=False)
    np.testing.assert_array_equal(result, np.concatenate([x + 1, x * 0]))
