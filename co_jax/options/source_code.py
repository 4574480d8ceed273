"""What a function's code says and names, apart from how it is laid out."""

import ast
import dis
import functools
import linecache
import types
from collections.abc import Iterator
from typing import NamedTuple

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
    return [sorted(names_in(code)), constants, operators]


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (step for each in _nested(code) for step in dis.get_instructions(each))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
