"""The comparisons that the other tests trust must notice each kind of fault."""

import numpy as np
import pytest
import torch

from tests.support import differential, torch_differential


def doubled(x):
    x[0] = 0
    return x * 2


def reusing_its_result(x, result=np.empty((3, 4), np.float32)):  # noqa: B008
    result[...] = doubled(x)
    return result


ARRAY_FAULTS = {
    "last bit": lambda x: np.nextafter(doubled(x), 9),
    "sign of zero": lambda x: np.where(doubled(x) == 0, -0.0, x * 2),
    "dtype": lambda x: doubled(x).astype(float),
    "shape": lambda x: doubled(x)[None],
    "container": lambda x: [doubled(x)],
    "lost write": lambda x: doubled(x.copy()),
    "exception": lambda x: doubled(x)[9],
    "extra draw": lambda x: doubled(x) + 0 * np.random.rand(),
    "reused result": reusing_its_result,
}


def array_arguments(seed):
    return [np.random.default_rng(seed).random((3, 4), np.float32)]


@pytest.mark.parametrize("fault", ARRAY_FAULTS)
def test_a_fault_in_numpy_code_is_noticed(fault):
    with pytest.raises(AssertionError):
        differential.compare(ARRAY_FAULTS[fault], doubled, array_arguments, range(2))


def test_rounding_excuses_only_the_last_bits():
    differential.compare(ARRAY_FAULTS["last bit"], doubled, array_arguments, range(2), rounds=True)
    with pytest.raises(AssertionError):
        differential.compare(lambda x: doubled(x) * 1.0001, doubled, array_arguments, range(2), rounds=True)


TENSOR_FAULTS = {
    "strides": (lambda x: (x.T * 2).contiguous(), lambda x: x.T * 2),
    "aliasing": (lambda x: x.T.clone(), lambda x: x.T),
    "requires_grad": (lambda x: x.detach() * 2, lambda x: x * 2),
    "gradient": (lambda x: x + x.detach(), lambda x: x * 2),
}


@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_a_fault_in_pytorch_code_is_noticed(fault):
    wrong, right = TENSOR_FAULTS[fault]

    def arguments(seed):
        return [torch.from_numpy(*array_arguments(seed)).requires_grad_()]

    torch_differential.compare(lambda function: function, lambda: right, arguments, range(2))
    with pytest.raises(AssertionError):
        torch_differential.compare(lambda _: wrong, lambda: right, arguments, range(2))
