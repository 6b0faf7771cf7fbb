"""Compiling the script, and the modules beside it, with a probe on each function and method."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from restride._support.frames import is_installed

_PROBED = "__import__('restride.advice.probes', fromlist=['probed']).probed"
_PROBED_SPECIAL_METHODS = ("__init__", "__call__", "__getitem__", "__next__")
_LOOKING_AT_CALLERS = frozenset({"stacklevel", "_getframe", "currentframe", "f_back", "extract_stack", "print_stack"})


def compiled(source: bytes, filename: str) -> CodeType:
    tree = ast.parse(source, filename)
    functions = [*_functions_in(tree)]
    recursive = _recursive(functions)
    for function in [each for each in functions if each.name not in recursive and _can_be_probed(each)]:
        decorator = ast.parse(_PROBED, mode="eval").body
        for node in ast.walk(decorator):
            node.lineno = node.end_lineno = function.lineno  # type: ignore[attr-defined]
        function.decorator_list.append(decorator)
    return compile(tree, filename, "exec", dont_inherit=True)


def _functions_in(scope: ast.AST) -> Iterator[ast.FunctionDef]:
    """One that is defined inside another counts as part of that."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef):
            yield node
        elif not isinstance(node, ast.AsyncFunctionDef | ast.expr):
            yield from _functions_in(node)


def _can_be_probed(function: ast.FunctionDef) -> bool:
    """A generator's call does no work. A probe's frames would show to one that looks at its callers."""
    name, nodes = function.name, [node for statement in function.body for node in ast.walk(statement)]
    if name.startswith("__") and name.endswith("__") and name not in _PROBED_SPECIAL_METHODS:
        return False
    words = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "arg")}
    has_stack_level = any(_callee(call).endswith("warn") and len(call.args) > 2 for call in _calls_in(function))
    is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)
    return not is_generator and not has_stack_level and words.isdisjoint(_LOOKING_AT_CALLERS)


def _recursive(functions: Sequence[ast.FunctionDef]) -> set[str]:
    """The names of those that lead back to themselves, whose probes would use up the limit of recursion."""
    callees: dict[str, set[str]] = {function.name: set() for function in functions}
    for function in functions:
        callees[function.name] |= callees.keys() & map(_callee, _calls_in(function))
    found = set()
    for name, direct in callees.items():
        reached = [*direct]
        for each in reached:
            reached += callees[each].difference(reached)
        found |= {name}.intersection(reached)
    return found


def _calls_in(function: ast.FunctionDef) -> list[ast.Call]:
    return [node for statement in function.body for node in ast.walk(statement) if isinstance(node, ast.Call)]


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).removeprefix("self.")


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """No cached bytecode is read or written."""
        return compiled(self.get_data(self.path), self.path)


class ProbingFinder:
    """For `sys.meta_path`. It takes the modules and packages that lie in the script's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        places = self._folder / package, self._folder / f"{package}.py"
        if package == "restride" or not any(map(Path.exists, places)):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader or is_installed(spec.loader.path):
            return None
        if not any(map(Path(spec.loader.path).is_relative_to, places)):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec
