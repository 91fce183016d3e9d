"""From a recipe's name or file, and `key=value` overrides, to a `Recipe`."""

import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from hardneg.experiments.config import parts
from hardneg.experiments.config.recipe import BUILT_IN_DATA, Recipe, flatten
from hardneg.experiments.config.yaml_files import parse_yaml, read_yaml
from hardneg.miners import DSS, Graph
from hardneg.miners.errors import InputError, choices

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent.parent / "recipes").glob("*.yaml"))}
PATHS = ("data.manifest", "data.verdicts")
TUNED_DSS = {"earth": {"switch_epoch": 3, "refresh_every": 2}}  # for recipes whose default is the graph planner
TUNED_DSS |= {name: {"switch_epoch": 2, "refresh_every": 1} for name in ("images", "text")}
FREE_ON_RESUME = ("hardware.", "checkpoint_every", *PATHS)

Overrides = dict[str, Any]  # settings by dotted key


@dataclass(frozen=True)
class RecipeRequest:
    """What the user asked for: the built-in recipe that it starts from, if any, and their own settings.

    For a folder of an older format, `migrate` fills in the defaults that the folder was started with.
    """

    base: str | None
    layers: list[Overrides]
    migrate: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    @classmethod
    def parse(cls, recipe: str, overrides: Sequence[str] = (), folder: Path = Path()) -> RecipeRequest:
        return cls(*_layers_of(recipe, folder, seen=())).plus(flatten(parse_overrides(overrides)))

    def plus(self, layer: Overrides, folder: Path = Path()) -> RecipeRequest:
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
        return Recipe.resolve(self.migrate(settings) if self.migrate else settings)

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


def apply(settings: dict[str, Any], *layers: Overrides) -> dict[str, Any]:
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


def _where_dss_begins(layers: list[Overrides]) -> int | None:
    """Where DSS's tuned settings go, if a layer chooses DSS: after the last layer that is for another planner."""
    only_graph = {field.name for field in fields(Graph)} - {field.name for field in fields(DSS)}
    begins = 0
    for at, layer in enumerate(layers):
        use = layer.get("planner.use", layer.get("planner"))
        if use == "dss":
            return begins
        if use or any(f"planner.{name}" in layer for name in only_graph):
            begins = at + 1
    return None


def _value(text: str, override: str) -> Any:
    """A list, a mapping, a quoted text, a number, true, false or null. Anything else is text as it was typed."""
    if text.lstrip().startswith(("[", "{", "'", '"')) or re.fullmatch(r"\s*[\w.+~-]*\s*", text):
        return parse_yaml(text, override)
    return text


def _read(path: Path) -> Overrides:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a recipe: lines such as 'epochs: 10'.")
    return _anchored(flatten(settings), path.parent)


def _layers_of(recipe: str, folder: Path, seen: tuple[Path, ...]) -> tuple[str | None, list[Overrides]]:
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


def _built_in_layers(name: str | None) -> list[Overrides]:
    if name is None:
        return []
    layer = _read(RECIPES[name])
    return [*_built_in_layers(layer.pop("extends", None)), layer | {"name": name}]


def anchored(manifest: str, folder: Path = Path()) -> str:
    """A path made absolute, since workers start elsewhere."""
    if manifest.startswith(BUILT_IN_DATA) or "://" in manifest:
        return manifest
    return str((folder / Path(manifest).expanduser()).absolute())


def _anchored(layer: Overrides, folder: Path) -> Overrides:
    return layer | {
        key: anchored(layer[key], folder) for key in PATHS if isinstance(layer.get(key), str) and layer[key] != "none"
    }
