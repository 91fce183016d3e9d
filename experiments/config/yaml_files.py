"""Reads and writes settings as YAML, so that `1e-3` is a number and `007` is text."""

import re
from pathlib import Path
from typing import Any

import yaml

from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.io import limits
from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number and 007 as text, and refuses a key that is given twice."""

    def construct_document(self, node: yaml.Node) -> Any:
        pending = [node]
        for _ in range(limits.SETTINGS_VALUES):
            if not pending:
                return super().construct_document(node)
            inner = pending.pop()
            if isinstance(inner, yaml.CollectionNode):
                pending += [child[1] if isinstance(child, tuple) else child for child in inner.value]
        raise yaml.MarkedYAMLError(problem=f"it spells out to more than {limits.SETTINGS_VALUES:,} values")

    def construct_whole(self, node: yaml.ScalarNode) -> int | str:
        """YAML would read 010 as 8, and 1:30 as 90."""
        return node.value if re.match(r"[-+]?0.|.*:", node.value) else self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)  # no setting is a date
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole)


def parse_yaml(text: str | bytes, source: str) -> Any:
    if len(text) > limits.SETTINGS_BYTES:
        raise InputError(f"{source} is larger than settings may be, {limits.SETTINGS_BYTES >> 20} MB. Is it a table?")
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
    return parse_yaml(Storage(path.parent).read(path.name, limits.SETTINGS_BYTES + 1), str(path))


def to_yaml(recipe: Recipe) -> str:
    return yaml.dump(recipe.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
