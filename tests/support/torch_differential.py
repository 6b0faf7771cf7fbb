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


def _weights(results):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-2, 3, x.shape, generator=generator, device="cpu").to(x.device, x.dtype) for x in results]


def _gradients(results, sources):
    if not results or not sources:
        return []
    return list(torch.autograd.grad(results, sources, _weights(results), allow_unused=True, materialize_grads=True))


def _relations(results, sources):
    """The gradient of each result by each other, and what hooks and `grad` get from a backward pass for each."""
    found, hooked = [], [[] for _ in results]
    for result, weight in zip(results, _weights(results)):
        found += torch.autograd.grad(result, results + sources, weight, retain_graph=True, allow_unused=True)
    for result, gradients in zip(results, hooked):
        result.retain_grad()
        result.register_hook(lambda gradient, seen=gradients: seen.append(gradient is None or gradient.clone()))
    for result, weight in zip(results, _weights(results)):
        result.backward(weight, retain_graph=True)
    found += [x.grad for x in results + sources] + [x for gradients in hooked for x in (*gradients, None)]
    for source in sources:
        source.grad = None
    return [x.clone() if isinstance(x, torch.Tensor) else torch.zeros(0) for x in found]


def _tensors(value, path):
    return [(path, part) for path, part in differential.leaves(value, path) if isinstance(part, torch.Tensor)]


def observe(function, owner, arguments, seed, layouts, relations=False):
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
    if relations:
        seen["leaves"] = {path: tensor.is_leaf for path, tensor in given + results}
    if layouts:
        seen["layouts"] = {path: _layout(tensor, given + results) for path, tensor in given + results}
        seen["written"] = [tensor._version > version for (_, tensor), version in zip(given, versions)]
    sources = [tensor for _, tensor in given if tensor.is_leaf] + (list(owner.parameters()) if is_module else [])
    outputs = [tensor for _, tensor in results] + [tensor for _, tensor in given if not tensor.is_leaf]
    try:
        tracked = ([tensor for tensor in each if tensor.requires_grad] for each in (outputs, sources))
        seen["gradients"] = (_relations if relations else _gradients)(*tracked)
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


def compare(
    fuse, load, make_arguments, seeds, *, options=None, rounds=False, layouts=True, zero_signs=True, relations=False
):
    """Like `differential.compare`. `load` is called twice, so that each side has a module of its own."""
    ours, theirs = load(), load()
    fused = fuse(ours)

    def call(function, owner, seed):
        return observe(
            lambda *given: function(*given, **options or {}), owner, make_arguments(seed), seed, layouts, relations
        )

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
    ours, theirs = ([(*g.shape, g.dtype) for g in side] for side in (got, expected))
    assert ours == theirs, f"{path} are {ours}, not {theirs}"
    if expected:
        ours, theirs = (
            torch.cat([g.as_subclass(torch.Tensor).double().flatten() for g in side]).numpy(force=True)
            for side in (got, expected)
        )
        differential.assert_same_values(ours, theirs, path, epsilon)
