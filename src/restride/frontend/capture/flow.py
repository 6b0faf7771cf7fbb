"""A code object as a list of steps: where each jumps, what handles its errors, and what lies on the stack before it."""

import enum
import sys
from typing import Any, NamedTuple

from bytecode import Bytecode, Instr, Label
from bytecode.instr import CellVar, TryBegin, TryEnd


class Slot(enum.Enum):
    """What is known of a place on the value stack."""

    VALUE = enum.auto()
    NULL = enum.auto()
    """The empty place beside a callable that has no `self`."""
    SELF_OR_NULL = enum.auto()
    BOOL = enum.auto()
    LOCAL = enum.auto()
    """The value of a local variable."""
    METHOD_OF_LOCAL = enum.auto()


class InCell(NamedTuple):
    """The value of a local variable that nested functions may share, or a method of that value."""

    variable: Any
    is_method: bool = False


Stack = tuple[Slot | InCell, ...]

NULL_COMES_FIRST = sys.version_info < (3, 13)

_GIVE_BOOL = frozenset({"IS_OP", "CONTAINS_OP", "UNARY_NOT", "TO_BOOL", "CHECK_EXC_MATCH"})
_ONLY_PUSH = frozenset({"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_GLOBAL"})
_ONLY_POP = ("POP_", "JUMP", "STORE_", "NOP", "NOT_TAKEN", "KW_NAMES", "RESUME")


class Handler(NamedTuple):
    target: int
    depth: int
    pushes_offset: bool


class Step(NamedTuple):
    instruction: Any
    target: int | None
    handler: Handler | None


class Flow:
    """`stacks` has None for a step that is never reached. `loops` maps the first step of each loop to its end."""

    def __init__(self, code: Bytecode) -> None:
        self.steps = _steps_of(code)
        self.stacks: list[Stack | None] = [None] * len(self.steps)
        self._spread([(0, ())], into_handlers=False)
        self.loops = self._loops()
        reached = [at for at, stack in enumerate(self.stacks) if stack is not None]
        self._spread([entry for at in reached for entry in self._handler_entry(at)], into_handlers=True)

    def _loops(self) -> dict[int, int]:
        """A handler's jump back into the body that it interrupted makes no loop."""
        loops = {}
        for at, (instruction, target, _) in enumerate(self.steps):
            if target is not None and target <= at and self.stacks[at] is not None:
                loops[target] = at + 1
            elif instruction.name == "FOR_ITER":
                loops[at] = at + 1
        return loops

    def _handler_entry(self, at: int) -> list[tuple[int, Stack]]:
        handler, stack = self.steps[at].handler, self.stacks[at]
        if handler is None or stack is None or len(stack) < handler.depth:
            return []
        return [(handler.target, stack[: handler.depth] + (Slot.VALUE,) * (1 + handler.pushes_offset))]

    def _spread(self, waiting: list[tuple[int, Stack]], *, into_handlers: bool) -> None:
        while waiting:
            at, stack = waiting.pop()
            known = self.stacks[at]
            if known is not None:
                stack = tuple([old if old == new else Slot.VALUE for old, new in zip(known, stack, strict=True)])
                if stack == known:
                    continue
            self.stacks[at] = stack
            instruction, target, _ = self.steps[at]
            if into_handlers:
                waiting += self._handler_entry(at)
            if target is not None:
                waiting.append((target, _after(instruction, stack, jumps=True)))
            if not instruction.is_final():
                waiting.append((at + 1, _after(instruction, stack, jumps=False)))


def loads_method(instruction: Any) -> bool:
    """Whether it gives two places, which a call will use."""
    name = instruction.name
    return name == "LOAD_METHOD" or (name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and instruction.arg[0] is True)


def _steps_of(code: Bytecode) -> list[Step]:
    places: dict[Label, int] = {}
    found: list[tuple[Any, Any]] = []
    block = None
    for item in code:
        if isinstance(item, Instr):
            found.append((item, block))
        elif isinstance(item, Label):
            places[item] = len(found)
        elif isinstance(item, TryBegin | TryEnd):
            block = item if isinstance(item, TryBegin) else None
    return [
        Step(
            instruction,
            places[instruction.arg] if isinstance(instruction.arg, Label) else None,
            block and Handler(places[block.target], block.stack_depth, block.push_lasti),
        )
        for instruction, block in found
    ]


def _method_of(owner: Slot | InCell) -> Slot | InCell:
    if isinstance(owner, InCell) and not owner.is_method:
        return InCell(owner.variable, is_method=True)
    return Slot.METHOD_OF_LOCAL if owner is Slot.LOCAL else Slot.VALUE


def _callable(slot: Slot | InCell) -> Stack:
    return (Slot.NULL, slot) if NULL_COMES_FIRST else (slot, Slot.NULL)


def _after(instruction: Any, stack: Stack, *, jumps: bool) -> Stack:
    """Every method is taken to be loaded as an attribute, as the rewritten code does."""
    name, argument = instruction.name, instruction.arg
    if "LOAD_FAST" in name:
        kept = stack[:-1] if name.startswith("STORE") else stack
        return kept + (Slot.LOCAL,) * name.count("LOAD_FAST")
    if name == "LOAD_DEREF" and isinstance(argument, CellVar):
        return (*stack, InCell(argument))
    if name == "PUSH_NULL":
        return (*stack, Slot.NULL)
    if name == "LOAD_GLOBAL" and argument[0]:
        return stack + _callable(Slot.VALUE)
    if loads_method(instruction):
        if name == "LOAD_SUPER_ATTR":
            return stack[:-3] + _callable(Slot.VALUE)
        return stack[:-1] + _callable(_method_of(stack[-1]))
    if name == "LOAD_SPECIAL":
        return (*stack[:-1], Slot.VALUE, Slot.SELF_OR_NULL)
    if name == "COPY":
        return (*stack, stack[-argument])
    if name == "SWAP":
        return (*stack[:-argument], stack[-1], *stack[1 - argument : -1], stack[-argument])
    if name == "PRECALL":
        return stack
    effect = -argument - 1 if name == "CALL" else 1 if name == "RETURN_GENERATOR" else instruction.stack_effect(jumps)
    if name.startswith(_ONLY_POP):
        return stack[: len(stack) + effect]
    if name in _ONLY_PUSH:
        return stack + (Slot.VALUE,) * effect
    depth, changed = len(stack) + effect, max(effect, 0) + 1
    below = stack[: max(depth - changed, 0)]
    # Whatever else may have changed is no longer known, but only a call takes an empty place.
    top = [slot if slot in (Slot.NULL, Slot.SELF_OR_NULL) else Slot.VALUE for slot in stack[len(below) : depth]]
    top += [Slot.VALUE] * (depth - len(below) - len(top))
    if name.startswith("CALL") or name in _GIVE_BOOL:
        top[-1] = Slot.BOOL if name in _GIVE_BOOL else Slot.VALUE
    return (*below, *top)
