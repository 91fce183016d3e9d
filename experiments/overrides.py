"""From a recipe's name or file, and `key=value` overrides, to a `Recipe`."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import yaml

from hardneg.experiments import limits, migrations, parts
from hardneg.experiments.data import built_in
from hardneg.experiments.recipe import Recipe, flatten
from hardneg.experiments.storage import Storage
from hardneg.miners import DSS, Graph
from hardneg.miners.errors import InputError, choices

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}
PATHS = ("data.manifest", "data.verdicts")
TUNED_DSS = {"earth": {"switch_epoch": 3, "refresh_every": 2}}  # for recipes whose default is the graph planner
TUNED_DSS |= {name: {"switch_epoch": 2, "refresh_every": 1} for name in ("images", "text")}
FREE_ON_RESUME = ("hardware.", *PATHS)

Layer = dict[str, Any]  # settings by dotted key


@dataclass(frozen=True)
class Request:
    """What the user asked for: the built-in recipe that it starts from, if any, and their own settings.

    With a `stored_format`, it is for a folder of that format, and has the defaults that the folder was started with.
    """

    base: str | None
    layers: list[Layer]
    stored_format: int | None = None

    @classmethod
    def parse(cls, recipe: str, overrides: Sequence[str] = (), folder: Path = Path()) -> Request:
        return cls(*_layers_of(recipe, folder, seen=())).plus(flatten(parse_overrides(overrides)))

    def plus(self, layer: Layer, folder: Path = Path()) -> Request:
        """With more overrides, whose paths are relative to `folder`."""
        return replace(self, layers=[*self.layers, _anchored(layer, folder)])

    def gives(self, key: str) -> bool:
        """Whether the user set this key."""
        return any(key in layer for layer in self.layers)

    def recipe(self) -> Recipe:
        base = apply({"planner": dict(Recipe.model_fields["planner"].default)}, *_built_in_layers(self.base))
        layers, dss = list(self.layers), {"use": "dss"} | TUNED_DSS.get(self.base or "", {})
        if base["planner"]["use"] == "graph" and (at := _where_dss_begins(layers)) is not None:
            layers.insert(at, flatten({"planner": dss}))
        settings = apply(base, *layers)
        return Recipe.resolve(migrations.recipe(settings, self.stored_format) if self.stored_format else settings)

    def resume(self, stored: Recipe, folder: str) -> Recipe:
        """The stored recipe, if no given key differs from it, with the keys that may change."""
        settings, before = stored.model_dump(mode="json"), stored.flat()
        given = {key for layer in self.layers for key in layer}
        fresh = self.recipe().flat()
        if self.base:
            given.add("name")
        asked = {key: value for key, value in fresh.items() if key in given or key.rpartition(".")[0] in given}
        asked |= {f"{kind}.use": fresh[f"{kind}.use"] for kind in parts.BUILT_IN if kind in given}
        for key, value in asked.items():
            if value != before.get(key) and not key.startswith(FREE_ON_RESUME):
                raise InputError(
                    f"{folder} holds a run with {key}={before.get(key)}, but this asks for {key}={value}. "
                    "Choose another --out, or repeat the first command."
                )
        return Recipe.resolve(apply(settings, {k: v for k, v in asked.items() if k.startswith(FREE_ON_RESUME)}))


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    given = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key.strip():
            raise InputError(f"An override is written key=value, as in epochs=3, not {override!r}.")
        given[key.strip()] = _value(value, override)
    return given


def apply(settings: dict[str, Any], *layers: Layer) -> dict[str, Any]:
    """Nested `settings` with each layer laid over it. Choosing another part drops the old part's settings."""
    settings = deepcopy(settings)
    for layer in layers:
        layer = {f"{k}.use" if k in parts.BUILT_IN and isinstance(v, str) else k: v for k, v in layer.items()}
        for key in sorted(layer, key=lambda key: not key.endswith(".use")):
            *path, last = key.split(".", 1 if key.startswith("baseline.") else -1)
            if path and path[0] in parts.BUILT_IN:
                part = settings.setdefault(path[0], dict(Recipe.model_fields[path[0]].default))
                if key == f"{path[0]}.use" and isinstance(part, dict) and part.get("use") != layer[key]:
                    part.clear()
            section = settings
            for step in path:
                if not isinstance(section.get(step), dict):
                    section[step] = {}
                section = section[step]
            if layer[key] != {} or last not in section:
                section[last] = layer[key]
    return settings


def _where_dss_begins(layers: list[Layer]) -> int | None:
    """If DSS's name or a key that only it has selects it: after the last layer that was meant for another planner."""
    graph, dss = ({f"planner.{field.name}" for field in fields(planner)} for planner in (Graph, DSS))
    begins = 0
    for at, layer in enumerate(layers):
        use = layer.get("planner.use", layer.get("planner"))
        if use == "dss" or (not use and not begins and set(layer) & (dss - graph)):
            return begins
        if use or set(layer) & (graph - dss):
            begins = at + 1
    return None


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


def _value(text: str, override: str) -> Any:
    """A list, a mapping, a quoted text, a number, true, false or null. Anything else is text as it was typed."""
    if text.lstrip().startswith(("[", "{", "'", '"')) or re.fullmatch(r"\s*[\w.+~-]*\s*", text):
        return parse_yaml(text, override)
    return text


def _read(path: Path) -> Layer:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a recipe: lines such as 'epochs: 10'.")
    return _anchored(flatten(settings), path.parent)


def _layers_of(recipe: str, folder: Path, seen: tuple[Path, ...]) -> tuple[str | None, list[Layer]]:
    if recipe in RECIPES:
        return recipe, []
    path = folder / Path(recipe).expanduser()
    if not path.is_file():
        raise InputError(f"{recipe!r} is neither a file nor a built-in recipe. {choices(recipe, RECIPES)}")
    if path.resolve() in seen:
        raise InputError(f"{path} extends itself.")
    layer = _read(path)
    if "extends" not in layer:
        return None, [layer]
    base, layers = _layers_of(str(layer.pop("extends")), path.parent, (*seen, path.resolve()))
    return base, [*layers, layer]


def _built_in_layers(name: str | None) -> list[Layer]:
    if name is None:
        return []
    layer = _read(RECIPES[name])
    return [*_built_in_layers(layer.pop("extends", None)), layer | {"name": name}]


def anchored(manifest: str, folder: Path = Path()) -> str:
    """A path made absolute, since workers start elsewhere."""
    if manifest.startswith(built_in.PREFIX) or "://" in manifest:
        return manifest
    return str((folder / Path(manifest).expanduser()).absolute())


def _anchored(layer: Layer, folder: Path) -> Layer:
    return layer | {
        key: anchored(layer[key], folder) for key in PATHS if isinstance(layer.get(key), str) and layer[key] != "none"
    }
