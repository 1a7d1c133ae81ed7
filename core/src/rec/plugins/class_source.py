"""The source of a class in memory, with the imports, constants and definitions that it uses."""

import ast
import dis
import inspect
import linecache
import math
import symtable
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rec.errors import RecError
from rec.plugins.installed import entry_points

_MAX_ARRAY_SIZE = 10_000
_OPERATORS = ("BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "UNARY_NEGATIVE", "UNARY_INVERT")


class ClassSource:
    """The `text` of a module that defines a class. Comments and layout have no effect on it."""

    def __init__(self, component: type[Any]) -> None:
        self._imports: set[str] = set()
        self._definitions: list[str] = []
        self._values: dict[str, Any] = {}
        self._copied: list[str] = []
        self._packages = {entry.module.partition(".")[0] for entry in entry_points()}
        self._define(component.__name__, component, component.__name__)
        imports = sorted(self._imports, key=lambda line: ("__future__" not in line, line))
        self.text = "\n\n\n".join(filter(None, ["\n".join(imports), *self._definitions]))

    def outline(self, module: Mapping[str, Any]) -> dict[str, Any]:
        """What the definitions hold in a module that has run `text`, by dotted name."""
        return {part: held for name in self._copied for part, held in _outline(module[name], name)}

    def require_same(self, now: Mapping[str, Any]) -> None:
        """Refuse a class that differs from this `outline`: it was patched, or holds on to older values."""
        then = self.outline(self._values)
        for part in {**then, **now}:
            if then.get(part) != now.get(part) and not self._has_rewritten_asserts(then.get(part)):
                raise RecError(
                    f"{part} is not what its source would define now",
                    remedy="Something has changed since it was defined. Run its cell or reload its module.",
                )

    @staticmethod
    def _has_rewritten_asserts(outline: Any) -> bool:
        """pytest rewrites a function that asserts, which then cannot be compared with its source."""
        return "'@pytest_ar'" in repr(outline)

    def _define(self, name: str, value: Any, user: str) -> None:
        """Bind a name as it is bound in the definition of `user`."""
        if name in self._values:
            if self._values[name] is not value and not _is_same_constant(self._values[name], value):
                raise RecError(
                    f"{user} needs two different things named {name}",
                    remedy="If one is left from an earlier run of its cell, run the later cells again.",
                )
            return
        self._values[name] = value
        if line := self._import_of(name, value):
            self._imports.add(line)
        elif literal := _literal(value, lambda item: self._name_item(item, name, user)):
            self._definitions.append(f"{name} = {literal}")
        elif isinstance(value, type) or _function_in(value):
            if value.__name__ in (name, "<lambda>"):
                self._copy(name, value)
            else:
                self._define(value.__name__, value, user)
                self._definitions.append(f"{name} = {value.__name__}")
        elif isinstance(value, ModuleType):
            raise RecError(
                f"{user} uses the module {value.__name__}, which is part of no installed package",
                remedy=f"Import what it needs by name, as in `from {value.__name__} import ...`.",
            )
        else:
            raise RecError(
                f"{user} uses the variable {name}, whose {type(value).__name__} cannot be saved as code",
                remedy=f"Make it within {user}, or take the numbers that it needs from it beforehand.",
            )

    def _name_item(self, item: Any, collection: str, user: str) -> str | None:
        """Give a name to a class or function within a collection, as in `{"relu": nn.ReLU}`."""
        if not (isinstance(item, type) or inspect.isroutine(item)):
            return None
        name = f"{collection}_item_{len(self._values)}"
        self._define(name, item, user)
        return name

    def _copy(self, name: str, value: Any) -> None:
        definition = _definition_of(value)
        source, scope = ast.unparse(definition), _scope_of(value, definition)
        if isinstance(definition, ast.Lambda):
            source = f"{name} = {source}"
        if type(future := scope.get("annotations")).__module__ == "__future__":
            self._define("annotations", future, name)
        for used in sorted(set(_global_names(symtable.symtable(source, "<class>", "exec")))):
            if used in scope and used != name and not used.startswith("__"):
                self._define(used, scope[used], name)
        self._imports |= {f"__import__({module!r})" for module in _submodules(definition, self._values)}
        self._definitions.append(source)
        self._copied.append(name)

    def _import_of(self, name: str, value: Any) -> str | None:
        if isinstance(value, ModuleType):
            alias = "" if name == value.__name__ else f" as {name}"
            return f"import {value.__name__}{alias}" if self._is_installed(value.__name__) else None
        home, own_name = getattr(value, "__module__", None), getattr(value, "__name__", name)
        if not (isinstance(home, str) and isinstance(own_name, str) and self._is_installed(home)):
            return None
        # The shortest path is the public one, which later releases of the package will still have.
        parts = home.split(".")
        for module in (".".join(parts[:depth]) for depth in range(1, len(parts) + 1)):
            if getattr(sys.modules.get(module), own_name, None) is value:
                return f"from {module} import {own_name}" + ("" if name == own_name else f" as {name}")
        return None

    def _is_installed(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package == "__main__":
            return False
        path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        is_standard = package in sys.builtin_module_names or path.is_relative_to(sysconfig.get_path("stdlib"))
        return (
            is_standard
            or package in self._packages
            or bool({"site-packages", "dist-packages"} & {*path.parts})
        )


def _submodules(definition: ast.AST, scope: Mapping[str, Any]) -> Iterator[str]:
    """The modules that are reached through a package, since `import sklearn` may not load `sklearn.svm`."""
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            if isinstance(package := scope.get(first), ModuleType):
                found: object = package
                for name in rest:
                    found = getattr(found, name, None)
                if isinstance(found, ModuleType) and found.__name__ == ".".join([package.__name__, *rest]):
                    yield found.__name__


def _literal(value: Any, name_of: Callable[[Any], str | None] | None = None) -> str | None:
    """The source of a constant, or None. `name_of` is asked about the items that are not constants."""
    kind = type(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if value is None or kind in (bool, int, str, bytes, range):
        return repr(value)
    if kind not in (dict, list, tuple, set, frozenset):
        return _array_literal(value)
    if kind in (set, frozenset):  # Their items are sorted, so that the source never varies.
        items = sorted(_literal(item) or "" for item in value)
    else:
        given = value.items() if kind is dict else value
        items = [_literal(item, name_of) or (name_of and name_of(item)) or "" for item in given]
    if not all(items):
        return None
    listed = ", ".join(items)
    if kind is tuple:
        return f"({listed}{',' * (len(items) == 1)})"
    return f"[{listed}]" if kind is list else f"{kind.__name__}([{listed}])"


def _array_literal(value: Any) -> str | None:
    """The source of a number or a small array of numpy, or of a small tensor, dtype or device of torch."""
    if (np := sys.modules.get("numpy")) and (type(value) is np.ndarray or isinstance(value, np.generic)):
        is_small = 0 < value.size <= _MAX_ARRAY_SIZE and value.dtype.kind in "biufUO"
        if is_small and (items := _literal(value.tolist())):
            array = f"__import__('numpy').array({items}, {str(value.dtype)!r})"
            return f"{array}[()]" if isinstance(value, np.generic) else array
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.dtype):
            return f"__import__('torch').{str(value).removeprefix('torch.')}"
        if isinstance(value, torch.device):
            return f"__import__('torch').device({str(value)!r})"
        is_fixed = type(value) is torch.Tensor and value.layout == torch.strided and not value.requires_grad
        if is_fixed and 0 < value.numel() <= _MAX_ARRAY_SIZE and (items := _literal(value.tolist())):
            options = f"dtype={_literal(value.dtype)}, device={str(value.device)!r}"
            return f"__import__('torch').tensor({items}, {options})"
    return None


def _is_same_constant(one: Any, other: Any) -> bool:
    return _literal(one) is not None and _literal(one) == _literal(other)


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        # In a class, `size = size` reads the global before it sets the attribute.
        if symbol.is_referenced() and (symbol.is_global() or isinstance(table, symtable.Class)):
            yield symbol.get_name()
    for inner in table.get_children():
        yield from _global_names(inner)


def _function_in(member: Any) -> FunctionType | None:
    """The function behind a method, a property or a decorator."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property | cached_property):
        member = member.fget if isinstance(member, property) else member.func
    # A bound method is no such function: its object would be lost.
    function = inspect.unwrap(member) if callable(member) and not inspect.ismethod(member) else None
    return function if isinstance(function, FunctionType) else None


def _functions_of(value: Any) -> list[FunctionType]:
    """The functions that were written in a definition."""
    members = vars(value).values() if isinstance(value, type) else [value]
    functions = filter(None, map(_function_in, members))
    return [
        each for each in functions if f"{each.__code__.co_qualname}.".startswith(f"{value.__qualname__}.")
    ]


def _scope_of(value: Any, definition: ast.AST) -> dict[str, Any]:
    """What names mean in a definition, which may lie within a function."""
    functions = _functions_of(value)
    scope = dict(functions[0].__globals__ if functions else _module_scope(value))
    # A base may have been redefined since, and the class still has the old one.
    for written, base in zip(getattr(definition, "bases", ()), getattr(value, "__bases__", ()), strict=False):
        if isinstance(written, ast.Name):
            scope[written.id] = base
    # After `size = n` in a class within a function, only the attribute still knows what n was.
    for statement in definition.body if isinstance(definition, ast.ClassDef) else ():
        match statement:
            case ast.Assign([ast.Name(attribute)], ast.Name(variable)) if attribute in vars(value):
                scope.setdefault(variable, vars(value)[attribute])
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                scope[name] = cell.cell_contents
    return scope


def _module_scope(value: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(value.__module__), "__dict__", {})


def _definition_of(value: Any) -> ast.AST:
    """A function knows its cell or file, and its line. A class without one is taken to be the newest."""
    scope, line = _module_scope(value), None
    linecache.checkcache()  # A file may have been edited and reloaded since it was last read.
    if functions := _functions_of(value):
        code = functions[0].__code__
        texts, line = ["".join(linecache.getlines(code.co_filename))], code.co_firstlineno
    else:
        texts = [*scope.get("_ih", ()), "".join(linecache.getlines(scope.get("__file__") or ""))]
    for text in reversed(texts):
        with suppress(SyntaxError):  # IPython's history `_ih` has the cells that failed too.
            found = [
                node
                for node in ast.walk(ast.parse(text))
                if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Lambda)
                and getattr(node, "name", "<lambda>") == value.__name__
                and (line is None or line in _lines_of(node))
            ]
            if len(found) > 1 and isinstance(found[0], ast.Lambda):
                raise RecError(
                    "rec cannot tell apart the lambdas on one line", remedy="Define them with def."
                )
            if found:
                return found[-1]
    raise RecError(
        f"Python has not kept the source of {value.__name__}",
        remedy="Define it in a file or a notebook's cell, and not under a %% magic or through exec.",
    )


def _lines_of(node: ast.ClassDef | ast.FunctionDef | ast.Lambda) -> range:
    first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
    return range(first, (node.end_lineno or 0) + 1)


def _outline(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What a definition fixed when it ran, by dotted name, in a form that compares across modules."""
    if function := _function_in(value):
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        yield name, (list(_words_of(function.__code__)), list(map(_literal, defaults)), _wrappers(value))
    elif isinstance(value, type) and value.__qualname__.rpartition("<locals>.")[2] == name:
        yield name, [base.__name__ for base in value.__mro__]
        for key, field in getattr(value, "model_fields", {}).items():
            yield f"{name}.{key}", _literal(field.default)
        for key, member in list(vars(value).items()):
            if not key.startswith("__") or _function_in(member):
                yield from _outline(member, f"{name}.{key}")
    else:
        yield name, _literal(value)


def _wrappers(function: Any) -> int:
    """How many decorators wrap a function. Its source lacks those that were applied afterwards."""
    return 1 + _wrappers(function.__wrapped__) if hasattr(function, "__wrapped__") else 0


def _words_of(code: CodeType) -> Iterator[Any]:
    """The names, operators and constants in a function. Its bytecode would depend on its module."""
    yield {*code.co_names, *code.co_freevars} - {"__class__"}
    yield {(each.opname, each.argrepr) for each in dis.get_instructions(code) if each.opname in _OPERATORS}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_of(constant)
        elif isinstance(constant, int | float | str) and "<locals>" not in str(constant):
            yield repr(constant)
