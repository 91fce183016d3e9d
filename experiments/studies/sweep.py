"""A sweep's file, and which trial comes next."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, ValidationError

from hardneg.experiments.config import parts
from hardneg.experiments.config.recipe import Recipe, Section, flatten
from hardneg.experiments.config.request import Overrides, RecipeRequest, parse_overrides
from hardneg.experiments.config.yaml_files import read_yaml
from hardneg.experiments.studies import space as spaces
from hardneg.experiments.studies.space import LISTS, RANGES, Dimension, Space
from hardneg.experiments.studies.state import StudyState
from hardneg.miners.errors import InputError, choices

SWEEPS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
SWEPT_DATA = ("data.positive_within", "data.negative_beyond", "data.otherwise")
FIXED = ("data", "evaluator", "hardware", "name", "baseline")  # or trials could not be compared
DRAWS = 2000  # without a new, possible point, after which the space counts as used up


class SweepSettings(Section):
    """docs/sweeps.md explains each key."""

    recipe: str
    set: dict[str, Any] = Field(default_factory=dict)
    space: dict[str, Any] = Field(min_length=1)
    search: Literal["random", "grid", "optuna"] | None = None
    trials: int | None = Field(default=None, ge=1, le=spaces.MOST_POINTS)
    early_stopping: Literal["asha", "none"] = "asha"
    workers: int = Field(default=1, ge=1)
    search_seed: int = Field(default=0, ge=0)


@dataclass(frozen=True)
class Sweep:
    name: str
    request: RecipeRequest
    space: Space
    settings: SweepSettings

    @classmethod
    def parse(cls, source: str, overrides: Sequence[str] = ()) -> Sweep:
        """An override sets one of the sweep's own keys, or else pins one of the recipe's, even a swept one."""
        path = SWEEPS.get(source) or Path(source).expanduser()
        if not path.is_file():
            raise InputError(f"{source!r} is neither a file nor a built-in sweep. {choices(source, SWEEPS)}")
        given = read_yaml(path)
        if not isinstance(given, dict):
            raise InputError(f"{path} must hold a sweep: a recipe, and a space.")
        given["space"] = _dotted(given.get("space"))
        pinned: Overrides = {}
        for key, value in parse_overrides(overrides).items():
            if key.startswith("space.") and isinstance(given["space"], dict):
                given["space"][key.removeprefix("space.")] = value
            elif key in SweepSettings.model_fields:
                given[key] = _dotted(value) if key == "space" else value
            else:
                pinned |= flatten({key: value})
        try:
            settings = SweepSettings.model_validate(given)
        except ValidationError as error:
            raise parts.explain(error, list(SweepSettings.model_fields)) from error
        space = {key: Dimension.parse(key, value) for key, value in settings.space.items() if key not in pinned}
        if not space:
            raise InputError("Every key of the space is pinned by an override, so there is nothing to sweep.")
        search = settings.search or ("grid" if all(d.kind == "grid" for d in space.values()) else "random")
        trials = settings.trials or (None if search == "grid" else 10)
        request = RecipeRequest.parse(settings.recipe, folder=path.parent).plus(flatten(settings.set), path.parent)
        sweep = cls(
            path.stem,
            request.plus(pinned),
            space,
            settings.model_copy(update={"search": search, "trials": trials}),
        )
        sweep._refuse_bad_keys()
        return sweep

    def recipe(self, point: Overrides) -> Recipe:
        return self.request.plus(flatten(point)).recipe()

    def base(self) -> Recipe:
        """The recipe with nothing swept or, if its values clash with the pinned ones, at some possible point."""
        for point in [{}, *islice(spaces.at_random(self.space, 0), 200)]:
            try:
                return self.recipe(point)
            except parts.SettingError:
                raise
            except InputError:
                continue
        return self.request.recipe()

    def definition(self) -> dict[str, Any]:
        """What must not change on a resume, besides the recipe and the data."""
        space = {f"space.{key}": {d.kind: d.values} for key, d in self.space.items()}
        return space | self.settings.model_dump(exclude={"recipe", "set", "space", "workers"})

    def next_point(self, ledger: StudyState, check: Callable[[Recipe], None]) -> Overrides | None:
        """A possible point that has not been tried. Impossible ones are noted in the ledger on the way."""
        settings = self.settings
        if settings.trials and len(ledger.trials) >= settings.trials:
            return None
        if settings.search == "grid":
            points = spaces.grid(self.space)
        elif settings.search == "random":
            points = spaces.at_random(self.space, settings.search_seed)
        else:
            known = [(trial.settings, trial.score) for trial in ledger.trials if trial.status in ("done", "stopped")]
            first = min(10, max(2, (settings.trials or 0) // 3))
            points = spaces.by_optuna(self.space, settings.search_seed * 10_007 + len(ledger.trials), known, first)
        seen = {
            _key(point) for point in (*(t.settings for t in ledger.trials), *(i["settings"] for i in ledger.impossible))
        }
        for point in islice(points, None if settings.search == "grid" else len(seen) + DRAWS):
            if _key(point) not in seen:
                seen.add(_key(point))
                try:
                    check(self.recipe(point))
                    return point
                except InputError as error:
                    ledger.impossible.append({"settings": point, "reason": str(error)})
        return None

    def _refuse_bad_keys(self) -> None:
        """An unknown key or a value of the wrong kind is a mistake. Values that only clash are for `next_point`."""
        self.base()
        first = {key: dimension.values[0] for key, dimension in self.space.items()}
        for key, dimension in self.space.items():
            if key.partition(".")[0] in FIXED and key not in SWEPT_DATA:
                raise InputError(f"space.{key}: trials are compared on the same data, metric and hardware. Pin it.")
            inside = [] if dimension.points() else [dimension.draw(np.random.default_rng(0))]
            for value in [*dimension.values, *inside]:
                try:
                    self.recipe(first | {key: value})
                except parts.SettingError as error:
                    raise InputError(f"In the space: {error}") from error
                except InputError:
                    pass


def _key(point: Overrides) -> str:
    return json.dumps(point, sort_keys=True)


def _dotted(space: Any, prefix: str = "") -> Any:
    """A space may nest its keys, as a recipe may."""
    if not isinstance(space, dict):
        return space
    flat: dict[str, Any] = {}
    for key, value in space.items():
        nests = isinstance(value, dict) and value and all(isinstance(inner, dict) for inner in value.values())
        flat |= (
            _dotted(value, f"{prefix}{key}.")
            if nests and not set(value) & {*LISTS, *RANGES}
            else {f"{prefix}{key}": value}
        )
    return flat
