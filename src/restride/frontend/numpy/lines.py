"""Putting one call of NumPy off: its operation, the checks that belong to its own line, and its late results."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.layout import dense_strides
from restride.frontend.log import indices, pace
from restride.frontend.log.lines import CONSTANT
from restride.frontend.log.log import Log
from restride.frontend.log.memories import Constant, Memory
from restride.frontend.log.operations import Layout
from restride.frontend.numpy import forms, products
from restride.frontend.numpy.forms import Kind, Mark, NumpyOperation, Refusal
from restride.frontend.numpy.functions import Method, errors_are_handled
from restride.frontend.numpy.placing import Places
from restride.frontend.numpy.selections import Selection, Use, are_equal

NEEDS_VALUES = Refusal("needs the values, which are not known yet; keep them in arrays, and choose with numpy.where")
HAS_UNKNOWN_SHAPE = Refusal("has a shape that depends on the values; choose with numpy.where")
_ERRORS_ARE_HANDLED = Refusal("is under a numpy.errstate that asks for more than a warning, which kernels do not see")
_NO_BREAK = Refusal(None)

_LARGEST_TABLE, _MOST_OPERANDS = 1 << 16, 4096
_ndarray, _ARRAY = np.ndarray, Mark.ARRAY
_READING_FIRST = frozenset({operator.setitem, operator.ipow, np.copyto, np.clip, Method("clip")})
"""Like ufuncs, these act as if they read all of their operands before they write."""


def _overlaps(target: Any, operands: Sequence[Any]) -> bool:
    return any(x is not target and isinstance(x, _ndarray) and np.may_share_memory(x, target) for x in operands)


class Arguments:
    """A call's arguments taken apart. Integer arrays at the positions `by_value` are part of the template."""

    def __init__(self, places: Places, values: Sequence[Any], by_value: Sequence[int] = ()) -> None:
        self._places = places
        self.operands: list[Any] = []
        self.numbers: list[Any] = []
        self.has_tables = False
        self.template = (tuple, *[self._taken(value, at in by_value) for at, value in enumerate(values)])

    def _taken(self, value: Any, by_value: bool) -> Any:
        kind = type(value)
        if kind is int or (kind is float and value and value == value):
            self.numbers.append(value)
            return Mark.NUMBER
        if kind is tuple or kind is list or isinstance(value, tuple):
            return (list if kind is list else tuple, *[self._taken(item, by_value) for item in value])
        if kind is slice:
            return slice, *[self._taken(item, True) for item in (value.start, value.stop, value.step)]
        if kind is dict:
            return dict, *[(tuple, (Mark.CONSTANT, type(k), k), self._taken(v, by_value)) for k, v in value.items()]
        if not isinstance(value, _ndarray | np.generic):
            return Mark.CONSTANT, kind, value.hex() if kind is float else value
        memory = self._places.find(value)
        is_finished = memory is None or not memory.is_written
        if is_finished and isinstance(value, np.generic):
            if value.dtype.kind != "f":
                return Mark.CONSTANT, kind, value
        elif is_finished and by_value and value.nbytes <= _LARGEST_TABLE:
            self.has_tables = True
            return Mark.TABLE, value.dtype, value.shape, value.tobytes()
        if not value.dtype.isnative:
            self.operands.append(value.astype(value.dtype.newbyteorder("=")))
            return Mark.SWAPPED
        self.operands.append(value)
        return _ARRAY if kind is _ndarray else Mark.SCALAR if isinstance(value, np.generic) else Mark.MAPPED


class Lines:
    """Each method gives what NumPy would return, or a `Refusal`."""

    def __init__(self, log: Log, places: Places, account: pace.Account) -> None:
        self._log, self._places, self._account = log, places, account
        self.latest: Any = None
        """The operation and the operands of the line that was added last. They are kept only while this is not None."""
        self.has_decided = False
        """Whether a truth value has just been computed from work that was put off."""

    def call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], *, by_value: Sequence[int] | None = None
    ) -> Any:
        """`by_value` is given for restride's own functions."""
        values, names, is_ours = (*args, *kwargs.values()), tuple(kwargs), by_value is not None
        found = Arguments(self._places, values, by_value or ())
        if len(found.operands) > _MOST_OPERANDS or not found.operands:
            return _NO_BREAK
        result = self.add(function, found.template, found.operands, found.numbers, names, is_ours)
        # Small arrays may be widths, counts or other sizes. The factors of a product never are, and change often.
        if type(result) is Refusal and result.reason and function not in products.RULES:
            found = Arguments(self._places, values, range(1, len(values)))
            if found.has_tables and found.operands:
                return self.add(function, found.template, found.operands, found.numbers, names, is_ours)
        return result

    def add(
        self,
        function: Any,
        template: Any,
        operands: Sequence[Any],
        numbers: Sequence[Any] = (),
        names: tuple[str, ...] = (),
        is_ours: bool = False,
        mask: Use | None = None,
    ) -> Any:
        """With a `mask`, some operands are its selections, and so is the result."""
        log, places = self._log, self._places
        layouts = [(x.shape, x.strides, x.dtype) for x in operands] if mask is None else [*map(self._whole, operands)]
        key = (function, template, names, *numbers, *map(type, numbers), *layouts)
        operation: Any = forms.known.get(key)
        if operation is None:
            start = pace.clock()
            operation = forms.operation_of(key, numbers, layouts, is_ours)
            self._account.note_inference(pace.clock() - start)
        if type(operation) is Refusal:
            return operation
        delivery, target = operation.delivery, operation.form.target
        if delivery.may_warn and (refusal := self._heard_errors()):
            return refusal
        if target is not None and (refusal := self._unwritable(operands, target)):
            return refusal
        is_stepwise = target is not None and type(function) is not np.ufunc and function not in _READING_FIRST
        if is_stepwise and _overlaps(operands[target], operands):
            return Refusal("writes into one of its operands, which NumPy may then read; copy that first")
        if mask is None and operation.spread and (copied := places.with_thin_views_copied(operands, operation.spread)):
            self.latest = None
            return self.add(function, template, copied, numbers, names, is_ours)
        if places.conflicts(operands, target) or log.total >= log.limit:
            if mask is not None:
                return _NO_BREAK
            log.flush()
        if delivery.has_positions and (mask is not None or not self._has_valid_indices(operation, operands)):
            return HAS_UNKNOWN_SHAPE if mask else Refusal("has an index that is out of bounds", may_raise=True)
        line, constants = self._placed(operation, operands)
        if self.latest is not None:
            self.latest = () if is_stepwise and len(operands) > 1 else (operation, operands)
        if target is not None:
            log.add(line, constants)
            return operands[target] if delivery.returns_target else None
        return self._results(operation, line, constants, mask)

    def select(self, x: Any, mask: Any) -> Any:
        """`x[mask]`, for a mask of the leading axes."""
        layouts = [(each.shape, each.strides, each.dtype) for each in (x, mask)]
        operation = self._operation(forms.SELECT, layouts, [(x.shape, dense_strides(x.shape, x.itemsize), x.dtype)])
        if self._places.conflicts((x, mask), None):
            self._log.flush()
        line, constants = self._placed(operation, (x, mask))
        return self._results(operation, line, constants, self._use(line, constants, layouts[1]))

    def put(self, x: Any, mask: Any, selection: Any, memory: Selection) -> Any:
        """`x[mask] = selection`."""
        layouts = [*[(each.shape, each.strides, each.dtype) for each in (x, mask)], memory.layout]
        is_cast = memory.layout[2] != x.dtype
        if layouts[2][0] != x.shape or (is_cast and (memory.layout[2].kind == "c" or self._heard_errors())):
            return HAS_UNKNOWN_SHAPE
        if self._unwritable((x, mask), 0) or self._places.conflicts((x, mask), 0):
            return HAS_UNKNOWN_SHAPE
        line, constants = self._placed(self._operation(forms.PUT, layouts, []), (x, mask, selection))
        if not are_equal(self._log.lines(), memory.mask, self._use(line, constants, layouts[1])):
            return HAS_UNKNOWN_SHAPE
        return self._log.add(line, constants)

    def _use(self, line: list[Any], constants: list[Any], layout: Layout) -> Use:
        """That of a line's second operand."""
        log = self._log
        memory = Constant(constants[-1], 0, layout, CONSTANT) if line[3] == CONSTANT else log.memories[line[3]]
        return Use(memory, line[4], layout, log.count)

    def _operation(self, form: Any, operands: list[Layout], results: list[Layout]) -> Any:
        key, delivery = (form, *operands), forms.Delivery([Kind.ARRAY] * len(results))
        return forms.known.get(key) or forms.known.add(key, NumpyOperation(form, (), operands, results, delivery))

    def _whole(self, array: Any) -> Layout:
        memory = self._log.memory_of(array)
        return (
            memory.layout if memory is not None and memory.is_selection else (array.shape, array.strides, array.dtype)
        )

    def _heard_errors(self) -> Refusal | None:
        return None if self._places.is_quiet() else _ERRORS_ARE_HANDLED if errors_are_handled() else _NO_BREAK

    def _unwritable(self, operands: Sequence[Any], target: int) -> Refusal | None:
        array = operands[target]
        if not isinstance(array, _ndarray) or not array.flags.writeable:
            return Refusal("writes into an array that is read-only", may_raise=True)
        can_wait = self._log.may_write(self._places.find(array)) and not self._places.shares_unseen(array, operands)
        return None if can_wait else _NO_BREAK

    def _placed(self, operation: NumpyOperation, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The beginning of a line, and its constants."""
        place, target = self._places.place, operation.form.target
        line: list[Any] = [operation]
        constants: list[Any] = []
        if target is not None:  # first, so that no other view of its memory is taken for a constant
            place(operands[target], [], [], is_written=True)
        for array in operands:
            place(array, line, constants)
        return line, constants

    def _has_valid_indices(self, operation: NumpyOperation, operands: Sequence[Any]) -> bool:
        sources, _, positions = operation.graph
        found = [self._places.find(array) for array in operands]
        if indices.are_proved_valid(self._log.lines(), operation, found):
            return True
        if any(memory and memory.is_written for source, memory in zip(sources, found) if source in positions.inputs):
            self._log.flush()
        values = {source: np.asarray(array) for source, array in zip(sources, operands) if source in positions.inputs}
        bounds = {
            source: (int(x.min()), int(x.max())) for source, x in values.items() if x.dtype.kind in "iu" and x.size
        }
        return positions.are_surely_valid(bounds) or positions.are_valid(values)

    def _results(self, operation: NumpyOperation, line: list[Any], constants: list[Any], mask: Use | None) -> Any:
        log, delivery = self._log, operation.delivery
        results, has_truths = [], False
        for layout, kind in zip(operation.results, delivery.kinds):
            if mask is not None:
                memory: Memory = Selection(layout, mask, len(log.memories))
                result, log.has_selections = memory.owner, True
                log.add_memory(memory, id(result))
            elif kind is Kind.SCALAR and layout[2].kind != "b":
                result, memory = self._places.late_scalar(layout)
            else:
                result, memory = self._places.new(layout)
                if kind is not Kind.ARRAY:
                    has_truths |= kind is Kind.SCALAR
                    result = result.view(np.memmap if kind is Kind.MAPPED else _ndarray)
            results.append(result)
            line += memory.index, 0
        log.add(line, constants)
        if has_truths:  # NumPy has only two such objects, so none can get its value later
            log.flush()
            self.has_decided = True
            results = [each[()] if kind is Kind.SCALAR else each for each, kind in zip(results, delivery.kinds)]
        return results[0] if delivery.container is None else delivery.container(results)
