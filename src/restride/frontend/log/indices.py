"""An index that is out of bounds is an error of its own line. So it is proved away, or checked, at once."""

from collections.abc import Sequence

from restride._support.cache import BoundedCache
from restride._support.dtypes import DType
from restride.frontend.log.lines import Line
from restride.frontend.log.memories import Constant, Memory
from restride.frontend.log.operations import Operation
from restride.runtime.positions import Bounds, bounds_of

_DEEPEST = 8

_known: BoundedCache[object] = BoundedCache(1024)


def are_proved_valid(lines: Sequence[Line], operation: Operation, memories: Sequence[Memory | None]) -> bool:
    """From dtypes, and from the lines that compute the indices. `memories` has None for an operand that is finished."""
    sources, _, positions = operation.graph
    given = tuple(
        [
            _bounds(lines, memory, source.dtype, _DEEPEST)
            for source, memory in zip(sources, memories)
            if source in positions.inputs
        ]
    )
    proved = _known.get((operation, given, bool))
    if proved is None:
        indices = [source for source in sources if source in positions.inputs]
        found = {source: bounds for source, bounds in zip(indices, given) if bounds}
        proved = _known.add((operation, given, bool), positions.are_surely_valid(found))
    return bool(proved)


def _bounds(lines: Sequence[Line], memory: Memory | None, dtype: DType, depth: int) -> Bounds | None:
    if memory is None or dtype != memory.layout[2] or dtype.kind not in "iu" or not depth:
        return None
    if type(memory) is Constant:
        return (int(memory.owner.min()), int(memory.owner.max())) if memory.owner.size else None
    writers = [at for at, line in enumerate(lines) if memory in line.written]
    if not memory.is_late or len(writers) != 1:
        return None
    operation, used, _ = lines[writers[0]]
    target = operation.form.target
    if len(operation.results) > 1 or (target is not None and operation.operands[target] != memory.layout):
        return None
    given = tuple([_bounds(lines[: writers[0]], each, at[2], depth - 1) for each, at in zip(used, operation.operands)])
    bounds = _known.get((operation, given))
    if bounds is None:
        sources, (result,), _ = operation.graph
        found = {source: each for source, each in zip(sources, given) if each}
        bounds = _known.add((operation, given), bounds_of(result, found))
    return bounds  # type: ignore[return-value]
