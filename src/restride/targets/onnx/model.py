"""A graph as an ONNX model: the model's inputs, its run-time checks, and each primitive's operators."""

import numpy as np
import onnx

from restride import graph
from restride._support.dtypes import Array
from restride._support.errors import ShapeError
from restride.arrays import Stored, adapter
from restride.graph import Dim, Guard, Node, Source, dims
from restride.targets.onnx import arithmetic, merges, movement, resizing, scalars, scans, windows
from restride.targets.onnx.builder import IR_VERSION, OPSET, Builder, Value, element_type
from restride.targets.onnx.writer import Writer, Written


def model_of(outputs: dict[str, Node], *, renames: bool) -> onnx.ModelProto:
    """The `onnx.ModelProto` of named nodes. With `renames`, an output gives way to an input of its name."""
    inputs = _inputs(list(outputs.values()))
    if not renames and (clashes := sorted(outputs.keys() & inputs.keys())):
        raise ValueError(f"export: {clashes} name both an input and an output")
    builder = Builder(inputs)
    outputs = {builder.fresh_name(name, numbered=False): node for name, node in outputs.items()}
    given = {name: Value(name, sources[0].dtype) for name, sources in inputs.items()}
    symbols, failures = _symbols(builder, inputs, given)

    # The checks read the inputs as given. All else reads them through a gate that waits for the checks.
    checker = _Translation(builder, symbols, given)
    passed = checker.checks(list(outputs.values()), failures)
    gated = given if passed is None else {name: _gated(builder, value, passed) for name, value in given.items()}
    translation = _Translation(builder, symbols, gated)
    results = [translation.value(node) for node in outputs.values()]
    if passed is not None and not any(passed.name in node.output for node in builder.nodes_behind(results)):
        results[0] = _gated(builder, results[0], passed)

    nodes = _with_output_names(builder, dict(zip(outputs, results)))
    read = {name for node in nodes for name in node.input}
    body = onnx.helper.make_graph(
        nodes,
        "restride",
        [_declared(name, sources[0]) for name, sources in inputs.items()],
        [_declared(name, node) for name, node in outputs.items()],
        [onnx.numpy_helper.from_array(array, name) for name, array in builder.constants.items() if name in read],
        value_info=[_declared(x.name, inputs[name][0]) for name, x in gated.items() if x.name in read - {name}],
    )
    return onnx.helper.make_model(
        body,
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="restride",
    )


class _Translation(Writer):
    """Writes a node, and all that it needs, when its value is first asked for."""

    def __init__(self, builder: Builder, symbols: dict[str, Value], inputs: dict[str, Value]) -> None:
        super().__init__(builder, symbols)
        self._inputs = inputs

    def value(self, node: Node) -> Value:
        if node not in self.written:
            for step in graph.walk([node]):
                if step not in self.written:
                    element_type(step.dtype)
                    result = self._translated(step)
                    self.written[step] = result if isinstance(result, Written) else Written(result)
        return super().value(node)

    def checks(self, outputs: list[Node], failures: list[tuple[Value, str]]) -> Value | None:
        """A zero that exists only once every rule has held, in the order in which they were made."""
        guards: dict[dims.Extent, Guard] = {}
        for node in _with_deciding_nodes(outputs):
            if isinstance(node, Guard):
                guards.setdefault(node.condition, node)
        passed = None
        for failed, message in [*failures, *[(self.extents.one(1 - c), _message(g)) for c, g in guards.items()]]:
            passed = self.builder.zero_unless(failed if passed is None else self.op("Add", passed, failed), message)
        return passed

    def _translated(self, node: Node) -> Value | Written:
        match node:
            case Source():
                return self._inputs[str(node.name)] if node.data is None else self.constant(_data(node), node.dtype)
            case Guard():
                return self.written[node.x]
            case graph.Iota():
                return self.extents.iota(node.count)
            case graph.Reshape():
                return self.reshape(self.value(node.x), node.shape)
            case graph.Transpose():
                return self.transpose(self.value(node.x), node.axes)
            case graph.Slice():
                return movement.slice_of(self, node)
            case graph.Concat():
                return movement.concat(self, node)
            case graph.Broadcast():
                value, thin = self.written[node.x]
                return Written(value, thin | {a for a in range(node.ndim) if node.shape[a] != node.x.shape[a]})
            case graph.Cast():
                value, thin = self.written[node.x]
                return Written(arithmetic.cast(self.builder, value, node.dtype), thin)
            case graph.Map():
                values, thins = zip(*[self.written[operand] for operand in node.operands])
                return Written(scalars.apply(self.builder, node.op, list(values)), frozenset.intersection(*thins))
            case graph.Reduce():
                return arithmetic.reduced(self, node)
            case graph.Scan():
                return scans.scanned(self, node)
            case graph.Resample():
                return resizing.resample(self, node)
            case graph.Unfold():
                return windows.unfold(self, node)
            case graph.Crops():
                return windows.crops(self, node)
            case graph.Fold():
                return merges.fold(self, node)
            case graph.Paste():
                return merges.paste(self, node)
        raise NotImplementedError(f"export: no ONNX form for {node.label}")


def _inputs(outputs: list[Node]) -> dict[str, list[Source]]:
    """The sources that each name feeds, in the order in which they were declared."""
    inputs: dict[str, list[Source]] = {}
    for source in sorted(graph.unknowns(outputs)[0], key=lambda source: source.serial):
        if source.data is None:
            if not source.name:
                raise TypeError(
                    "export: an input has no name; a tensor that stands in for an array in fuse cannot be exported"
                )
            first = inputs.setdefault(source.name, [source])[0]
            if (first.dtype, first.ndim) != (source.dtype, source.ndim):
                raise ShapeError(f"export: two inputs called {source.name!r} differ: {first} and {source}")
            inputs[source.name] += [source] * (source is not first)
    return inputs


def _symbols(
    builder: Builder, inputs: dict[str, list[Source]], given: dict[str, Value]
) -> tuple[dict[str, Value], list[tuple[Value, str]]]:
    """Each unknown extent's value, and a failure flag for each further claim on it: runtimes check none."""
    symbols: dict[str, Value] = {}
    failures = []
    for name, sources in inputs.items():
        for source in sources:
            for axis, extent in enumerate(source.shape):
                found = builder.op("Shape", given[name], start=axis, end=axis + 1)
                if isinstance(extent, Dim):
                    claimed = symbols.setdefault(repr(extent), found)
                else:
                    claimed = found if source is sources[0] else builder.constant([extent])
                if claimed != found:
                    differs = builder.cast(builder.op("Not", builder.op("Equal", claimed, found)), found.dtype)
                    failures.append((differs, f"axis {axis} of input {name!r} must have the extent {extent}"))
    return symbols, failures


def _with_deciding_nodes(outputs: list[Node]) -> list[Node]:
    """Every node behind `outputs`, those whose entries are read as extents included."""
    nodes, seen = graph.walk(outputs), set()
    pending: list[object] = [parameter for node in nodes for parameter in vars(node).values()]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple | list):
            pending += item
        elif isinstance(item, Dim):
            pending += [atom for term in item.terms for atom in term]
        elif isinstance(item, dims.Atom) and item not in seen:
            seen.add(item)
            pending += item.args
            if item.op == "element" and item.args[0] not in seen:
                seen.add(item.args[0])
                behind = graph.walk(item.args[:1])
                nodes = behind + nodes
                pending += [parameter for node in behind for parameter in vars(node).values()]
    return nodes


def _gated(builder: Builder, x: Value, passed: Value) -> Value:
    """`x`, unchanged and not copied, but only once `passed` has been computed."""
    return builder.op("Reshape", x, builder.op("Add", builder.op("Shape", x), passed), allowzero=1)


def _message(guard: Guard) -> str:
    def brief(value: object) -> object:
        if isinstance(value, tuple | list):
            return type(value)(map(brief, value))
        return _Unknown() if isinstance(value, Dim) and _symbol_name(value) is None else value

    return guard.message.format(*map(brief, guard.values))


class _Unknown:
    """Stands in a message for an expression, which can be far too long to print."""

    def __repr__(self) -> str:
        return "?"


def _symbol_name(extent: Dim) -> str | None:
    atom = dims.symbol_atom(extent)
    return repr(atom) if atom is not None and atom.op == "symbol" else None


def _declared(name: str, node: Node) -> onnx.ValueInfoProto:
    shape = [_symbol_name(extent) if isinstance(extent, Dim) else extent for extent in node.shape]
    return onnx.helper.make_tensor_value_info(name, element_type(node.dtype), shape)


def _with_output_names(builder: Builder, results: dict[str, Value]) -> list[onnx.NodeProto]:
    nodes = builder.nodes_behind(results.values())
    read, makers = {name for node in nodes for name in node.input}, {node.output[0]: node for node in nodes}
    values = [result.name for result in results.values()]
    for name, value in zip(results, values):
        if value in makers and value not in read and values.count(value) == 1:
            makers[value].output[0] = name
        else:
            nodes.append(onnx.helper.make_node("Identity", [value], [name]))
    return nodes


def _data(source: Source) -> Array:
    view = adapter(source.data).view(source.data)
    if isinstance(view, Stored):
        return view.read(tuple(slice(0, extent) for extent in view.shape))
    if not isinstance(view, np.ndarray):
        raise TypeError(f"export: an array of shape {source.shape} is on a device: bring it to the host first")
    return view
