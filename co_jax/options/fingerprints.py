"""A digest of the user's own code behind a method or a model.

It follows what that code can reach: its classes, the functions and constants that those name, and
so on into other files. Comments, docstrings, layout, where the files lie, code that is never named,
and the insides of libraries all leave it alone. So unlike a trace, it outlasts an upgrade.
"""

import argparse
import ast
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import linecache
import numbers
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jax
import numpy as np

from co_jax import settings
from co_jax.models.nnx_model import Graph

LIBRARIES = {*sys.stdlib_module_names, "co_jax", "jax", "flax", "optax", "chex", "numpy"}
PLAIN = (numbers.Number, str, bytes, range, slice, enum.Enum, types.NoneType)
ARGUMENTS = (numbers.Number, np.generic, np.ndarray, jax.Array, functools.partial)
# In the full names of the functions that `dataclasses` writes, and Python for annotations.
GENERATED = {"__create_fn__", "__annotate__"}
ARRAY = "jaxlib._jax.Array"  # its name in JAX 0.10, and so in the digests of saved runs
_FILLED_LATER: dict[int, object] = {}  # containers first seen empty: caches and logs, not settings


def fingerprint(part: Any) -> str | None:
    """None if it is all built in. Plain fields are left out, as a run's configuration has them."""
    nodes = list(settings.nodes(part))
    fields = [value for node in nodes for value in settings.fields_of(node).values()]
    walk = _Walk(frozenset(_package(type(node).__module__) for node in nodes))
    roots = [*filter(walk.has_own_base, map(type, nodes)), *filter(_is_unsaved, fields)]
    lines = [walk.describe(root) for root in roots]
    return _digest(lines) if lines else None


def digest_of(value: Any) -> str:
    """Of any object, such as an optimiser, by what it was made from."""
    return _digest(list(_Walk(frozenset(), opens_libraries=True).arguments(value)))


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _is_unsaved(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(_is_unsaved(item) or settings.is_node(item) for item in value)
    is_plain = isinstance(value, int | float | str | np.generic | None)
    return not is_plain and not settings.is_node(value)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@dataclasses.dataclass
class _Walk:
    packages: frozenset[str]  # of the part's own classes, which count even if pip installed them
    opens_libraries: bool = False  # to tell Adam from SGD, by the functions they are made of
    seen: dict[int, object] = dataclasses.field(default_factory=dict)

    def is_own(self, module: str | None) -> bool:
        package = _package(module)
        if package == "__main__" or package in LIBRARIES:
            return package == "__main__"
        known = sys.modules.get(package)
        spec = known.__spec__ if known else package and importlib.util.find_spec(package)
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        folders = {folder for place in places for folder in Path(place).parts}
        is_installed = folders & {"site-packages", "dist-packages"}
        return package in self.packages or bool(folders and not is_installed)

    def has_own_base(self, kind: type) -> bool:
        """Flax's transforms make a subclass."""
        return any(self.is_own(each.__module__) for each in kind.__mro__)

    def describe(self, value: Any, names: Iterable[str] = ()) -> str:
        """`names` are those in the code that reached `value`: all it can take from a module."""
        if isinstance(value, np.generic | np.dtype | PurePath):
            return str(value)
        if isinstance(value, PLAIN):
            return repr(value)
        if isinstance(value, np.ndarray | jax.Array):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value)
            return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        if isinstance(value, list | dict | set) and (not value or id(value) in _FILLED_LATER):
            _FILLED_LATER[id(value)] = value
            return "empty"
        if id(value) in self.seen:
            return getattr(value, "__qualname__", "again")
        self.seen[id(value)] = value
        title, members = self._open(value, list(names))
        text = f"{title}({', '.join(members)})"
        if not isinstance(value, type | types.FunctionType):
            del self.seen[id(value)]  # it only guarded against a cycle
        return text

    def _each(self, members: Mapping[Any, Any], names: Iterable[str] = ()) -> list[str]:
        return [f"{key}={self.describe(value, names)}" for key, value in members.items()]

    def _open(self, value: Any, names: list[str]) -> tuple[str, list[str]]:
        match value:
            case Graph():
                return "graph", [self.describe(value.made_of)]
            case set() | frozenset():
                return "set", sorted(map(self.describe, value))
            case Mapping():
                return "mapping", self._each({self.describe(k): v for k, v in value.items()}, names)
            case tuple() | list():
                return "sequence", [self.describe(item, names) for item in value]
            case functools.partial():
                return "partial", [self.describe((value.func, value.args, dict(value.keywords)))]
            case property(fget=getter) | functools.cached_property(func=getter):
                return "property", [self.describe(getter)]
            case types.MethodType():
                return "method", [self.describe((value.__func__, value.__self__))]
            case types.ModuleType() if not self.is_own(value.__name__):
                return _package(value.__name__), []
            case types.ModuleType() | types.SimpleNamespace() | argparse.Namespace():
                return "names", self._each(_named(vars(value), names), names)
            case type():
                return ARRAY if value is jax.Array else value.__name__, self._class(value)
            case types.FunctionType() if self._is_own_function(value):
                return "function", self._function(value)
        return self._other(value)

    def _class(self, kind: type) -> list[str]:
        """Dataclasses and Flax write members of their own into it, which vary with versions."""
        bases = [self.describe(base) for base in kind.__bases__ if self.has_own_base(base)]
        if not self.is_own(kind.__module__):
            return bases
        methods = {
            name: inner.__code__
            for name, member in vars(kind).items()
            if isinstance(inner := _unwrapped(member), types.FunctionType)
            and self._is_own_function(inner)
            and GENERATED.isdisjoint(inner.__code__.co_qualname.split("."))
        }
        used = {name for code in methods.values() for name in names_in(code)}
        public = {name for name in vars(kind) if name[0] != "_"} - {"name", "parent", "scope"}
        names = sorted({*methods, *public, *_named(vars(kind), used)})
        defaults = getattr(kind, "_field_defaults", {})  # a named tuple's
        if dataclasses.is_dataclass(kind):
            made = ((field.name, field.default_factory) for field in dataclasses.fields(kind))
            defaults = {name: make for name, make in made if make is not dataclasses.MISSING}
        members = self._each({name: vars(kind)[name] for name in names} | defaults)
        return [*(base.__name__ for base in kind.__bases__), *bases, *members]

    def _function(self, function: types.FunctionType) -> list[str]:
        code = function.__code__
        names = sorted(names_in(code))
        source, imports = source_of(code, code.co_filename)
        relative_to = function.__globals__.get("__package__")
        modules = [importlib.util.resolve_name(name, relative_to) for name in imports]
        imported = [importlib.import_module(name) for name in modules if self.is_own(name)]
        reached = _named(function.__globals__, sorted(globals_in(code))) | _closure(function)
        reached |= {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
        members = self._each(reached | {"imports": tuple(imported)}, names)
        folder = str(Path(code.co_filename).absolute().with_name("_"))[:-1]  # with its last slash
        return [source, *(member.replace(folder, "") for member in members)]

    def _other(self, value: Any) -> tuple[str, list[str]]:
        """A wrapper round a function, a library's function, or an instance."""
        inner = _unwrapped(value)
        is_property = isinstance(inner, property | functools.cached_property)
        if inner is not value and (is_property or self.is_own(getattr(inner, "__module__", None))):
            rules = {name: getattr(value, name, None) for name in ("fwd", "bwd", "jvp")}
            members = [self.describe(inner), *self._each(rules)]
            if _package(getattr(value, "__globals__", {}).get("__name__")) == "jax":
                members += sorted(
                    n for n in self.arguments(value) if n.lstrip("-").isdecimal()
                )  # axes
            return "wrapped", members
        if isinstance(value, types.FunctionType) and "<locals>" in value.__code__.co_qualname:
            arguments = list(self.arguments(value))
            return value.__name__, arguments if self.opens_libraries else sorted(arguments)
        if inner is not value and isinstance(inner, functools.partial):
            return "wrapped", [self.describe(inner)]
        kind = type(value)
        if settings.is_node(value):
            changed = {
                name: field
                for name, field in settings.fields_of(value).items()
                if field is not getattr(kind, name, None)
            }
            return self.describe(kind), self._each(changed)
        if self.is_own(kind.__module__):
            return self.describe(kind), self._each(getattr(value, "__dict__", {}))
        return getattr(value, "__name__", kind.__name__), []

    def _is_own_function(self, value: Any) -> bool:
        return self.is_own(getattr(value, "__globals__", {}).get("__name__"))

    def arguments(self, value: Any, within: tuple[int, ...] = ()) -> Iterator[str]:
        """The numbers and own code that a library made a function from, as with a schedule."""
        if isinstance(value, str):
            yield from [repr(value)] if self.opens_libraries or value.isidentifier() else []
        elif (
            isinstance(value, ARGUMENTS)
            or self._is_own_function(value)
            or self.has_own_base(type(value))
        ):
            yield self.describe(value)
        elif id(value) not in within:
            if self.opens_libraries and isinstance(value, types.FunctionType):
                yield value.__qualname__
            for each in self._held_by(value):
                yield from self.arguments(each, (*within, id(value)))

    def _held_by(self, value: Any) -> Iterable[Any]:
        match value:
            case types.FunctionType():
                return _closure(value).values()
            case Mapping():
                return value.items()
            case tuple() | list():
                return value
            case types.MethodType():
                return value.__func__, value.__self__
        is_opened = self.opens_libraries and _package(type(value).__module__) == "optax"
        return getattr(value, "__dict__", {}).values() if is_opened else ()


def _unwrapped(value: Any) -> Any:
    """Through `jit`, Flax's wrappers, `staticmethod` and their like."""
    return inspect.unwrap(getattr(value, "wrapped", value))


def _named(namespace: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace and name[:2] != "__"}


def _closure(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
OPERATORS = ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT")


class Source(NamedTuple):
    text: str
    imports: list[str]  # modules, as its own import statements name them


def names_in(code: types.CodeType) -> set[str]:
    """Of globals and attributes alike."""
    return {name for each in _nested(code) for name in each.co_names}


def globals_in(code: types.CodeType) -> set[str]:
    return {step.argval for step in _steps(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


@functools.cache  # the file may be edited while the process still runs the old code
def source_of(code: types.CodeType, file: str) -> Source:
    """Without comments, docstrings and annotations.

    Only bytecode is left of code that was typed at a prompt, or edited since it was imported.
    """
    linecache.checkcache(file)
    found = _definitions(code, "".join(linecache.getlines(file)))
    if not found:
        return Source(repr([_gist(code), *(each.co_code for each in _nested(code))]), [])
    imports: list[str] = []
    for node in (each for definition in found for each in ast.walk(definition)):
        match node:
            case ast.Import():
                imports += [alias.name for alias in node.names]
            case ast.ImportFrom():
                imports.append("." * node.level + (node.module or ""))
            case ast.arg():
                node.annotation = None
            case ast.FunctionDef():
                node.returns, node.body = None, node.body[ast.get_docstring(node) is not None :]
    return Source("\n".join(map(ast.unparse, found)), imports)


def _definitions(code: types.CodeType, text: str) -> list[ast.AST]:
    """Those in `text` that compile to `code`, wherever they now stand."""
    try:
        tree = ast.parse(text)
        compiled = compile(tree, "", "exec", dont_inherit=True)
    except SyntaxError:
        return []
    namesakes = (each for each in _nested(compiled) if each.co_qualname == code.co_qualname)
    lines = {each.co_firstlineno for each in namesakes if _gist(each) == _gist(code)}
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, DEFINITIONS) and getattr(node, "name", "<lambda>") == code.co_name
        if lines & {each.lineno for each in [node, *getattr(node, "decorator_list", [])]}
    ]


def _gist(code: types.CodeType) -> list[object]:
    """Its names, constants and operators. The rest of its bytecode depends on its surroundings."""
    constants = [
        sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
        for each in _nested(code)
        for value in each.co_consts
        if not isinstance(value, types.CodeType)
    ]
    operators = [(step.opname, step.argrepr) for step in _steps(code) if step.opname in OPERATORS]
    small = [step.arg for step in _steps(code) if step.opname == "LOAD_SMALL_INT"]
    return [sorted(names_in(code)), constants, small, operators]


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (step for each in _nested(code) for step in dis.get_instructions(each))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
