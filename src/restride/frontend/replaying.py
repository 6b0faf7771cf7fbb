"""Running a trace on a call's arguments, and delivering its results."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from restride import targets
from restride._support.trees import in_order_of, leaves_of, map_leaves
from restride.frontend.following import Trace
from restride.frontend.structure import Arguments
from restride.frontend.traced import Traced
from restride.runtime.program import Fusion

_identity = Traced(lambda results: results)


def replay(trace: Trace, inputs: Sequence[Any], arguments: Arguments, out: Any, start: int = 0) -> Any:
    """To `start` at a later step, `inputs` are the registers as the steps before left them."""
    outs = outs_of(trace, arguments, out)
    results = trace.program.run(inputs, targets.run, outs, start)
    for change in trace.changes:
        change(results, arguments)
    if outs:
        return out
    result = trace.result(results, arguments)
    return result if out is None else copied_to(out, result)


def outs_of(trace: Trace, arguments: Arguments, out: Any) -> list[Any]:
    """The array in `out=` for each result, if the program can write there. Dicts match by key, others by order."""
    if out is None or not trace.program.makes_results_last or trace.returned != len(trace.program.results):
        return []
    slots = [object() for _ in range(trace.returned)]
    structure = trace.result(slots, arguments)
    found, leaves = leaves_of(in_order_of(structure, out, "out=")), leaves_of(structure)
    if len(found) == len(leaves):
        found = [target for target, leaf in zip(found, leaves) if type(leaf) is object]
    if len(found) != len(slots):
        raise ValueError(f"out= has {len(found)} arrays, and there are {len(slots)} results")
    return found


def copied_to(out: Any, result: Any) -> Any:
    arrays = map_leaves(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic) else leaf, result)
    return _identity(arrays, out=out)


def is_simple(arguments: Arguments) -> bool:
    """Whether a call's arrays are all NumPy's own and positional, and its other arguments cannot change."""
    args = arguments.args
    if arguments.kwargs or arguments.containers or set in map(type, args):
        return False
    return [id(value) for value in args if type(value) is np.ndarray] == [*map(id, arguments.arrays)]


def direct_call(trace: Trace, arguments: Arguments, out: Any) -> Callable[..., Any] | None:
    """The cheapest way to replay a program of one segment, as a function of the positional arguments and of `out`."""
    program, build = trace.program, trace.result
    if len(program.steps) != 1 or not program.makes_results_last or not is_simple(arguments):
        return None
    (step,), marker = cast("list[Fusion]", program.steps), object()
    places = [at for at, value in enumerate(arguments.args) if type(value) is np.ndarray]
    segment, read = step.segment, [places[register] for register in step.reads]
    arrays, is_ready = [arguments.args[at] for at in read], segment.is_settled if out is None else segment.is_on_host
    if trace.returned != len(program.results) or not is_ready(arrays):
        return None
    is_single, nothing = trace.returned == 1 and build([marker], arguments) is marker, Arguments((), {}, id)
    if out is not None:
        if not is_single or type(out) is not np.ndarray:
            return None
        return lambda *args, out: segment.run([*[args[at] for at in read], *segment.held], [out])[0]
    run = segment.shortcut(arrays) if is_single else None
    if run is None:
        return lambda *args: build(segment.run([*[args[at] for at in read], *segment.held]), nothing)
    return run if read == list(range(len(arguments.args))) else lambda *args: run(*[args[at] for at in read])
