"""A graph made ready for host arrays that it knows only by their layouts, and that exist before it runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride._support.dtypes import Array
from restride._support.layout import is_dense
from restride.graph import Node, Source
from restride.plan.aliasing import Alias
from restride.plan.bound import shape_of
from restride.runtime.explanation import Explanation
from restride.runtime.job import Bound, Job, Layout
from restride.runtime.segment import Segment
from restride.runtime.settings import Settings


class Target(NamedTuple):
    """Where a result goes. It may lie `offset` bytes after the first element of the input at position `within`."""

    node: Node
    strides: tuple[int, ...]
    within: int | None = None
    offset: int = 0


class Prepared:
    """It plans when it is made, and holds no array of the caller's. Indices must be known to be valid."""

    def __init__(self, inputs: dict[Source, tuple[int, ...]], targets: Sequence[Target], settings: Settings) -> None:
        """`inputs` has the strides of each."""
        segment = Segment([target.node for target in targets], list(inputs), frozen=True)
        self._held, first_output = segment.held, len(segment.sources)
        aliases = [
            Alias(target.within, buffer, -target.offset)
            for buffer, target in enumerate(targets, first_output)
            if target.within is not None
        ]
        outputs = [None if is_dense(shape_of(n), strides, n.dtype.itemsize) else strides for n, strides, *_ in targets]
        layout = Layout((*inputs.values(), *[data.strides for data in self._held]), tuple(outputs), tuple(aliases))
        fixed: dict[Node, Array] = dict(zip(segment.sources[len(inputs) :], self._held))
        self._job = Job(Bound(segment.outputs, segment.sources), layout, settings, None, fixed)

    def compile(self) -> bool:
        """Whether compiled code will run it."""
        self._job.executable.compile()
        return self._job.executable.backend == "llvm"

    def explain(self) -> Explanation:
        return Explanation(self._job.executable.plan, self._job.executable.backend)

    def resumable(self, inputs: Sequence[Array], outs: Sequence[Array]) -> Callable[[], None]:
        return self._job.resumable((*inputs, *self._held), outs)
