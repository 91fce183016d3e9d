"""Reads a sweep's file, and chooses the point of its search space that is tried next."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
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
from hardneg.experiments.studies.space import (
    KINDS,
    MOST_POINTS,
    Dimension,
    Space,
    grid_points,
    optuna_points,
    random_points,
)
from hardneg.experiments.studies.state import StudyState
from hardneg.miners.errors import InputError, choices

SWEEPS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}  # the built-in ones

# Trials that differed in these parts of the recipe could not be compared.
FIXED_SECTIONS = ("data", "evaluator", "hardware", "name", "baseline")
# These keys may differ all the same, since they change training only.
TRAINING_ONLY_KEYS = ("data.positive_within", "data.negative_beyond", "data.otherwise")

DEFAULT_TRIALS = 10  # unless the search is a grid
MOST_FRUITLESS_DRAWS = 2000  # without a new, possible point, after which the space counts as used up
BASE_RECIPE_DRAWS = 200  # in search of a possible point, if the recipe is impossible with nothing swept

# Optuna draws the first third of the trials at random, within these bounds.
FEWEST_STARTUP_TRIALS = 2
MOST_STARTUP_TRIALS = 10
SEED_STRIDE = 10_007  # above the most trials, so that no two pairs of search seed and trial give Optuna the same seed

logger = logging.getLogger(__name__)


def must_be_shared(key: str) -> bool:
    """Return whether a recipe's dotted key must have the same value in all trials of a study."""
    section = key.partition(".")[0]
    return section in FIXED_SECTIONS and key not in TRAINING_ONLY_KEYS


class SweepSettings(Section):
    """The keys of a sweep's file. docs/sweeps.md has an example.

    Attributes:
        recipe: A built-in recipe's name, or a file beside the sweep's.
        set: Overrides for every trial.
        space: The values to try, by the recipe's dotted key.
        search: By default `grid` if every key is a grid, and otherwise `random`.
        trials: How many to run at most. By default the whole grid, or 10 in another search.
        early_stopping: `asha` stops the trials that fall behind.
        workers: How many each trial has.
        search_seed: Seeds the choice of points, and not the training.
    """

    recipe: str
    set: dict[str, Any] = Field(default_factory=dict)
    space: dict[str, Any] = Field(min_length=1)
    search: Literal["random", "grid", "optuna"] | None = None
    trials: int | None = Field(default=None, ge=1, le=MOST_POINTS)
    early_stopping: Literal["asha", "none"] = "asha"
    workers: int = Field(default=1, ge=1)
    search_seed: int = Field(default=0, ge=0)


@dataclass(frozen=True)
class Sweep:
    """A search for a recipe's best settings.

    Attributes:
        name: The name of the sweep's file, without its ending.
        request: The recipe, with the overrides that all trials share.
        space: The keys that are swept, with their values.
        settings: The sweep's own keys, with the defaults of `search` and `trials` filled in.
    """

    name: str
    request: RecipeRequest
    space: Space
    settings: SweepSettings

    @classmethod
    def parse(cls, source: str, overrides: Sequence[str] = ()) -> Sweep:
        """Read and check a sweep.

        Args:
            source: A built-in sweep's name, or the path of a YAML file.
            overrides: Texts of the form `key=value`. Each sets one of the sweep's own keys, or else pins one of the
                recipe's keys to that value. A pinned key is no longer swept.

        Raises:
            InputError: If the file is missing or malformed, a key is unknown or cannot be swept, or nothing is left
                to sweep.
        """
        path = SWEEPS.get(source) or Path(source).expanduser()
        if not path.is_file():
            raise InputError(f"{source!r} is neither a file nor a built-in sweep. {choices(source, SWEEPS)}")
        settings, pinned = _read_settings(path, overrides)

        space = {key: Dimension.parse(key, value) for key, value in settings.space.items() if key not in pinned}
        if not space:
            raise InputError("Every key of the space is pinned by an override, so there is nothing to sweep.")

        request = RecipeRequest.parse(settings.recipe, folder=path.parent)
        request = request.plus(flatten(settings.set), path.parent)
        request = request.plus(pinned)
        sweep = cls(path.stem, request, space, _with_defaults(settings, space))
        sweep._check_space()
        logger.info("The sweep %s is a %s search over %s.", sweep.name, sweep.settings.search, ", ".join(space))
        return sweep

    def recipe(self, point: Overrides) -> Recipe:
        """Return the recipe of the trial at a point of the space.

        Raises:
            InputError: If the point is impossible, which means that its values give no valid recipe.
        """
        return self.request.plus(flatten(point)).recipe()

    def base_recipe(self) -> Recipe:
        """Return the recipe with nothing swept, by which the data is loaded.

        If a swept key's default clashes with a pinned value, the recipe at some possible point stands in.

        Raises:
            InputError: If a key is unknown, a value is of the wrong kind, or no possible point is found.
        """
        points: list[Overrides] = [{}, *islice(random_points(self.space, seed=0), BASE_RECIPE_DRAWS)]
        for point in points:
            try:
                return self.recipe(point)
            except parts.SettingError:
                raise
            except InputError:
                continue
        return self.request.recipe()  # this raises the error of the recipe with nothing swept

    def definition(self) -> dict[str, Any]:
        """Return the sweep's settings that a resume must repeat, by dotted key. The recipe's are not among them."""
        space = {f"space.{key}": {dimension.kind: dimension.values} for key, dimension in self.space.items()}
        return space | self.settings.model_dump(exclude={"recipe", "set", "space", "workers"})

    def next_point(self, state: StudyState, check: Callable[[Recipe], None]) -> Overrides | None:
        """Return a possible point that has not been tried, or None if the trials or the points are used up.

        Args:
            state: The trials so far. Each impossible point that is met on the way is added to its `impossible`.
            check: Raises an `InputError` if a valid recipe is impossible all the same, as for the data at hand.
        """
        if self.settings.trials and len(state.trials) >= self.settings.trials:
            return None
        seen = {_point_key(trial.settings) for trial in state.trials}
        seen |= {_point_key(entry["settings"]) for entry in state.impossible}

        points = self._points(state)
        if self.settings.search != "grid":
            # These searches never end by themselves. A random one also starts over, with the points that were seen.
            points = islice(points, len(seen) + MOST_FRUITLESS_DRAWS)
        for point in points:
            key = _point_key(point)
            if key in seen:
                continue
            seen.add(key)
            try:
                check(self.recipe(point))
            except InputError as error:
                state.impossible.append({"settings": point, "reason": str(error)})
            else:
                return point
        return None

    def _points(self, state: StudyState) -> Iterator[Overrides]:
        """Return the points in the order of the search. Some may have been tried, or be impossible."""
        settings = self.settings
        if settings.search == "grid":
            return grid_points(self.space)
        if settings.search == "random":
            return random_points(self.space, settings.search_seed)
        scored_points = [(trial.settings, trial.score) for trial in state.with_status("done", "stopped")]
        startup_trials = min(MOST_STARTUP_TRIALS, max(FEWEST_STARTUP_TRIALS, (settings.trials or 0) // 3))
        seed = settings.search_seed * SEED_STRIDE + len(state.trials)
        return optuna_points(self.space, seed, scored_points, startup_trials)

    def _check_space(self) -> None:
        """Refuse unknown keys, keys that cannot be swept, and values of the wrong kind."""
        self.base_recipe()
        first_point = {key: dimension.values[0] for key, dimension in self.space.items()}
        for key, dimension in self.space.items():
            if must_be_shared(key):
                raise InputError(f"space.{key}: trials are compared on the same data, metric and hardware. Pin it.")
            values = list(dimension.values)
            if dimension.is_continuous:
                # Both ends may be whole numbers, which an integer key would take.
                values.append(dimension.draw(np.random.default_rng(0)))
            for value in values:
                try:
                    self.recipe(first_point | {key: value})
                except parts.SettingError as error:
                    raise InputError(f"In the space: {error}") from error
                except InputError:
                    pass  # values that only clash with each other make an impossible point, which `next_point` skips


def _read_settings(path: Path, overrides: Sequence[str]) -> tuple[SweepSettings, Overrides]:
    """Return a sweep's own settings with the overrides applied, and those overrides that pin the recipe's keys."""
    given = read_yaml(path)
    if not isinstance(given, dict):
        raise InputError(f"{path} must hold a sweep: a recipe, and a space.")
    given["space"] = _flatten_space(given.get("space"))
    pinned: Overrides = {}
    for key, value in parse_overrides(overrides).items():
        if key.startswith("space.") and isinstance(given["space"], dict):
            given["space"][key.removeprefix("space.")] = value
        elif key == "space":
            given["space"] = _flatten_space(value)
        elif key in SweepSettings.model_fields:
            given[key] = value
        else:
            pinned |= flatten({key: value})
    try:
        settings = SweepSettings.model_validate(given)
    except ValidationError as error:
        raise parts.explain(error, list(SweepSettings.model_fields)) from error
    return settings, pinned


def _with_defaults(settings: SweepSettings, space: Space) -> SweepSettings:
    """Return the settings with `search` and `trials` filled in, whose defaults depend on the space."""
    search = settings.search
    if search is None:
        all_grids = all(dimension.kind == "grid" for dimension in space.values())
        search = "grid" if all_grids else "random"
    trials = settings.trials
    if trials is None and search != "grid":
        trials = DEFAULT_TRIALS
    return settings.model_copy(update={"search": search, "trials": trials})


def _point_key(point: Overrides) -> str:
    """Return a text that is the same for equal points, whatever the order of their keys."""
    return json.dumps(point, sort_keys=True)


def _flatten_space(space: Any, prefix: str = "") -> Any:
    """Return a space by dotted key, since it may nest its keys as a recipe may. What is no mapping stays as it is."""
    if not isinstance(space, dict):
        return space
    flat: dict[str, Any] = {}
    for key, value in space.items():
        if _holds_nested_keys(value):
            flat |= _flatten_space(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _holds_nested_keys(value: Any) -> bool:
    """Return True for a section such as `{k: {grid: [1]}}`, and False for a dimension such as `{grid: [1]}`."""
    if not isinstance(value, dict) or not value:
        return False
    return all(isinstance(inner, dict) and key not in KINDS for key, inner in value.items())
