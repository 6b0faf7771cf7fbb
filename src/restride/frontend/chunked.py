"""xarray on Dask. Both run as they are, and make the graph. Each chain of blockwise layers then becomes one layer,
whose task is a fused call on real chunks. So labels, chunks and keys stay those of the plain result.
"""

from __future__ import annotations

import copy
import graphlib
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import dask.array
from dask._task_spec import Alias, DataNode, Task, TaskRef
from dask.blockwise import Blockwise, optimize_blockwise
from dask.highlevelgraph import HighLevelGraph

from restride._support.cache import BoundedCache
from restride.frontend import captured
from restride.frontend.capture.sites import active
from restride.frontend.containers import items_of, leaves_in
from restride.frontend.deferring.contents import variables_in
from restride.frontend.log import pace
from restride.frontend.options import Options
from restride.runtime import config, current_settings

_LIST_HOLDER_AND_ARGUMENT = 3
_paces: BoundedCache[pace.Pace] = BoundedCache(256)
"""Each task gets a copy of its chain, so a process finds their one account by the names of the steps."""


class _Step(NamedTuple):
    """A call whose arguments are at these `places` among the values so far, and of which the last have `names`."""

    function: Callable[..., Any]
    places: list[int]
    names: tuple[str, ...]


class Chain:
    """A task as a list of steps. Its values are the inputs, then the results of the steps, and last the constants."""

    def __init__(self, task: Any, inputs: Sequence[Any], is_forced: bool) -> None:
        settings = current_settings()
        # Dask runs tasks side by side, so each takes one thread unless the caller asked for more.
        self._settings = {"backend": settings.backend, "threads": settings.threads or 1, "device": settings.device}
        self._is_forced, self._inputs = is_forced or settings.backend is not None, len(inputs)
        self._steps: list[_Step] = []
        self._constants: list[Any] = []
        self._result = self._place(task, {key: at for at, key in enumerate(inputs)})
        self._last_use = {at: number for number, step in enumerate(self._steps) for at in step.places}

    def _place(self, node: Any, scope: dict[Any, int]) -> int:
        if isinstance(node, TaskRef | Alias):
            return scope[node.target if isinstance(node, Alias) else node.key]
        if not isinstance(node, Task):
            self._constants.insert(0, node.value if isinstance(node, DataNode) else node)
            return -len(self._constants)
        if getattr(node.func, "__name__", None) == "_execute_subgraph":  # tasks that Dask has joined
            graph, output, keys, *given = node.args
            inner = {key: self._place(each, scope) for key, each in zip(keys, given)}
            needs = {key: sorted(task.dependencies & graph.keys(), key=str) for key, task in graph.items()}
            for key in graphlib.TopologicalSorter(needs).static_order():
                inner[key] = self._place(graph[key], inner)
            return inner[output]
        places = [self._place(each, scope) for each in (*node.args, *node.kwargs.values())]
        self._steps.append(_Step(node.func, places, tuple(node.kwargs)))
        return self._inputs + len(self._steps) - 1

    def __call__(self, *chunks: Any) -> Any:
        if not current_settings().fuse:
            return self._run(operator.call, chunks)
        name = tuple([getattr(step.function, "__name__", "") for step in self._steps])
        account = _paces.get(name) or _paces.add(name, pace.Pace())
        if self._is_forced or account.plain_calls_due <= 0:
            with config(**self._settings):
                return captured.call(self._captured, chunks, {}, None, Options(), account, self._is_forced)
        start = pace.clock()
        result = self._run(operator.call, chunks)
        account.note_plain_call(pace.clock() - start, chunks)
        return result

    def _captured(self, *chunks: Any) -> Any:
        return self._run(active.get().invoke, chunks)

    def _run(self, invoke: Callable[..., Any], chunks: Sequence[Any]) -> Any:
        values = [*chunks, *[None] * len(self._steps), *self._constants]
        for number, (function, places, names) in enumerate(self._steps):
            args, count = [values[at] for at in places], len(places) - len(names)
            for at in places:
                if self._last_use[at] == number:
                    values[at] = None
            values[self._inputs + number] = invoke(function, *args[:count], **dict(zip(names, args[count:])))
        return values[self._result]


def _chunked(variables: Iterable[Any]) -> list[Any]:
    """A query plan has no layers, and is left as it is."""
    return [each for each in variables if type(each._data) is dask.array.Array and not hasattr(each._data, "expr")]


def _unshared(values: list[Any]) -> list[Any]:
    """Those that have one holder beside this list."""
    return [values[at] for at in range(len(values)) if sys.getrefcount(values[at]) <= _LIST_HOLDER_AND_ARGUMENT]


def _private_variables(values: list[Any]) -> list[Any]:
    """Those that can be reached only through these values, as can their data. Others are somebody's state."""
    found = []
    for value in _unshared(values):
        if (items := items_of(value)) is not None:
            parts = [items.pop(key) for key in [*items]]
        elif not variables_in(value):
            continue
        elif isinstance(value, sys.modules["xarray"].Variable):
            found += [value] if _unshared([value._data]) else []
            continue
        else:
            parts = variables_in(value)
        found += _private_variables(parts)
    return found


def _is_chain(layer: Any) -> bool:
    """One that reads a file is left alone, and so is one that is fused already."""
    task = getattr(layer, "task", None)
    return type(layer) is Blockwise and not layer.io_deps and isinstance(task, Task) and type(task.func) is not Chain


def _fused(layer: Any, is_forced: bool) -> Any:
    inputs, fused = sorted(layer.task.dependencies, key=str), copy.copy(layer)
    fused.task = Task(layer.task.key, Chain(layer.task, inputs, is_forced), *map(TaskRef, inputs))
    vars(fused).pop("_cached_dict", None)
    return fused


def fuse_chains(result: Any, arguments: Iterable[Any], is_forced: bool) -> None:
    """For the variables of a result that only the caller's one name holds. What the arguments had stays as it is."""
    values = [result]
    del result
    known = _chunked([variable for leaf in leaves_in(arguments) for variable in variables_in(leaf)])
    _fuse(_private_variables(values), {name for each in known for name in each._data.dask.layers}, is_forced)


def _fuse(variables: list[Any], given: set[str], is_forced: bool) -> None:
    """Gives each variable an equal array with a fused graph, in which the `given` layers stay."""
    variables = [each for each in _chunked(variables) if each._data.name not in given]
    if not variables:
        return
    graph = HighLevelGraph.merge(*[each._data.dask for each in variables])
    kept = {name for name, layer in graph.layers.items() if name in given or not _is_chain(layer)}
    chains = _without(graph, kept)
    wanted = {each._data.name for each in variables}.union(*[graph.dependencies[name] for name in kept])
    chains = optimize_blockwise(chains, [*wanted])
    layers = {
        name: graph.layers[name] if name in kept else _fused(layer, is_forced) for name, layer in chains.layers.items()
    }
    needs = {name: (graph if name in kept else chains).dependencies[name] for name in layers}
    for variable in variables:
        old = variable._data
        part = HighLevelGraph(layers, needs).cull_layers([old.name])
        if not kept.issuperset(part.layers):
            variable._data = dask.array.Array(part, old.name, old.chunks, meta=old._meta)


def _without(graph: Any, names: set[str]) -> Any:
    """The graph with empty layers of these names, into which nothing can be fused."""
    layers: dict[str, Any] = {name: {} if name in names else layer for name, layer in graph.layers.items()}
    return HighLevelGraph(layers, graph.dependencies)


def on_fused_copy(method: Callable[..., Any], is_forced: bool, holder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a method that computes its object, and leaves that as it was."""
    holder = holder.copy(deep=False)
    _fuse(variables_in(holder), set(), is_forced)
    return method(holder, *args, **kwargs)
