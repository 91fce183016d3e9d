"""Writes docs/api.md from the docstrings of the public classes and functions.

Run it as `python docs/build_api.py`.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = {  # with None, all that the module exports
    "hardneg.miners": None,
    "hardneg.models": None,
    "hardneg.experiments.data.inputs": ["Inputs"],
    "hardneg.experiments.evaluation": ["Evaluator"],
}
INTRODUCTION = """# API reference

`python docs/build_api.py` writes this page from the docstrings, so edit those and not the page.
[The library](library.md) has worked examples, and the [glossary](glossary.md) explains the terms."""
SECTIONS = ("Args:", "Attributes:", "Returns:", "Yields:", "Raises:")
WIDTH = 110  # a longer signature gets a line for each argument


def page() -> str:
    """Return the text of the whole page."""
    blocks = [INTRODUCTION]
    for path, chosen in MODULES.items():
        module = import_module(path)
        exports = {name: getattr(module, name) for name in sorted(chosen or module.__all__, key=str.lower)}
        documented = {name: value for name, value in exports.items() if _has_source(value)}
        blocks.append(f"## {path}")
        if len(documented) > 1:
            blocks.append(", ".join(f"[`{name}`](#{_anchor(name)})" for name in documented))
        constants = [f"- `{name}` is `{value!r}`." for name, value in exports.items() if name not in documented]
        if constants:
            blocks.append("\n".join(constants).replace("typing.", ""))
        for name, value in documented.items():
            blocks.extend(_entry(name, value))
    return "\n\n".join(blocks) + "\n"


def _has_source(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isfunction(value)


def _anchor(name: str) -> str:
    return name.lower()


def _entry(name: str, value: Any) -> Iterator[str]:
    """The heading, signature and docstring of a function, or of a class and its own public methods."""
    yield f"### {name}"
    if inspect.isfunction(value):
        yield _function_signature(name, value)
        yield from _markdown(value.__doc__)
        return
    yield _class_signature(name, value)
    bases = [f"`{base.__name__}`" for base in value.__bases__ if base not in (object, tuple)]
    if bases:
        yield f"A subclass of {' and '.join(bases)}."
    yield from _markdown(value.__doc__)
    for member_name, member in vars(value).items():
        function = _function_of(member)
        if member_name.startswith("_") or function is None:
            continue
        if not function.__doc__ and any(hasattr(base, member_name) for base in value.__bases__):
            continue  # the base class's docstring says it all
        yield f"#### {name}.{member_name}"
        if not isinstance(member, property | cached_property):
            yield _function_signature(member_name, function)
        yield from _markdown(function.__doc__)


def _function_of(member: Any) -> Any:
    """The function behind a method or a property, or None for any other member."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    function = inspect.unwrap(member)
    return function if inspect.isfunction(function) else None


def _definition(value: Any) -> Any:
    """The syntax tree of a class or a function. Its annotations are as written, with no alias expanded."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _function_signature(name: str, function: Any) -> str:
    definition = _definition(function)
    return _code(name, _arguments(definition), f" -> {ast.unparse(definition.returns)}")


def _class_signature(name: str, cls: type) -> str:
    definition = _definition(cls)
    for statement in definition.body:
        if isinstance(statement, ast.FunctionDef) and statement.name == "__init__":
            return _code(f"class {name}", _arguments(statement))
    if is_dataclass(cls) or issubclass(cls, tuple):
        fields = [ast.unparse(statement) for statement in definition.body if isinstance(statement, ast.AnnAssign)]
        return _code(f"class {name}", fields)
    return f"```python\nclass {name}\n```"


def _arguments(definition: ast.FunctionDef) -> list[str]:
    """Each argument but `self` and `cls`, with its annotation and its default."""
    arguments = definition.args
    required = [None] * (len(arguments.args) - len(arguments.defaults))
    pairs = list(zip(arguments.args, [*required, *arguments.defaults], strict=True))
    pairs += zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    written = [ast.unparse(name) + (f" = {ast.unparse(default)}" if default else "") for name, default in pairs]
    if arguments.vararg:
        written.insert(len(arguments.args), f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        written.insert(len(arguments.args), "*")
    if arguments.kwarg:
        written.append(f"**{ast.unparse(arguments.kwarg)}")
    return [argument for argument in written if argument not in ("self", "cls")]


def _code(name: str, arguments: list[str], result: str = "") -> str:
    signature = f"{name}({', '.join(arguments)}){result}"
    if len(signature) > WIDTH:
        lines = "".join(f"    {argument},\n" for argument in arguments)
        signature = f"{name}(\n{lines}){result}"
    return f"```python\n{signature}\n```"


def _markdown(docstring: str | None) -> Iterator[str]:
    """The paragraphs of a Google-style docstring, as Markdown."""
    for paragraph in filter(None, inspect.cleandoc(docstring or "").split("\n\n")):
        heading, _, body = paragraph.partition("\n")
        if ">>>" in paragraph:
            yield _example(paragraph)
        elif heading in SECTIONS:
            yield f"**{heading}**"
            yield _section(heading, textwrap.dedent(body))
        else:
            yield paragraph


def _section(heading: str, body: str) -> str:
    if heading in ("Returns:", "Yields:"):
        return body
    entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
    return "\n".join(re.sub(r"^([^:]+):", r"- `\1`:", entry) for entry in entries)


def _example(paragraph: str) -> str:
    """A doctest as plain code, with its output in comments. It runs in its own module, and must not run here."""
    lines = []
    for line in textwrap.dedent(paragraph).splitlines():
        is_code = line.startswith((">>>", "..."))
        lines.append(line[len(">>> ") :] if is_code else f"# {line}")
    return "\n".join(["```python", *lines, "```"])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
