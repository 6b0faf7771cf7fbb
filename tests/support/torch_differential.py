"""Compares a fused PyTorch function with eager PyTorch: values, strides, aliasing, writes, state and gradients."""

import torch

from tests.support import differential


def _memory(tensor):
    return tensor.untyped_storage().data_ptr() if tensor.numel() else None


def _layout(tensor, tensors):
    """Strides that matter, and the first tensor that shares its memory, with the distance between them."""
    if not tensor.numel():
        return None
    path, first = next((path, other) for path, other in tensors if _memory(other) == _memory(tensor))
    strides = [stride for stride, extent in zip(tensor.stride(), tensor.shape) if extent > 1]
    return f"strides {strides}, at {tensor.data_ptr() - first.data_ptr()} bytes from {path}"


def _gradients(results, sources):
    results = [result for result in results if result.requires_grad]
    if not results or not sources:
        return []
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randint(-2, 3, result.shape, generator=generator).to(result.dtype) for result in results]
    return list(torch.autograd.grad(results, sources, weights, allow_unused=True, materialize_grads=True))


def _tensors(value, path):
    return [(path, part) for path, part in differential.leaves(value, path) if isinstance(part, torch.Tensor)]


def observe(function, owner, arguments, seed, layouts):
    """All that a caller sees of one call. `owner` is the plain callable, which holds the state if it is a module."""
    is_module = isinstance(owner, torch.nn.Module)
    given = _tensors(arguments, "arguments")
    versions = [tensor._version for _, tensor in given]
    torch.manual_seed(seed)
    seen = differential.observe(function, arguments, seed)
    seen["torch draw"] = torch.rand(1)
    seen["buffers"] = {name: buffer.clone() for name, buffer in owner.named_buffers()} if is_module else {}
    results = _tensors(seen.get("result"), "result")
    seen["requires_grad"] = {path: tensor.requires_grad for path, tensor in given + results}
    if layouts:
        seen["layouts"] = {path: _layout(tensor, given + results) for path, tensor in given + results}
        seen["written"] = [tensor._version > version for (_, tensor), version in zip(given, versions)]
    sources = [tensor for _, tensor in given if tensor.is_leaf] + (list(owner.parameters()) if is_module else [])
    outputs = [tensor for _, tensor in results] + [tensor for _, tensor in given if not tensor.is_leaf]
    try:
        seen["gradients"] = _gradients(outputs, [t for t in sources if t.requires_grad])
    except RuntimeError as error:
        seen["gradients"] = error
    return seen


def _as_arrays(value, path):
    """`leaves`, with each tensor as its type, its dtype and a NumPy array."""
    parts = []
    for inner, part in differential.leaves(value, path):
        if isinstance(part, torch.Tensor):
            values = part.detach().as_subclass(torch.Tensor)
            values = values.float() if values.dtype == torch.bfloat16 else values
            parts += [(inner, f"{type(part).__name__} of {part.dtype}"), (inner, values.numpy(force=True))]
        else:
            parts.append((inner, part))
    return parts


def compare(fuse, load, make_arguments, seeds, *, options=None, rounds=False, layouts=True, zero_signs=True):
    """Like `differential.compare`. `load` is called twice, so that each side has a module of its own."""
    ours, theirs = load(), load()
    fused = fuse(ours)

    def call(function, owner, seed):
        return observe(lambda *given: function(*given, **options or {}), owner, make_arguments(seed), seed, layouts)

    calls = [(call(fused, ours, seed), call(theirs, theirs, seed)) for seed in seeds]
    for number, (got, expected) in enumerate(calls, 1):
        differential.assert_same_outcome(got, expected)
        gradients = got.pop("gradients"), expected.pop("gradients")
        got, expected = _as_arrays(got, f"call {number}"), _as_arrays(expected, f"call {number}")
        epsilon = differential.coarsest_epsilon(expected)
        differential.assert_same(got, expected, epsilon if rounds else 0.0, zero_signs)
        # Eager PyTorch has no gradient where a saved tensor was overwritten, so there is nothing to compare with.
        if not isinstance(gradients[1], RuntimeError):
            if isinstance(gradients[0], RuntimeError):
                raise gradients[0]
            _assert_same_gradients(*gradients, f"call {number}: gradients", epsilon)


def _assert_same_gradients(got, expected, path, epsilon):
    """Gradients are sums, and some cancel to nothing but rounding, so all are judged on the scale of the largest."""
    assert [(g.shape, g.dtype) for g in got] == [(g.shape, g.dtype) for g in expected], f"{path} differ in type"
    if expected:
        ours, theirs = (torch.cat([g.double().flatten() for g in side]).numpy(force=True) for side in (got, expected))
        differential.assert_same_values(ours, theirs, path, epsilon)
