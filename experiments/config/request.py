"""Turns a recipe's name or file, and `key=value` overrides, into a `Recipe`.

Settings are applied in this order, and a later one wins: the built-in recipe, the user's files from the one that is
extended to the one that extends it, and the overrides on the command line.
"""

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
PATH_KEYS = ("data.manifest", "data.verdicts")
FREE_ON_RESUME = ("hardware.", "checkpoint_every", *PATH_KEYS)  # keys that begin so may change when a run resumes

# What `planner.use=dss` starts from in the built-in recipes whose own planner is `graph`.
TUNED_DSS = {
    "earth": {"switch_epoch": 3, "refresh_every": 2},
    "images": {"switch_epoch": 2, "refresh_every": 1},
    "text": {"switch_epoch": 2, "refresh_every": 1},
}

Overrides = dict[str, Any]  # settings by dotted key


@dataclass(frozen=True)
class RecipeRequest:
    """What the user asked for. Unlike a `Recipe`, it knows which settings they gave and which are defaults.

    Attributes:
        base: The built-in recipe that it starts from, if any.
        overrides: The user's own settings, with one entry for each file or command line. Later entries win.
        migrate: For a folder of an older format, fills in the defaults that the folder was started with.
    """

    base: str | None
    overrides: list[Overrides]
    migrate: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    @classmethod
    def parse(cls, recipe: str, overrides: Sequence[str] = (), folder: Path = Path()) -> RecipeRequest:
        """Read a request as the command line gives it. The settings are checked later, by `recipe`.

        Args:
            recipe: The name of a built-in recipe, or the path of a YAML file.
            overrides: Texts of the form `key=value`. Paths in them are relative to the current folder.
            folder: The folder to which the path in `recipe` is relative.

        Raises:
            InputError: If the recipe is not found, or if a file or an override cannot be parsed.
        """
        base, from_files = _read_with_ancestors(recipe, folder, seen=())
        return cls(base, from_files).plus(flatten(parse_overrides(overrides)))

    def plus(self, overrides: Overrides, folder: Path = Path()) -> RecipeRequest:
        """Return this request with further `overrides`, whose paths are relative to `folder`."""
        return replace(self, overrides=[*self.overrides, _with_absolute_paths(overrides, folder)])

    def gives(self, key: str) -> bool:
        """Return True if the user set this dotted key, in a file or on the command line."""
        return any(key in overrides for overrides in self.overrides)

    def recipe(self) -> Recipe:
        """Return the checked recipe for a new run.

        Raises:
            InputError: If a setting is unknown or wrong, or if the settings do not fit each other.
        """
        base_settings = apply({"planner": _default_part("planner")}, *_read_built_in(self.base))
        overrides = self.overrides
        if base_settings["planner"]["use"] == "graph":
            overrides = _with_tuned_dss(overrides, self.base)
        settings = apply(base_settings, *overrides)
        if self.migrate:
            settings = self.migrate(settings)
        return Recipe.resolve(settings)

    def resume(self, stored: Recipe, folder: str) -> Recipe:
        """Return the recipe with which a run goes on: its own, with new values for the keys that may change.

        Only the keys that the user gave are compared, so a default that has changed since does not stop a resume.

        Args:
            stored: The recipe in the run's folder.
            folder: That folder's name, for the error message.

        Raises:
            InputError: If the user gave a key that differs from the stored one, and is not in `FREE_ON_RESUME`.
        """
        stored_values = stored.flat()
        changes = {}
        for key, value in self._requested_values().items():
            if key.startswith(FREE_ON_RESUME):
                changes[key] = value
            elif value != stored_values.get(key):
                raise InputError(
                    f"{folder} holds a run with {key}={stored_values.get(key)}, but this asks for {key}={value}. "
                    "Choose another --out, or repeat the first command."
                )
        return Recipe.resolve(apply(stored.model_dump(mode="json"), changes))

    def _requested_values(self) -> Overrides:
        """Return the resolved value of each key that the user gave, by itself or through its section."""
        given = {key for overrides in self.overrides for key in overrides}
        if self.base:
            given.add("name")  # it tells one built-in recipe from another
        resolved = self.recipe().flat()
        requested = {}
        for key, value in resolved.items():
            section = key.rpartition(".")[0]
            if key in given or section in given:
                requested[key] = value
        for kind in parts.BUILT_IN:
            if kind in given:
                requested[f"{kind}.use"] = resolved[f"{kind}.use"]
        return requested


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the keys and values of texts of the form `key=value`.

    Raises:
        InputError: If a text has another form, or its value is not valid YAML.
    """
    parsed = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key.strip():
            raise InputError(f"An override is written key=value, as in epochs=3, not {override!r}.")
        parsed[key.strip()] = _parse_value(value, override)
    return parsed


def apply(settings: dict[str, Any], *override_sets: Overrides) -> dict[str, Any]:
    """Return a copy of nested `settings`, with each set of overrides applied in turn.

    Choosing another class for a part drops the old one's settings. `planner=dss` is short for `planner.use=dss`.
    """
    settings = deepcopy(settings)
    for override_set in override_sets:
        overrides = _expand_part_names(override_set)
        # Classes are chosen first, or that would drop the settings that are given together with them.
        for key in sorted(overrides, key=lambda key: not key.endswith(".use")):
            _set(settings, key, overrides[key])
    return settings


def anchored(path: str, folder: Path = Path()) -> str:
    """Return `path`, which is relative to `folder`, as an absolute path, because workers start in other folders.

    A URI or the name of built-in data is returned as it is.
    """
    if path.startswith(BUILT_IN_DATA) or "://" in path:
        return path
    return str((folder / Path(path).expanduser()).absolute())


def _default_part(kind: str) -> parts.Part:
    return dict(Recipe.model_fields[kind].default)


def _expand_part_names(overrides: Overrides) -> Overrides:
    """Rewrite `planner=dss` as `planner.use=dss`, and likewise for the other kinds of part."""
    expanded = {}
    for key, value in overrides.items():
        names_a_class = key in parts.BUILT_IN and isinstance(value, str)
        expanded[f"{key}.use" if names_a_class else key] = value
    return expanded


def _set(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set one dotted key in nested `settings`, in place."""
    if key.startswith("baseline."):  # the baseline's own keys stay dotted
        *sections, name = key.split(".", 1)
    else:
        *sections, name = key.split(".")

    if sections and sections[0] in parts.BUILT_IN:
        kind = sections[0]
        part = settings.setdefault(kind, _default_part(kind))
        if key == f"{kind}.use" and isinstance(part, dict) and part.get("use") != value:
            part.clear()

    target = settings
    for section in sections:
        if not isinstance(target.get(section), dict):
            target[section] = {}
        target = target[section]
    if value != {} or name not in target:  # an empty mapping overrides nothing
        target[name] = value


def _with_tuned_dss(override_sets: list[Overrides], base: str | None) -> list[Overrides]:
    """If the user chooses DSS in place of the graph planner, insert the settings that DSS has in the recipe `base`.

    They go after the last set that is meant for another planner. So that set's planner settings are dropped, and
    those of later sets are kept, even if they come before the one that chooses DSS.
    """
    graph_only = {field.name for field in fields(Graph)} - {field.name for field in fields(DSS)}
    insert_at = 0
    for position, overrides in enumerate(override_sets):
        planner = overrides.get("planner.use", overrides.get("planner"))
        if planner == "dss":
            tuned = flatten({"planner": {"use": "dss"} | TUNED_DSS.get(base or "", {})})
            return [*override_sets[:insert_at], tuned, *override_sets[insert_at:]]
        if planner or any(f"planner.{name}" in overrides for name in graph_only):
            insert_at = position + 1
    return override_sets


def _parse_value(text: str, override: str) -> Any:
    """Parse a list, a mapping, a quoted text, a number, true, false or null. Anything else stays as it was typed."""
    is_bracketed_or_quoted = text.lstrip().startswith(("[", "{", "'", '"'))
    is_one_word = re.fullmatch(r"\s*[\w.+~-]*\s*", text)
    if is_bracketed_or_quoted or is_one_word:
        return parse_yaml(text, override)
    return text  # YAML would read a prompt such as `query: ` as a mapping


def _read_file(path: Path) -> Overrides:
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a recipe: lines such as 'epochs: 10'.")
    return _with_absolute_paths(flatten(settings), path.parent)


def _read_with_ancestors(recipe: str, folder: Path, seen: tuple[Path, ...]) -> tuple[str | None, list[Overrides]]:
    """Follow `extends`, and return the built-in recipe at its end, if any, and each file's settings, oldest first."""
    if recipe in RECIPES:
        return recipe, []
    path = folder / Path(recipe).expanduser()
    if not path.is_file():
        raise InputError(f"{recipe!r} is neither a file nor a built-in recipe. {choices(recipe, RECIPES)}")
    if path.resolve() in seen:
        raise InputError(f"{path} extends itself.")
    overrides = _read_file(path)
    if "extends" not in overrides:
        return None, [overrides]
    parent = str(overrides.pop("extends"))
    base, inherited = _read_with_ancestors(parent, path.parent, (*seen, path.resolve()))
    return base, [*inherited, overrides]


def _read_built_in(name: str | None) -> list[Overrides]:
    """Return the settings of a built-in recipe, after those of the recipes that it extends."""
    if name is None:
        return []
    overrides = _read_file(RECIPES[name])
    inherited = _read_built_in(overrides.pop("extends", None))
    return [*inherited, overrides | {"name": name}]


def _with_absolute_paths(overrides: Overrides, folder: Path) -> Overrides:
    overrides = dict(overrides)
    for key in PATH_KEYS:
        path = overrides.get(key)
        if isinstance(path, str) and path != "none":
            overrides[key] = anchored(path, folder)
    return overrides
