"""The twin of a code object: the same instructions, lines and names, with a site before each that could meet an array.

An instruction that is not known here exposes everything first. Beside this *watched* code, a twin holds plain copies.
A loop that puts nothing off jumps into its copy, and so runs at its own speed. A generator yields only from its copy,
and leaves that again only when a watched frame resumes it.
"""

import inspect
import operator
import sys
from collections import defaultdict
from types import CodeType
from typing import Any

from bytecode import BinaryOp, Bytecode, Compare, Instr, Label
from bytecode.instr import UNSET, InstrLocation, TryBegin, TryEnd

from restride.frontend.capture import library_sites, sites
from restride.frontend.capture.flow import NULL_COMES_FIRST, Flow, Handler, InCell, Slot, Stack, loads_method

_VERSION = sys.version_info[:2]
_SUBSCRIPT = ("BINARY_SUBSCR",) if _VERSION < (3, 14) else ("BINARY_OP", BinaryOp["SUBSCR"])
_JUMP_IF_TRUE = "POP_JUMP_FORWARD_IF_TRUE" if _VERSION < (3, 12) else "POP_JUMP_IF_TRUE"
_LOAD_CELL = "LOAD_CLOSURE" if _VERSION < (3, 13) else "LOAD_FAST"

_HARMLESS = frozenset(
    """NOP NOT_TAKEN RESUME COPY SWAP POP_TOP POP_ITER END_FOR PUSH_NULL MAKE_CELL COPY_FREE_VARS RETURN_GENERATOR
    RETURN_VALUE RETURN_CONST LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_ASSERTION_ERROR LOAD_GLOBAL LOAD_DEREF
    LOAD_CLOSURE LOAD_SPECIAL DELETE_FAST BUILD_TUPLE BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_CONST_KEY_MAP
    LIST_TO_TUPLE IS_OP MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE PUSH_EXC_INFO POP_EXCEPT CHECK_EXC_MATCH RERAISE FOR_ITER
    UNARY_NOT LIST_APPEND INTRINSIC_LIST_TO_TUPLE INTRINSIC_STOPITERATION_ERROR""".split()  # noqa: SIM905
)
_CALLS = ("KW_NAMES", "PRECALL", "CALL", "CALL_KW")
_UNARY: dict[str, Any] = {
    "UNARY_NEGATIVE": operator.neg,
    "UNARY_INVERT": operator.invert,
    "UNARY_POSITIVE": operator.pos,
    "INTRINSIC_UNARY_POSITIVE": operator.pos,
}
_OPERATOR_NAMES = {
    **{"SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv", "FLOOR_DIVIDE": "floordiv"},
    **{"REMAINDER": "mod", "POWER": "pow", "MATRIX_MULTIPLY": "matmul"},
}
_READ_AT_DEPTH = {"FORMAT_SIMPLE": 1, "CONVERT_VALUE": 1, "FORMAT_WITH_SPEC": 2, "SET_ADD": 1, "MAP_ADD": 2}
_NOT_REWRITTEN = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE

_WATCHED, _WHOLE = "watched", "plain"


def rewritten(code: CodeType, *, is_library: bool = False) -> CodeType | None:
    """None for a coroutine, which hands control to other frames in ways that are not followed."""
    if code.co_flags & _NOT_REWRITTEN:
        return None
    original = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    writer = _Writer(Flow(original), is_generator=bool(code.co_flags & inspect.CO_GENERATOR), is_library=is_library)
    original[:] = writer.write()
    _drop_far_columns(original)
    return original.to_code(stacksize=2 * code.co_stacksize + 4, compute_exception_stack_depths=False)


def _drop_far_columns(code: Bytecode) -> None:
    """`bytecode` writes columns from 128 to 255 in a form that Python misreads, and a profiler then overruns."""
    for item in [item for item in code if isinstance(item, Instr)]:
        place = item.location
        if place and place.lineno == place.end_lineno and (place.end_col_offset or 0) >= 128:
            item.location = InstrLocation(place.lineno, place.lineno, None, None)


def _name_of(instruction: Any) -> str:
    return instruction.arg.name if instruction.name == "CALL_INTRINSIC_1" else instruction.name


def _is_test(name: str) -> bool:
    if _VERSION >= (3, 13):
        return name == "TO_BOOL"
    return name == "UNARY_NOT" or "IF_TRUE" in name or "IF_FALSE" in name


def _operator_of(kind: BinaryOp) -> Any:
    name = kind.name.removeprefix("INPLACE_")
    return getattr(operator, f"__{'i' * (name != kind.name)}{_OPERATOR_NAMES.get(name, name.lower())}__")


class _Writer:
    """A label is named by its copy of the code and its step. The copy of a loop is named by the loop's first step."""

    def __init__(self, flow: Flow, *, is_generator: bool, is_library: bool) -> None:
        self._sites: Any = library_sites if is_library else sites
        self._flow, self._steps, self._is_generator = flow, flow.steps, is_generator
        self._items: list[Any] = []
        self._labels: defaultdict[tuple[object, int], Label] = defaultdict(Label)
        self._block: Any = None
        self._location: Any = None

    def write(self) -> list[Any]:
        if self._is_generator:
            self._write_plain_generator()
        for at in range(len(self._steps)):
            if self._begin(_WATCHED, at):
                self._write_watched(at)
        for first, end in () if self._is_generator else self._flow.loops.items():
            self._write_plain_loop(range(first, end))
        self._cover(None, None)
        return self._items

    def _emit(self, name: str, argument: Any = UNSET) -> None:
        self._items.append(Instr(name, argument, location=self._location))

    def _begin(self, copy: object, at: int, handlers_in: object = None) -> bool:
        """Whether the step can be reached."""
        instruction, _, handler = self._steps[at]
        is_reached = self._flow.stacks[at] is not None
        if is_reached:
            self._cover(handler, copy if handlers_in is None else handlers_in)
        self._items.append(self._labels[copy, at])
        self._location = instruction.location
        return is_reached

    def _cover(self, handler: Handler | None, copy: object) -> None:
        """Errors in what follows go to this handler."""
        block, target = self._block, handler and self._labels[copy, handler.target]
        if (block and block.target) is not target:
            self._block = handler and TryBegin(target, handler.pushes_offset, handler.depth)
            self._items += filter(None, [block and TryEnd(block), self._block])

    def _copy(self, at: int, copy: object) -> None:
        instruction, target, _ = self._steps[at]
        if target is None:
            self._items.append(instruction)
        else:
            self._emit(instruction.name, self._labels[copy, target])

    def _write_plain_generator(self) -> None:
        for at, (instruction, _, _) in enumerate(self._steps):
            if not self._begin(_WHOLE, at):
                continue
            if loads_method(instruction):  # both copies must leave the same on the stack
                self._load_attribute(instruction)
            else:
                self._copy(at, _WHOLE)
            if instruction.name == "PUSH_EXC_INFO":
                self._tell(sites.Handler())
            if instruction.name == "RESUME" and self._steps[at - 2].instruction.name != "SEND":
                self._ask(sites.Resume(), 0)
                self._emit(_JUMP_IF_TRUE, self._labels[_WATCHED, at + 1])

    def _write_plain_loop(self, steps: range) -> None:
        copy, exits = steps.start, {steps.stop: None}
        for at in steps:
            _, target, handler = self._steps[at]
            if self._begin(copy, at, copy if handler and handler.target in steps else _WATCHED):
                self._copy(at, _WATCHED if target is not None and target < steps.start else copy)
                if target is not None and target >= steps.stop:
                    exits[target] = None
        self._cover(None, None)
        for at in exits:
            self._items.append(self._labels[copy, at])
            if at < len(self._steps) and self._flow.stacks[at] is not None:
                # An exhausted iterator skips these, so they must stand where it jumps.
                skipped = (1 + (_VERSION >= (3, 13))) * (self._steps[at].instruction.name == "END_FOR")
                self._items += [step.instruction for step in self._steps[at : at + skipped]]
                self._emit("JUMP_BACKWARD_NO_INTERRUPT", self._labels[_WATCHED, at + skipped])

    def _ask(self, site: object, count: int) -> None:
        """Replaces `count` values by the site's answer to them."""
        if count > 1:
            self._emit("BUILD_TUPLE", count)
        self._emit("LOAD_CONST", site)
        self._emit(*(("SWAP", 2) if count else ("LOAD_CONST", None)))
        self._emit(*_SUBSCRIPT)

    def _filter(self, site: object, count: int) -> None:
        """Passes the top `count` values through the site."""
        self._ask(site, count)
        if count > 1:
            self._emit("UNPACK_SEQUENCE", count)

    def _ask_about(self, site: object, *depths: int) -> None:
        """Pushes the site's answer to copies of the values at these depths, where the top is 1."""
        for copied, depth in enumerate(depths):
            self._emit("COPY", depth + copied)
        self._ask(site, len(depths))

    def _tell(self, site: object, *depths: int) -> None:
        self._ask_about(site, *depths)
        self._emit("POP_TOP")

    def _replace(self, depth: int) -> None:
        """Pops the top, and puts it at what is then this depth."""
        self._emit("SWAP", depth + 1)
        self._emit("POP_TOP")

    def _write_watched(self, at: int) -> None:
        instruction, stack = self._steps[at].instruction, self._flow.stacks[at] or ()
        name, argument = _name_of(instruction), instruction.arg
        if at in self._flow.loops:
            self._write_loop_head(at)
        if name == "YIELD_VALUE":
            self._emit("JUMP_BACKWARD_NO_INTERRUPT", self._labels[_WHOLE, at])
        elif name == "GET_YIELD_FROM_ITER":  # what it hands control to is not watched
            self._tell(sites.Unknown())
            self._emit("JUMP_BACKWARD_NO_INTERRUPT", self._labels[_WHOLE, at])
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._filter(self._sites.GetAttribute(argument if isinstance(argument, str) else argument[-1]), 1)
            self._load_attribute(instruction)
        elif name == "LOAD_SUPER_ATTR":
            self._tell(sites.GetInherited(argument[-1]), 2, 1)
            self._load_attribute(instruction)
        elif name in ("BINARY_SLICE", "STORE_SLICE"):
            self._emit("BUILD_SLICE", 2)
            is_load = name == "BINARY_SLICE"
            self._filter(self._sites.GetItem(), 2) if is_load else self._write_item_store(stack[-3])
            self._emit(*(_SUBSCRIPT if is_load else ("STORE_SUBSCR",)))
        else:
            self._write_site(at, name, argument, stack)
            self._copy(at, _WATCHED)

    def _write_site(self, at: int, name: str, argument: Any, stack: Stack) -> None:
        if _is_test(name):
            if stack[-1] is not Slot.BOOL:
                self._filter(self._sites.Test(), 1)
        elif name in _HARMLESS or "JUMP" in name or "_FAST" in name:
            pass
        elif name in _CALLS:
            if self._steps[at - 1].instruction.name not in ("KW_NAMES", "PRECALL"):
                self._write_call(at, stack)
        elif name == "CALL_FUNCTION_EX":
            self._write_unpacked_call(stack, 1 + (_VERSION >= (3, 14) or argument & 1))
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and argument.name == "SUBSCR"):
            self._filter(self._sites.GetItem(), 2)
        elif name == "BINARY_OP":
            self._filter(sites.Binary(_operator_of(argument)), 2)
        elif name == "COMPARE_OP":
            is_tested = argument.name.endswith("_CAST") or _is_test(self._steps[at + 1].instruction.name)
            self._filter(sites.Binary(getattr(operator, Compare(argument).name[:2].lower()), is_tested=is_tested), 2)
        elif name == "CONTAINS_OP":
            self._filter(self._sites.Contains(), 2)
        elif name in _UNARY:
            self._filter(sites.Unary(_UNARY[name]), 1)
        elif name == "STORE_SUBSCR":
            self._write_item_store(stack[-2])
        elif name == "STORE_ATTR":
            self._filter(self._sites.SetAttribute(argument), 2)
        elif name == "STORE_GLOBAL":
            self._filter(sites.SetGlobal(), 1)
        elif name == "STORE_DEREF":
            self._emit(_LOAD_CELL, argument)
            self._ask(self._sites.SetCell(), 2)
        elif name == "GET_ITER":
            self._filter(self._sites.Iterate(), 1)
        elif name in ("UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"):
            self._filter(sites.Unpack(), 1)
        elif name in ("DICT_MERGE", "DICT_UPDATE"):
            self._tell(sites.Merge(), 1)
        elif name == "BEFORE_WITH":
            self._tell(self._sites.Enter(), 1)
        elif name == "IMPORT_NAME":
            self._tell(sites.Import(argument))
        elif name == "IMPORT_FROM":
            self._tell(self._sites.GetAttribute(argument), 1)
        elif name in ("BUILD_SET", "BUILD_MAP"):
            step = 1 + (name == "BUILD_MAP")
            for depth in range(step, step * argument + 1, step):
                self._tell(sites.Read(), depth)
        elif name == "FORMAT_VALUE" or name in _READ_AT_DEPTH:
            self._tell(sites.Read(), _READ_AT_DEPTH.get(name) or 1 + bool(argument & 4))
        else:
            self._tell(sites.Unknown())

    def _write_item_store(self, owner: Slot | InCell) -> None:
        if isinstance(owner, InCell) and self._sites is sites:
            self._emit(_LOAD_CELL, owner.variable)
            self._ask(sites.SetItemInCell(), 4)
            self._emit("UNPACK_SEQUENCE", 3)
        else:
            self._filter(self._sites.SetItem(is_local=owner is Slot.LOCAL), 3)

    def _load_attribute(self, instruction: Any) -> None:
        """A method is loaded as an attribute, so that each call has its whole callable in one place."""
        if not loads_method(instruction):
            self._items.append(instruction)
            return
        if instruction.name == "LOAD_METHOD":
            self._emit("LOAD_ATTR", instruction.arg)
        else:
            self._emit(instruction.name, (False, *instruction.arg[1:]))
        self._emit("PUSH_NULL")
        if NULL_COMES_FIRST:
            self._emit("SWAP", 2)

    def _write_loop_head(self, at: int) -> None:
        has_iterator = self._steps[at].instruction.name == "FOR_ITER"
        self._ask_about(self._sites.Loop(), *[1] * has_iterator)
        if self._is_generator:  # its copy lies behind, and conditional jumps go only forward
            watched = Label()
            self._emit(_JUMP_IF_TRUE.replace("TRUE", "FALSE"), watched)
            self._emit("JUMP_BACKWARD_NO_INTERRUPT", self._labels[_WHOLE, at])
            self._items.append(watched)
        else:
            self._emit(_JUMP_IF_TRUE, self._labels[at, at])

    def _write_call(self, at: int, stack: Stack) -> None:
        first = self._steps[at].instruction
        has_names_on_top = first.name == "CALL_KW"
        names = (
            first.arg if first.name == "KW_NAMES" else self._steps[at - 1].instruction.arg if has_names_on_top else ()
        )
        count = self._steps[at + (first.name == "KW_NAMES")].instruction.arg
        top = 1 + has_names_on_top
        depths = [depth for depth in range(count + top + 1, top - 1, -1) if stack[-depth] is not Slot.NULL]
        if len(depths) > 1 and stack[-depths[1]] is Slot.SELF_OR_NULL:
            self._tell(self._sites.Enter(), depths[0])
            return
        for copied, depth in enumerate(depths):
            self._emit("COPY", depth + copied)
        callee = stack[-depths[0]]
        if isinstance(callee, InCell) and callee.is_method and not names and self._sites is sites:
            self._emit(_LOAD_CELL, callee.variable)
            self._ask(sites.CallInCell(), len(depths) + 1)
        else:
            self._emit("BUILD_TUPLE", len(depths))
            self._ask(self._sites.Call(names, is_of_local=callee is Slot.METHOD_OF_LOCAL), 1)
        self._replace(depths[0])

    def _write_unpacked_call(self, stack: Stack, args_depth: int) -> None:
        depths = [depth for depth in range(args_depth + 2, 0, -1) if stack[-depth] is not Slot.NULL]
        self._ask_about(self._sites.CallUnpacked(), *depths)
        self._emit("UNPACK_SEQUENCE", 2)
        self._replace(depths[0] + 1)
        self._replace(args_depth)
