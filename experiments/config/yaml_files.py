"""Reads and writes settings as YAML, so that `1e-3` is a number and `007` is text."""

import re
from pathlib import Path
from typing import Any

import yaml

from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.io import limits
from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError

_MEGABYTE = 1 << 20
_SCIENTIFIC_NOTATION = re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$")  # PyYAML by itself reads 1e-3 as text
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?0.|.*:")


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number and 007 as text, and refuses a key that is given twice."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Count the values first, because a few lines of aliases can spell out to billions of them."""
        pending = [node]
        for _ in range(limits.SETTINGS_VALUES):
            if not pending:
                return super().construct_document(node)
            current = pending.pop()
            if isinstance(current, yaml.CollectionNode):
                # A mapping's children are (key, value) pairs.
                pending += [child[1] if isinstance(child, tuple) else child for child in current.value]
        raise yaml.MarkedYAMLError(problem=f"it spells out to more than {limits.SETTINGS_VALUES:,} values")

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """Read a whole number, but keep as text what YAML would read in another base: 010 as 8, or 1:30 as 90."""
        if _OCTAL_OR_BASE_60.match(node.value):
            return node.value
        return self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key, of which PyYAML would silently keep the last value."""
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _SCIENTIFIC_NOTATION, None)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _SCIENTIFIC_NOTATION, None)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)  # no setting is a date
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Return the plain Python values in a YAML text.

    Args:
        text: The YAML.
        source: What an error message calls it: a file's name, or an override.

    Raises:
        InputError: If the text is not valid YAML, repeats a key, or is too large or too deeply nested.
    """
    if len(text) > limits.SETTINGS_BYTES:
        megabytes = limits.SETTINGS_BYTES // _MEGABYTE
        raise InputError(f"{source} is larger than settings may be, {megabytes} MB. Is it a table?")
    try:
        return yaml.load(text, _Loader)
    except RecursionError as error:
        raise InputError(f"{source} is nested too deeply.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not UTF-8 text.") from error


def read_yaml(path: Path) -> Any:
    """Return the values in a YAML file, or raise `InputError` if it cannot be read or parsed."""
    # One byte past the limit shows that a file is too large, without reading all of it.
    text = Storage(path.parent).read(path.name, limits.SETTINGS_BYTES + 1)
    return parse_yaml(text, str(path))


def to_yaml(recipe: Recipe) -> str:
    """Return every setting of a recipe as YAML that `parse_yaml` reads back unchanged."""
    return yaml.dump(recipe.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
