"""A Dask array of recipes for `array.query-planning`, under which arrays are expressions that Dask rewrites."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from dask.array._array_expr import Array
from dask.array._array_expr._expr import ArrayExpr
from dask.tokenize import tokenize

from restride._support import dtypes

MakeTasks = Callable[[str, Sequence[Any]], Mapping[Any, Any]]
"""The tasks of an array, given its name and its sources."""


def expression_array(name: str, make_tasks: MakeTasks, sources: Sequence[Any], chunks: Any, meta: dtypes.Array) -> Any:
    return Array(_Recipes(name, make_tasks, chunks, meta, *[source.expr for source in sources]))


class _Recipes(ArrayExpr):  # type: ignore[misc]
    """The operands after the named ones are the sources. Rewriting renames those, so tasks are made only afterwards."""

    _parameters = ["unique_name", "make_tasks", "chunks", "meta"]  # noqa: RUF012

    @cached_property
    def _meta(self) -> dtypes.Array:
        return self.operand("meta")

    @cached_property
    def _name(self) -> str:
        return f"{self.unique_name.partition('-')[0]}-{self.deterministic_token}"

    def __dask_tokenize__(self) -> str:
        return tokenize(self.unique_name, *[source.name for source in self.dependencies()])

    def _layer(self) -> dict[Any, Any]:
        return dict(self.make_tasks(self._name, self.dependencies()))
