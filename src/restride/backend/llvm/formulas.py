"""Native evaluation of a derivation's integer steps. One small interpreter serves them all, so none is compiled."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from restride._support.dtypes import Array
from restride._support.errors import RefusalError
from restride._support.layout import ARRAY_DATA, address_of
from restride._support.symbolic import Formulas
from restride.backend.llvm.ir import Function, module
from restride.backend.llvm.jit import Code

# A program begins with these words. Three for each step follow, and then the step that gives each output.
_STEPS, _OUTPUTS, _HEADER = range(3)
_LEAVES = "input", "constant", "lookup", "guard"
_OPS = *_LEAVES, "add", "sub", "mul", "floordiv", "mod", "min", "max", "gcd", "less", "at_most", "equal"
_PREDICATES = {"less": "slt", "at_most": "sle", "equal": "eq"}
_TUPLE_ITEMS = tuple.__basicsize__


class Evaluator:
    """Raises RefusalError for formulas that compute with floats."""

    def __init__(self, formulas: Formulas) -> None:
        steps, outputs = formulas
        if any(step.op not in _OPS or type(step.a) is not int or abs(step.a) >= 2**63 for step in steps):
            raise RefusalError("a formula is not of 64-bit integers")
        words = [word for op, a, b in steps for word in (_OPS.index(op), a, b)]
        self._program = np.array([len(steps), len(outputs), *words, *outputs], np.int64)
        self._address, self._size = address_of(self._program), 1 + len(outputs) + len(steps)
        self._evaluate = interpreter()

    def __call__(self, inputs: bytes, tables: tuple[Array, ...]) -> Array | None:
        """The outputs, from position 1 on. None if a guard fails, or a step overflows or divides by 0."""
        words = np.empty(self._size, np.int64)
        self._evaluate(self._address, inputs, tables, words)
        return words if words[0] else None


@functools.cache
def interpreter() -> Callable[[int, bytes, tuple[Array, ...], Array], None]:
    code = Code(module(_source()), ["evaluate"])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    parameters = ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object, ctypes.py_object
    return ctypes.PYFUNCTYPE(None, *parameters)(code.addresses[0])


def _source() -> Function:
    code = Function("evaluate", "ptr %program, ptr %inputs, ptr %tables, ptr %array")
    words, failed = code.word(code.offset("%array", ARRAY_DATA), 0, "ptr"), code.new_label()
    count, outputs = code.word("%program", _STEPS), code.word("%program", _OUTPUTS)
    steps, values = code.word_at("%program", _HEADER), code.word_at(words, code.op("add", outputs, 1))
    code.set_word(words, 0, 0)
    with code.loop(0, count) as position:
        step = code.word_at(steps, code.op("mul", position, 3))
        op, a, b = (code.word(step, field) for field in range(3))
        cases, done = [code.new_label() for _ in _OPS], code.new_label()
        targets = " ".join(f"i64 {number}, label %{case}" for number, case in enumerate(cases))
        code.do(f"switch i64 {op}, label %{failed} [{targets}]")
        for name, case in zip(_OPS, cases):
            code.label(case)
            if name in _LEAVES:
                value = _leaf(code, name, a, b, values, failed)
            else:
                value = _operation(code, name, code.word(values, a), code.word(values, b), failed)
            code.set_word(values, position, value)
            code.do(f"br label %{done}")
        code.label(done)
    wanted = code.word_at(steps, code.op("mul", count, 3))
    with code.loop(0, outputs) as output:
        code.set_word(code.word_at(words, 1), output, code.word(values, code.word(wanted, output)))
    code.set_word(words, 0, 1)
    code.enter(failed)
    code.do("ret void")
    return code


def _leaf(code: Function, name: str, a: str, b: str, values: str, failed: str) -> str:
    if name == "input":
        return code.let(f"load i64, ptr {code.word_at('%inputs', a)}, align 1")
    if name == "guard":
        code.jump_if(code.test("ne", code.word(values, a), b), failed)
    elif name == "lookup":  # a table begins with its number of entries
        array = code.word(code.offset("%tables", _TUPLE_ITEMS), b, "ptr")
        table, index = code.word(code.offset(array, ARRAY_DATA), 0, "ptr"), code.word(values, a)
        code.jump_if(code.test("uge", index, code.word(table)), failed)
        return code.word(code.word_at(table, 1), index)
    return a


def _operation(code: Function, name: str, a: str, b: str, failed: str) -> str:
    if name in _PREDICATES:
        return code.select(code.test(_PREDICATES[name], a, b), 1, 0)
    if name in ("min", "max"):
        return code.op(f"s{name}", a, b)
    if name == "gcd":
        return _gcd(code, a, b)
    if name in ("floordiv", "mod"):
        code.jump_if(code.test("eq", b, 0), failed)
        code.jump_if(code.test("eq", a, -(2**63)), failed)
        quotient, rest = code.op("sdiv", a, b), code.op("srem", a, b)
        signs_differ = code.test("slt", code.op("xor", rest, b), 0)
        rounded_up = code.let(f"and i1 {signs_differ}, {code.test('ne', rest, 0)}")
        if name == "mod":
            return code.select(rounded_up, code.op("add", rest, b), rest)
        return code.select(rounded_up, code.op("sub", quotient, 1), quotient)
    pair = code.call("{i64, i1}", f"llvm.s{name}.with.overflow.i64", f"i64 {a}", f"i64 {b}")
    code.jump_if(code.let(f"extractvalue {{i64, i1}} {pair}, 1"), failed)
    return code.let(f"extractvalue {{i64, i1}} {pair}, 0")


def _gcd(code: Function, a: str, b: str) -> str:
    x, y = (code.variable(code.op("smax", each, code.op("sub", 0, each))) for each in (a, b))
    with code.forever() as found:
        divisor = y.get()
        code.jump_if(code.test("eq", divisor, 0), found)
        y.set(code.op("urem", x.get(), divisor))
        x.set(divisor)
    return x.get()
