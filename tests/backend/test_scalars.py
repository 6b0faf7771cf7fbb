"""Every scalar operation on every backend: NumPy's bits where it is exact, and else within 4 ulp of the true value."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from scalars import BFLOAT16, FLOATS, REALS, assert_same, edges, pairs, random_bits, ufunc, ulps

import restride as rs
from restride import ops
from restride.backend.gpu import arithmetic as c_source
from restride.backend.gpu.emitter import evaluate
from restride.backend.llvm import arithmetic as llvm_ir
from restride.backend.llvm import ir, jit, table
from restride.backend.llvm.target import Target
from restride.backend.lowering import rules
from restride.backend.lowering.writer import Writer
from restride.backend.numpy import arithmetic as on_numpy
from restride.frontend.tensor import call
from restride.graph import apply, constant
from restride.graph.scalars import SCALARS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

APPROXIMATE = [name for name, row in SCALARS.items() if row.costly and row.kinds == "f"]
EXACT = [name for name in SCALARS if name in ops.UFUNCS and name not in APPROXIMATE]


def test_the_tables_have_the_same_rows():
    pytest.importorskip("jax")
    from restride.targets.jax.arithmetic import RULES as jax_rules
    from restride.targets.onnx.scalars import RULES as onnx_rules
    from restride.targets.torch.arithmetic import RULES as torch_rules

    for each in (on_numpy.RULES, rules.RULES, jax_rules, onnx_rules, torch_rules):
        assert each.keys() == SCALARS.keys()
    assert llvm_ir.STEPS.keys() == c_source.STEPS.keys()


def test_compiled_code_has_every_kind_that_a_row_names():
    for name, row in SCALARS.items():
        for dtype in [np.dtype(f"{kind}{1 if kind == 'b' else 8}") for kind in row.kinds]:
            assert rules.refusal(name, dtype, row.typing(dtype)) is None, (name, dtype)


def test_a_missing_rule_raises(monkeypatch, on_llvm):
    with pytest.raises(NotImplementedError, match="cube"):
        apply("cube", constant(1.0))
    monkeypatch.setitem(SCALARS, "cube", SCALARS["sqrt"])
    with pytest.raises(NotImplementedError, match="cube"):
        call(lambda x: apply("cube", x), np.ones(3)).compute()


def on_backends(dtypes, **usual):
    """Compiling is slow, so a backend named here takes only its usual dtypes unless --large is given."""
    cases = [
        pytest.param(
            name,
            dtype,
            id=f"{name}-{dtype}",
            marks=[] if dtype.name in usual.get(name, [dtype.name]) else pytest.mark.large,
        )
        for name in ("numpy", "llvm", "opencl", "cuda")
        for dtype in dtypes
    ]
    return pytest.mark.parametrize(("backend", "dtype"), cases, indirect=["backend"])


def together(tensors):
    """The results, joined as words in one call, so that few kernels are compiled."""
    word = f"u{max(tensor.dtype.itemsize for tensor in tensors)}"
    joined = rs.concatenate([call(ops.view, t, f"u{t.dtype.itemsize}").astype(word) for t in tensors]).compute()
    parts = np.split(joined, np.cumsum([tensor.size for tensor in tensors])[:-1])
    return [part.astype(f"u{t.dtype.itemsize}").view(t.dtype) for part, t in zip(parts, tensors)]


def exact_operands(dtype, count):
    rng = np.random.default_rng(0)
    wild, tame = random_bits(rng, dtype, 2 * count), (rng.normal(size=2 * count) * 10 ** rng.uniform(0, 8, 2 * count))
    drawn = [(wild != 0 if dtype.kind == "b" else wild), tame.astype("int64" if dtype.kind in "iu" else float)]
    drawn = [values.astype(dtype).reshape(2, -1) for values in drawn]
    return np.concatenate([pairs(edges(dtype), edges(dtype)), *drawn], 1)


@on_backends(
    REALS, llvm=["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64"], opencl=["int16"]
)
def test_exact_operations_have_numpys_bits(dtype, backend, scale):
    a, b = exact_operands(dtype, 1000 * scale)
    kind = "f" if dtype in FLOATS else dtype.kind
    names = [name for name in EXACT if kind in SCALARS[name].kinds]
    results = together([ufunc(name, *(a, b)[: SCALARS[name].arity]) for name in names])
    for name, actual in zip(names, results):
        expected = getattr(np, name)(*(a, b)[: SCALARS[name].arity])
        unordered_zeros = name in ("maximum", "minimum") or (name == "sign" and dtype == BFLOAT16)
        assert_same(actual, expected, name, zeros=not unordered_zeros)


@on_backends([np.dtype("complex64")], opencl=[])
def test_complex_parts(dtype, backend):
    z = edges(dtype)
    names = ["absolute", "conjugate", "isnan", "isinf", "isfinite"]
    results = together([ufunc(name, z) for name in names] + [call(ops.real, z), call(ops.imag, z)])
    assert ulps(results[0], np.abs(z.astype(np.clongdouble))).max() <= 4
    for name, actual in zip([*names[1:], "real", "imag"], results[1:]):
        assert_same(actual, getattr(np, name)(z), name)


def approximate_operands(name, dtype, count):
    """Edges, every magnitude, ordinary values, and where `name` is hardest."""
    rng = np.random.default_rng(0)
    arity, octaves = SCALARS[name].arity, 1074 if dtype == np.float64 else 149
    groups = [
        np.array(pairs(edges(dtype), edges(dtype)))[:arity],
        random_bits(rng, dtype, arity * count).reshape(arity, -1),
    ]
    groups += [rng.uniform(-width, width, (arity, count)) for width in (0.6, 2, 7, octaves)]
    if name in ("sin", "cos"):
        turns = np.rint(2 ** rng.uniform(0, 26, count)).astype(np.longdouble)
        groups += [[turns * np.arctan(np.longdouble(np.inf))], [[6381956970095103 * 2.0**797, 16367173 * 2.0**72]]]
    if name == "power":
        base = 2 ** (rng.uniform(-1, 1, count) * 2.0 ** rng.integers(-20, 4, count))
        groups += [[base, rng.uniform(-octaves, octaves, count) / np.log2(base)]]
        groups += [[rng.uniform(-9, 9, count), rng.integers(-30, 30, count)]]
    return np.concatenate([np.asarray(group).astype(np.float64).astype(dtype) for group in groups], 1)


def true_values(name, operands):
    wide = operands.astype(np.float64)
    if name == "erf":
        return np.array([math.erf(value) for value in wide[0]])
    return getattr(np, name)(*wide.astype(np.longdouble))


@on_backends(FLOATS, llvm=["bfloat16", "float32", "float64"], opencl=["float32"])
def test_functions_are_within_4_ulp(dtype, backend, scale):
    names = ["erf"] if backend == "numpy" else APPROXIMATE  # the others are NumPy's own there
    operands = {name: approximate_operands(name, dtype, 1500 * scale) for name in names}
    results = together([ufunc(name, *operands[name]) for name in names])
    for name, actual in zip(names, results):
        errors = ulps(actual, true_values(name, operands[name]))
        worst = errors.argmax()
        assert errors[worst] <= (4 if dtype.itemsize > 2 else 1), (name, operands[name][:, worst], actual[worst])


@pytest.mark.parametrize("dtype", [np.dtype("float32"), pytest.param(np.dtype("float64"), marks=pytest.mark.large)])
def test_functions_need_no_fused_multiply_add(dtype, on_llvm, scale, monkeypatch):
    def rounded_twice(at, a, b, c):
        return at.code.let(f"fadd {c}, {at.code.let(f'fmul {a}, {b.name}')}")

    monkeypatch.setitem(llvm_ir.STEPS, "multiply_add", rounded_twice)
    monkeypatch.setattr(table, "_kernels", table.BoundedCache(99))
    test_functions_are_within_4_ulp(dtype, "llvm", scale)


def hard_sums_of_products(dtype, count):
    """Edges, every magnitude, sums that cancel or are subnormal, and ties that a tiny addend decides."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    a, b = rng.normal(size=(2, count)).astype(dtype)
    short = rng.integers(1, 2 ** (info.nmant // 2 + 2), (2, count)).astype(dtype)
    tiny, low = np.ldexp(a, rng.integers(info.minexp - info.nmant, 9, count)), np.ldexp(short, info.minexp // 2 - 20)
    groups = [np.stack(np.meshgrid(*[edges(dtype)[::2]] * 2, edges(dtype))).reshape(3, -1)]
    groups += [random_bits(rng, dtype, 3 * count).reshape(3, -1), [a, b, -a * b], [a, b, tiny], [*short, tiny]]
    return np.concatenate([*groups, [*low, b * info.smallest_subnormal * 9], [tiny, b, a], [a, b, a[::-1]]], 1)


def rounded_once(a, b, c):
    """By fractions."""
    if not (np.isfinite([a, b]).all() and a and b):
        return a * b + c
    if not np.isfinite(c):
        return c
    exact, info = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)), np.finfo(a.dtype)
    size = abs(exact)
    octave = size.numerator.bit_length() - size.denominator.bit_length()
    unit = Fraction(2) ** (max(octave - (size < Fraction(2) ** octave), info.minexp) - info.nmant)
    nearest = round(size / unit) * unit
    return (math.inf if nearest > Fraction(float(info.max)) else float(nearest)) * (-1 if exact < 0 else 1)


def check_one_rounding(dtype, scale):
    operands = hard_sums_of_products(dtype, 700 * scale)[:, :: 7 if scale == 1 else 1].copy()
    expected = np.array([*map(rounded_once, *operands)], dtype)
    assert_same(call(lambda *nodes: apply("fused_multiply_add", *nodes), *operands).compute(), expected)


@on_backends(FLOATS[2:], opencl=["float32"])
def test_a_fused_multiply_add_rounds_once(dtype, backend, scale):
    check_one_rounding(dtype, scale)


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_it_rounds_once_without_the_instruction(dtype, on_llvm, scale, monkeypatch):
    monkeypatch.setattr(Target, "has_fma", False)
    monkeypatch.setattr(table, "_kernels", table.BoundedCache(9))
    check_one_rounding(dtype, scale)


def every_row():
    """One lowered expression that has each row for several dtypes, and the positions of its results."""
    writer, results = Writer(native_half=False), []
    for dtype in map(np.dtype, ("bool", "int8", "uint32", "int64", "float32", "float64")):
        for name, row in SCALARS.items():
            if dtype.kind in row.kinds:
                dtypes = [np.dtype(bool), dtype, dtype] if name == "where" else [dtype] * row.arity
                operands = [writer.read(position, each) for position, each in enumerate(dtypes)]
                results += rules.write(writer, name, operands, dtype, row.typing(dtype))
    return writer.builder.expression, [value.position for value in results]


@pytest.mark.parametrize(("triple", "cpu"), [("aarch64", "generic"), ("x86_64", "x86-64-v2")])
def test_every_row_compiles_for_other_processors_and_calls_no_library(triple, cpu):
    (expression, results), code, values = every_row(), ir.Function("rows", "ptr %data"), []
    for step in expression:
        if step.op == "read":
            vector = ir.Vector("", 4, llvm_ir.element_type(step.dtype))
            values.append(vector._replace(name=code.let(f"load volatile {vector.type}, ptr %data")))
        elif step.op == "literal":
            values.append(llvm_ir.literal(code, step, 4))
        else:
            operands = [values[arg] for arg in step.args]
            values.append(llvm_ir.compute(code, step.op, step.dtype, expression[step.args[-1]].dtype, operands))
    for position in results:
        code.do(f"store volatile {values[position]}, ptr %data")
    code.do("ret void")
    machine_code = jit.compile_object(ir.module(code), Target(f"{triple}-unknown-linux-gnu", cpu, ""))
    helpers = rb"\0(__\w+|mem\w+|(?:fma|fmod|sqrt|floor|ceil|trunc|roundeven|copysign|fabs)f?)\0"
    assert machine_code.startswith(b"\x7fELF") and not re.findall(helpers, machine_code)


def test_every_row_compiles_for_cuda():
    from restride.backend.gpu import cuda

    expression, results = every_row()
    reads = {
        step.args[0]: f"((volatile {c_source.c_type(step.dtype)} *)data)[THREAD]"
        for step in expression
        if step.op == "read"
    }
    lines = evaluate(expression, reads, "v")[0] + [f"sink[{n}] = v{position};" for n, position in enumerate(results)]
    source = "\n".join(["KERNEL(32) rows(char *data, f64 *sink) {", *lines, "}"])
    assert cuda.compile_cubin(source, 80).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_results_are_exact(dtype, on_llvm):
    """People take `floor(log10(x))` and compare `cos(0)` with 1."""
    counts, zero = np.arange(11, dtype=dtype), np.zeros(1, dtype)
    tens, twos = (np.array([base**count for count in range(11)], dtype) for base in (10, 2))
    cases = [
        ("log10", [tens], counts),
        ("log2", [twos], counts),
        ("exp2", [counts], twos),
        ("power", [10, counts], tens),
    ]
    cases += [("cbrt", [-(counts**3)], -counts)]
    cases += [("exp", [zero], zero + 1), ("cos", [zero], zero + 1), ("hypot", [counts * 3, counts * 4], counts * 5)]
    for name, operands, expected in cases:
        assert_same(ufunc(name, *operands).compute(), expected, name)
