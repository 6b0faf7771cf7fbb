"""One call on real arrays, from the opening of its log to the last flush."""

from __future__ import annotations

import copy
import operator
import sys
from typing import Any

import numpy as np

from restride._support.importing import imported
from restride._support.kinds import torch_tensor_type
from restride._support.layout import address_of
from restride.frontend import containers, results
from restride.frontend.capture.libraries import IS_HOLDER
from restride.frontend.capture.sites import active
from restride.frontend.deferring.calls import Deferring
from restride.frontend.deferring.contents import variables_in
from restride.frontend.deferring.reporting import Reporting
from restride.frontend.log.memories import extent_of
from restride.frontend.log.pace import Account, Pace, Way
from restride.frontend.numpy.placing import root_of
from restride.frontend.options import Options
from restride.frontend.reports import name_of
from restride.frontend.tally import DetailedTally
from restride.runtime import Explanation, warmup


def call(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
    options: Options,
    pace: Pace,
    is_forced: bool,
    tally: DetailedTally | None = None,
) -> Any:
    capture = (Deferring if tally is None else Reporting)(options, Account(pace, tally), is_forced=is_forced)
    if getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False):
        with sys.modules["torch"].profiler.record_function(f"restride::{name_of(function)}"):
            return run(capture, function, args, kwargs, out, options)
    return run(capture, function, args, kwargs, out, options)


def explain(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, options: Options, way: Way
) -> Explanation:
    """`way` is how such calls have gone of late."""
    capture = Deferring(options, Account(Pace()), is_forced=True, is_explaining=True)
    args, kwargs, out = containers.Substitution(_Copier())((args, kwargs, out))
    run(capture, function, args, kwargs, out, options)
    way = Way.IDLE if way is Way.UNTRIED and not capture.has_large_work else way
    is_plain = way not in (Way.FUSED, Way.UNTRIED)
    return Explanation.joined([*capture.explanations.values()], capture.breaks, way.value, is_plain=is_plain)


def run(
    capture: Deferring, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, options: Options
) -> Any:
    if capture.is_forced:
        capture.follow((*args, *kwargs.values(), out))
    renewal = None if options.views or out is not None else results.Renewal((*args, *kwargs.values()))
    token = active.set(capture)
    try:
        # The list lets go of the result, so that what is only copied is dead at the flush.
        holder = [capture.call(function, args, kwargs)(*args, **kwargs)]
        if renewal is not None:
            holder[0] = renewal.renewed(holder, 0, capture.invoke)
        elif out is not None:
            _write(capture, holder, out)
            holder.append(out)
        capture.finish()
    finally:
        try:
            capture.expose()
        finally:
            active.reset(token)
            capture.close(args)
    if warmup.unreported:
        warmup.report_refusal()
    if capture.failure is not None:  # the function has caught it
        raise capture.failure
    return holder[0]


def _write(capture: Deferring, holder: list[Any], out: Any) -> None:
    pairs = results.paired(holder[0], out)
    if pairs is None:
        capture.expose()
        results.copied_to(out, holder.pop())
        return
    if len(pairs) > 1:  # a result may view the array that another is written into
        pairs = [(capture.invoke(np.array, value), target) for value, target in pairs]
    holder.clear()
    while pairs:
        value, target = pairs.pop()
        capture.invoke(operator.setitem, target, ..., value)


class _Copier:
    """Copies arrays that can be written, so that the copies have their strides and share what they share."""

    def __init__(self) -> None:
        self._roots: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch_tensor_type()):
            return imported("restride.frontend.torch.arguments").copy_of(value, self._roots)
        if IS_HOLDER[type(value)] and (variables_in(value) or type(value) is np.ma.MaskedArray):
            return copy.deepcopy(value)
        if (
            type(value) not in (np.ndarray, np.memmap)
            or not value.flags.writeable
            or value.dtype.hasobject
            or not value.size
        ):
            return value
        root = root_of(value)
        if id(root) not in self._roots:
            low, high = extent_of(0, (root.shape, root.strides, root.dtype))
            like = (
                np.zeros(root.shape, root.dtype, "C" if root.flags.c_contiguous else "F") if root.flags.forc else None
            )
            self._roots[id(root)] = (
                np.zeros(high - low, np.uint8) if like is None else like,
                0 if like is not None else low,
            )
        memory, low = self._roots[id(root)]
        offset = address_of(value) - address_of(root) - low
        made = np.ndarray(value.shape, value.dtype, memory, offset, value.strides)
        if value.dtype.kind not in "biufc" or value.any():  # zeros that were never written have no pages, and get none
            made[...] = value
        return made
