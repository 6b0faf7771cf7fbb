"""A Dask array whose tasks are made only when they are asked for."""

import functools
import itertools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from restride._support.dtypes import Array, DType
from restride.arrays.dask import Chunks, Index, chunk_edges, chunks_under
from restride.runtime import config, current_settings
from restride.runtime.settings import Settings

Needs: TypeAlias = Sequence[tuple[int, tuple[slice, ...]]]
"""Regions, each beside the position of its source."""

Recipe: TypeAlias = Callable[[Sequence[range]], tuple[Callable[[list[Chunks]], Array], Needs]]
"""For the cells of one chunk: a function that computes them from the sources, and what it needs of those."""


def lazy_array(label: str, recipe: Recipe, sources: Sequence[Any], chunks: Any, dtype: DType) -> Any:
    """A Dask array with one task for each chunk, which depends on the chunks of `sources` that its recipe needs."""
    name, meta = f"{label}-{uuid.uuid4().hex}", np.empty((0,) * len(chunks), dtype)
    # Dask runs tasks side by side, so each takes one thread unless the caller asked for more.
    settings = current_settings()
    make_layer = functools.partial(_RecipeLayer, recipe, chunks, settings._replace(threads=settings.threads or 1))
    if hasattr(dask.array.Array, "expr"):  # array.query-planning is on
        from restride.targets.dask.expression import expression_array

        return expression_array(name, make_layer, sources, chunks, meta)
    graph = HighLevelGraph.from_collections(name, make_layer(name, sources), dependencies=sources)
    return dask.array.Array(graph, name, chunks, meta=meta)


class _RecipeLayer(Layer):  # type: ignore[misc]
    """Finding a task's dependencies takes a plan, so a few chunks of a huge array must not pay for all the others."""

    has_legacy_tasks = False

    def __init__(self, recipe: Recipe, chunks: Any, settings: Settings, name: str, sources: Sequence[Any]) -> None:
        super().__init__()
        self._name, self._recipe, self._edges = name, recipe, chunk_edges(chunks)
        self._sources = [(source.name, chunk_edges(source.chunks), source.dtype) for source in sources]
        self._settings = settings
        self._tasks: dict[Any, Any] = {}

    def __contains__(self, key: Any) -> bool:
        if not isinstance(key, tuple) or key[:1] != (self._name,) or len(key) != len(self._edges) + 1:
            return False
        return all(0 <= number < len(edges) - 1 for number, edges in zip(key[1:], self._edges))

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        if key not in self._tasks:
            self._tasks[key] = self._task(key)
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return itertools.product([self._name], *[range(len(edges) - 1) for edges in self._edges])

    def __len__(self) -> int:
        return math.prod(len(edges) - 1 for edges in self._edges)

    def is_materialized(self) -> bool:
        return len(self._tasks) == len(self)

    def get_output_keys(self) -> set[Any]:
        return set(self)

    def cull(self, keys: set[Any], all_hlg_keys: Any) -> tuple[Any, dict[Any, set[Any]]]:
        tasks = {key: self[key] for key in keys if key in self}
        dependencies = {key: set(task.dependencies) for key, task in tasks.items()}
        return MaterializedLayer(tasks, annotations=self.annotations), dependencies

    def _task(self, key: Any) -> Any:
        cells = [range(edges[number], edges[number + 1]) for number, edges in zip(key[1:], self._edges)]
        function, needs = self._recipe(cells)
        needed = sorted({(at, index) for at, region in needs for index in chunks_under(self._sources[at][1], region)})
        references = [TaskRef((self._sources[at][0], *index)) for at, index in needed]
        return Task(key, _ChunkTask(function, self._sources, needed, self._settings), *references)


class _ChunkTask:
    def __init__(
        self, function: Callable[..., Array], sources: Any, needed: list[tuple[int, Index]], settings: Settings
    ) -> None:
        self._function, self._sources, self._needed, self._settings = function, sources, needed, settings

    def __call__(self, *chunks: Array) -> Array:
        given: list[dict[Index, Array]] = [{} for _ in self._sources]
        for (position, index), chunk in zip(self._needed, chunks):
            given[position][index] = chunk
        with config(backend=self._settings.backend, threads=self._settings.threads, device=self._settings.device):
            return self._function([Chunks(edges, dtype, part) for (_, edges, dtype), part in zip(self._sources, given)])
