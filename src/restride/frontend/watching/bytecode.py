"""The names that each line of a function uses, and what it does with them.

Expressions are rebuilt from the instructions' source positions, which needs no source text, and no knowledge of how a
version of Python lays out its stack.
"""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_NO_VALUE = ("PUSH_NULL", "PRECALL", "KW_NAMES", "RESUME", "EXTENDED_ARG", "COPY", "SWAP", "NOP")


class Path(NamedTuple):
    """A variable and attributes of it, as in `self.table.rows`."""

    is_global: bool
    names: tuple[str, ...]


class Expression(NamedTuple):
    """`path` is set where the expression is one, and `constant` where it is a string."""

    start: tuple[int, int]
    end: tuple[int, int]
    path: Path | None = None
    constant: str | None = None
    is_literal: bool = False
    offset: int = -1
    parts: tuple[Expression, ...] = ()
    root: Path | None = None
    """The path with which it begins."""


@dataclass
class Line:
    """`attributes` includes a closure's variables, which are looked up in functions as attributes are in objects."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    imports: list[str] = field(default_factory=list)
    calls: list[tuple[Path, list[Expression]]] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    """Each variable that is loaded, with as many attributes as follow it."""
    loose: set[str] = field(default_factory=set)
    """The attributes that are on no path, as in `f(x).name`."""
    indexed: list[Path] = field(default_factory=list)
    """What is indexed by anything but a literal."""


class Analysis(NamedTuple):
    lines: dict[int, Line]
    callees: set[int]
    """The offsets of the instructions that load something only to call it."""
    has_positions: bool


@functools.lru_cache(4096)
def analysed(code: CodeType, filename: str) -> Analysis:
    """`filename` only tells apart code objects that compare equal."""
    lines: defaultdict[int, Line] = defaultdict(Line)
    callees: set[int] = set()
    stack: list[Expression] = []
    for instruction in dis.get_instructions(code):
        row, last_row, column, last_column = instruction.positions or (None,) * 4
        if row is None or instruction.opname in _NO_VALUE:
            continue
        _note_names(instruction, lines[row], code)
        if last_row is None or column is None or last_column is None:
            continue
        whole = Expression((row, column), (last_row, last_column), offset=instruction.offset)
        parts: list[Expression] = []
        while stack and whole.start <= stack[-1].start and stack[-1].end <= whole.end:
            parts.insert(0, stack.pop())
        if parts and parts[0][:2] == whole[:2] and parts[0].parts and not parts[0].path:
            parts[:1] = parts[0].parts  # it only gathered the arguments of this call, under the call's position
        stack.append(_joined(instruction, whole._replace(parts=tuple(parts)), parts))
        _note_path(instruction, stack[-1], parts, lines[row])
        if parts and parts[0].root and parts[0].start == whole.start:
            stack[-1] = stack[-1]._replace(root=stack[-1].root or parts[0].root)
            if instruction.opname in _CALLS and parts[0].path:
                lines[row].calls.append((parts[0].path, parts[1:]))
                callees.add(parts[0].offset)
            elif _is_subscript(instruction) and not (parts[1:] and all(part.is_literal for part in parts[1:])):
                lines[row].indexed.append(parts[0].root)
    return Analysis(dict(lines), callees, bool(stack))


def _note_path(instruction: dis.Instruction, whole: Expression, parts: list[Expression], line: Line) -> None:
    if whole.path:
        if parts and parts[0].path in line.paths:
            line.paths.remove(parts[0].path)
        line.paths.append(whole.path)
    elif instruction.opname in _ATTRIBUTE_LOADS or instruction.opname in ("STORE_ATTR", "DELETE_ATTR"):
        line.loose.add(instruction.argval)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _note_names(instruction: dis.Instruction, line: Line, code: CodeType) -> None:
    action, _, kind = instruction.opname.partition("_")
    name = instruction.argval
    if kind in ("GLOBAL", "NAME") and action != "IMPORT":
        line.globals.add(name)
    elif kind == "ATTR" or instruction.opname in _ATTRIBUTE_LOADS or (kind == "DEREF" and name in code.co_freevars):
        line.attributes.add(name)
    elif instruction.opname == "IMPORT_NAME":
        line.imports.append(name)
    else:
        return
    if action in ("STORE", "DELETE"):
        line.stored.add(name)


def _joined(instruction: dis.Instruction, whole: Expression, parts: list[Expression]) -> Expression:
    opname, value = instruction.opname, instruction.argval
    if opname in ("LOAD_CONST", "LOAD_SMALL_INT") and not parts:
        return whole._replace(constant=value if isinstance(value, str) else None, is_literal=True)
    if opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")) and not parts:
        # One instruction may load two variables. Its position is that of the first.
        name = value[0] if isinstance(value, tuple) else value
        path = Path(opname in ("LOAD_GLOBAL", "LOAD_NAME"), (name,))
        return whole._replace(path=path, root=path)
    if opname in ("LOAD_ATTR", "LOAD_METHOD") and len(parts) == 1 and parts[0].path:
        path = parts[0].path._replace(names=(*parts[0].path.names, value))
        return whole._replace(path=path, root=path)
    return whole
