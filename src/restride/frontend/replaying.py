"""Running a trace on a call's arguments, and delivering its results."""

from collections.abc import Callable, Sequence
from typing import Any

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


def direct_call(trace: Trace, arguments: Arguments) -> Callable[..., Any] | None:
    """The cheapest way to replay one segment with one result, as a function of the positional arguments."""
    steps, marker = trace.program.steps, object()
    if len(steps) != 1 or not isinstance(step := steps[0], Fusion) or step.targets or trace.returned != 1:
        return None
    if arguments.kwargs or arguments.containers or trace.result([marker], arguments) is not marker:
        return None
    if set in map(type, arguments.args):  # it is known by value, and could change
        return None
    places = [at for at, value in enumerate(arguments.args) if type(value) is np.ndarray]
    if len(places) != len(arguments.arrays) or any(
        arguments.args[at] is not a for at, a in zip(places, arguments.arrays)
    ):
        return None
    read = [places[register] for register in step.reads]
    run = step.segment.shortcut([arguments.args[at] for at in read])
    if run is None or read == list(range(len(arguments.args))):
        return run
    return lambda *args: run(*[args[at] for at in read])
