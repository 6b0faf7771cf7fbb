"""The backend of `torch.compile(model, backend="restride")`.

Dynamo has already turned the model into graphs, and guards all that they depend on but the layouts of their inputs.
So a graph is recorded and replayed as any function is, with no watcher, once for each set of layouts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from restride._support.cache import BoundedCache, value_key
from restride.frontend.dispatch import SIGNATURES_PER_FUNCTION
from restride.frontend.torch.ambient import modes, saved_tensors_are_hooked, surroundings
from restride.frontend.torch.guards import signature_of
from restride.frontend.torch.recorder import Recorder
from restride.frontend.torch.replay import LateError, Replay
from restride.frontend.torch.tape import Site, Value
from restride.frontend.watching import CannotFollow
from restride.runtime import current_settings
from restride.runtime.program import DivergedError

_UNUSED_RECORDINGS = 8  # after so many in a row, a set of layouts must come twice before it is recorded


def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return CompiledGraph(graph)


class _Listener:
    def give_up(self, site: Site, reason: str, error: Exception | None = None) -> BaseException:
        return CannotFollow(site.cause(reason), error)

    def on_function(self, function: Callable[..., Any], name: str) -> None:
        pass

    def on_lasting_history(self, site: Site, value: Value) -> None:
        raise self.give_up(site, "gives a gradient to an input, by writing into it")


class CompiledGraph:
    """A replay comes with the results that are not tensors, in their places. None stands for the plain graph."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self._graph = graph
        self.replays: BoundedCache[tuple[Replay, list[Any]] | None] = BoundedCache(SIGNATURES_PER_FUNCTION)
        self._seen: BoundedCache[bool] = BoundedCache(SIGNATURES_PER_FUNCTION)
        self._unused = 0

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if surroundings() is False or saved_tensors_are_hooked():
            return self._graph(*inputs)
        places: dict[int, int] = {}
        tensors = list({id(item): item for item in inputs if isinstance(item, torch.Tensor)}.values())
        described = [
            (places.setdefault(id(item), len(places)), signature_of(item))
            if isinstance(item, torch.Tensor)
            else value_key(item)
            for item in inputs
        ]
        always_fuses = current_settings().backend is not None
        key = (modes(), always_fuses, *described)
        if key not in self.replays:
            if self._unused >= _UNUSED_RECORDINGS and not always_fuses and key not in self._seen:
                self._seen.add(key, True)
                return self._graph(*inputs)
            return self._recorded(key, inputs, tensors, always_fuses)
        found, self._unused = self.replays.get(key), 0
        if found is not None:
            try:
                return _placed(found[0].run(tensors), found[1])
            except LateError as late:
                raise late.error from None
            except DivergedError:
                self.replays.add(key, None)
        return self._graph(*inputs)

    def _recorded(self, key: object, inputs: Sequence[Any], tensors: list[Any], always_fuses: bool) -> Sequence[Any]:
        self._unused += 1
        recorder, grad_enabled = Recorder(_Listener()), torch.is_grad_enabled()
        before = modes()
        try:
            for tensor in tensors:
                recorder.add_argument(tensor)
            with recorder.recording():
                results = self._graph(*inputs)
            tape = recorder.finish([result for result in results if isinstance(result, torch.Tensor)])
        except CannotFollow:
            recorder.undo.restore()
            torch.set_grad_enabled(grad_enabled)
            self.replays.add(key, None)
            return self._graph(*inputs)
        if modes() != before:  # a graph may end inside a `with` block, which the next one leaves
            self.replays.add(key, None)
            return results
        replay = Replay(tape, always_fuses=always_fuses)
        others = [torch.Tensor if isinstance(result, torch.Tensor) else result for result in results]
        self.replays.add(key, (replay, others) if replay.pays else None)
        if not always_fuses or replay.outcomes:
            return results
        recorder.undo.restore()
        return _placed(replay.run(tensors), others)


def _placed(tensors: list[torch.Tensor], others: list[Any]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if other is torch.Tensor else other for other in others]
