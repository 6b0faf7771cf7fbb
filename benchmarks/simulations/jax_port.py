"""The kernels as JAX programs: `np` is `jax.numpy`, an assignment is `.at[].set`, and `repeat` is a `fori_loop`."""

import operator
import types

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.simulations import kernels

jax.config.update("jax_enable_x64", True)


class Variable:
    """An array that can be assigned to. Its slices are values, so no kernel may read a view after a write to it."""

    __array_priority__ = 1000

    def __init__(self, value):
        self.value = value

    def __getattr__(self, name):
        found = getattr(self.value, name)
        return _lifted(found) if callable(found) else _wrapped(found)

    def __len__(self):
        return len(self.value)

    def __getitem__(self, key):
        """What a mask selects keeps the array's shape, and is put back by `where`."""
        return Variable(self.value if _is_mask(key) else self.value[key])

    def __setitem__(self, key, new):
        new = _unwrapped(new)
        self.value = jnp.where(key.value, new, self.value) if _is_mask(key) else self.value.at[key].set(new)


def _is_mask(key):
    return isinstance(key, Variable) and key.dtype == bool


def _wrapped(value):
    return Variable(value) if isinstance(value, jax.Array) else value


def _unwrapped(values):
    return jax.tree.map(lambda value: value.value if isinstance(value, Variable) else value, values)


def _lifted(function):
    return lambda *args, **kwargs: _wrapped(function(*_unwrapped(args), **kwargs))


def _in_place(function):
    def method(self, other):
        self.value = function(self.value, _unwrapped(other))
        return self

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "lt", "gt", "ge", "le", "neg", "abs"):
    _function = getattr(operator, _name)
    setattr(Variable, f"__{_name}__", _lifted(_function))
    setattr(Variable, f"__r{_name}__", _lifted(lambda a, b, function=_function: function(b, a)))
    setattr(Variable, f"__i{_name}__", _in_place(_function))


class _Numpy:
    s_ = np.s_
    add = types.SimpleNamespace(outer=_lifted(jnp.add.outer))

    def __getattr__(self, name):
        found = getattr(jnp, name)
        return found if isinstance(found, type) else _lifted(found)


def _repeat(count, step, *state):
    def body(index, values):
        variables = [*map(Variable, values)]
        step(index, *variables)
        return _unwrapped(variables)

    for variable, value in zip(state, jax.lax.fori_loop(0, count, body, _unwrapped([*state]))):
        variable.value = value


def ported(kernel, arguments):
    """A call that gives the result and the final value of each array. It updates those that it writes in place."""
    function = types.FunctionType(kernel.__code__, vars(kernels) | {"np": _Numpy(), "repeat": _repeat})
    arrays = {at: jnp.asarray(value) for at, value in enumerate(arguments) if isinstance(value, np.ndarray)}
    written = []

    def traced(changing, fixed):
        given = changing | fixed
        variables = {at: Variable(value) for at, value in given.items()}
        result = function(*[variables.get(at, value) for at, value in enumerate(arguments)])
        written[:] = [at for at in given if variables[at].value is not given[at]]
        return _unwrapped(result), {at: variables[at].value for at in written}

    jax.eval_shape(traced, {}, arrays)
    changing, compiled = {at: arrays.pop(at) for at in written}, jax.jit(traced, donate_argnums=0)

    def call():
        result, new = jax.block_until_ready(compiled(changing, arrays))
        changing.update(new)
        return result, *[(changing | arrays).get(at, value) for at, value in enumerate(arguments)]

    return call
