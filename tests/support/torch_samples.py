"""PyTorch's own samples of each operator (`OpInfo`), fused and plain: `python -m tests.support.torch_samples`."""

import argparse
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_ways import captured

import restride as rs

CALLS = 3  # the first only records the operator
UNFILLED = ("empty", "resize")


def outcome(function, sample, needs_gradient):
    """The results and the arguments after a call, with the gradients of the results' sum. Or the type of its error."""

    def copy(x):
        dense = x.layout == torch.strided and 0 not in x.stride()
        made = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x.detach()) if dense else x.detach()
        return made.requires_grad_(x.requires_grad)

    first, args, kwargs = tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    try:
        results = tree_leaves(function(first, *args, **kwargs))
        given = [x for x in tree_leaves((first, args, kwargs)) if isinstance(x, torch.Tensor)]
        tracked = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad and x.is_floating_point()]
        gradients = ()
        if needs_gradient and tracked:
            total = sum(x.sum() for x in tracked)
            gradients = torch.autograd.grad(total, [x for x in given if x.requires_grad], materialize_grads=True)
    except Exception as error:
        return type(error)
    return results, given, gradients


def check(actual, expected):
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected, f"{actual} for {expected}"
        return
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert repr(ours) == repr(theirs)
            continue
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if theirs.dtype == torch.float32 else {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
    for ours, theirs in zip(actual[0], expected[0]):
        if isinstance(theirs, torch.Tensor) and theirs.layout == torch.strided:
            assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", nargs="+", default=[""], help="the beginnings of names")
    options = parser.parse_args()
    dtype, samples, failures, fused_samples = getattr(torch, options.dtype), 0, 0, 0
    warnings.simplefilter("ignore")
    for op in op_db:
        if not op.name.startswith(tuple(options.only)) or any(word in op.name for word in UNFILLED):
            continue
        needs_gradient = (
            op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
        )
        for sample in op.sample_inputs("cpu", dtype, needs_gradient) if dtype in op.supported_dtypes("cpu") else ():
            samples, fused = samples + 1, rs.fuse(lambda *args, op=op.op, **kwargs: op(*args, **kwargs))
            expected = outcome(op.op, sample, needs_gradient)
            try:
                with captured(options.backend) as counts:
                    for _ in range(CALLS):
                        check(outcome(fused, sample, needs_gradient), expected)
                fused_samples += counts["kernels"] > 0
            except AssertionError as error:
                failures += 1
                print(op.full_name, sample.summary()[:200], str(error)[:300], sep="\n  ", flush=True)
    print(f"{samples - failures:,} of {samples:,} samples agree, of which {fused_samples:,} ran a kernel")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
