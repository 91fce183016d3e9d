"""Compares a recipe with its baseline and with other variants, over several seeds."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from hardneg.experiments.config.recipe import Recipe, flatten
from hardneg.experiments.config.request import Overrides, RecipeRequest, parse_overrides
from hardneg.experiments.runs.checkpoints import final_state
from hardneg.experiments.runs.state import EpochRecord
from hardneg.experiments.studies.state import StudyState
from hardneg.experiments.studies.sweep import must_be_shared
from hardneg.miners import InputError
from hardneg.miners.refresh.stopwatch import PHASES

# The names of the two variants that need no --variant.
BASELINE = "baseline"
RECIPE = "recipe"

ALL_ROWS = "all"  # stands beside the slices' names, for the whole test split

# A budget says how much of each run counts. These are their names in words, and the metrics that add up to their cost.
BUDGETS = {"end": "at the end", "steps": "at equal steps", "seconds": "at equal time"}
COST_METRICS = {
    "end": [],
    "steps": ["train/steps"],
    "seconds": [f"seconds/{phase}" for phase in PHASES if phase != "validation"],
}
ALLOWANCE = 1.02  # on a budget, so that a dropped batch does not cost a whole epoch

UPPER_QUANTILE = 0.975  # of a two-sided 95% interval
ROUNDING_ERROR = 1e-12

History = list[EpochRecord]  # one run's epochs, in order
Histories = dict[str, dict[int, History]]  # by variant, then by seed
ScoresBySeed = dict[int, float]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """The runs of a comparison: one for each variant and seed.

    Attributes:
        request: The recipe that the variants change.
        arms: Each variant's overrides, by its name. The baseline comes first.
        seeds: The seeds that each variant is trained with.
    """

    request: RecipeRequest
    arms: dict[str, Overrides]
    seeds: list[int]

    @classmethod
    def parse(cls, request: RecipeRequest, variants: Sequence[str], seeds: int) -> Comparison:
        """Return the comparison of a recipe, its baseline and the variants.

        Of variants that come to the same recipe, only the first is kept.

        Args:
            request: The recipe.
            variants: Each is a text of overrides, such as `planner.k=8 epochs=3`, and is also the variant's name.
            seeds: How many seeds to use, counting up from the recipe's own.

        Raises:
            InputError: If a variant is malformed or changes what all must share, or fewer than two variants differ.
        """
        recipe = request.recipe()
        try:
            given = {text: flatten(parse_overrides(shlex.split(text))) for text in variants}
        except ValueError as error:
            raise InputError(f"--variant: {error}") from error

        arms: dict[str, Overrides] = {}
        recipes: list[Recipe] = []
        for name, overrides in ({BASELINE: recipe.baseline, RECIPE: {}} | given).items():
            variant_recipe = _checked_recipe(request, name, overrides)
            if variant_recipe in recipes:
                logger.info("The variant %r repeats an earlier one, and is left out.", name)
                continue
            arms[name] = overrides
            recipes.append(variant_recipe)
        if len(arms) < 2:
            raise InputError("The recipe is its own baseline, so there is nothing to compare. Add a --variant.")
        return cls(request, arms, list(range(recipe.seed, recipe.seed + seeds)))

    def points(self) -> list[Overrides]:
        """Return each run's `variant` and `seed`.

        They come seed by seed, so that the runs of one seed share the machine's conditions.
        """
        return [{"variant": name, "seed": seed} for seed in self.seeds for name in self.arms]

    def recipe(self, point: Overrides) -> Recipe:
        """Return the recipe of one of the `points`."""
        overrides = self.arms[point["variant"]] | {"seed": point["seed"]}
        return self.request.plus(overrides).recipe()

    def histories(self, state: StudyState) -> Histories:
        """Read the epochs of the runs that did not fail, and return them by variant and seed.

        Raises:
            InputError: If every run of the baseline failed.
        """
        histories: Histories = {name: {} for name in self.arms}
        for trial in state.with_status("done"):
            variant = trial.settings["variant"]
            seed = trial.settings["seed"]
            histories[variant][seed] = final_state(state.run_of(trial)).history
        if not histories[BASELINE]:
            raise InputError(f"Every run of the baseline failed: {state.trials[0].error}")
        return histories


def _checked_recipe(request: RecipeRequest, name: str, overrides: Overrides) -> Recipe:
    """Return a variant's recipe, or raise an `InputError` that names the variant."""
    for key in overrides:
        if must_be_shared(key) or key.partition(".")[0] == "seed":
            raise InputError(f"The variant {name!r} sets {key}, which must be the same for all.")
    try:
        return request.plus(overrides).recipe()
    except InputError as error:
        if name == BASELINE:
            hint = "Give one that fits, as in 'baseline={planner.use: random}'."
            raise InputError(f"In the baseline: {error} {hint}") from error
        raise InputError(f"In the variant {name}: {error}") from error


def spent(history: History, budget: str) -> np.ndarray:
    """Return what a run had cost by the end of each epoch, as an array of shape [epochs].

    Args:
        history: The run's epochs.
        budget: `steps`, `seconds` or `end`. The seconds include mining, but not validation. Under `end` every cost
            is 0, so that all epochs fit.
    """
    epoch_costs = [sum(record["metrics"][name] for name in COST_METRICS[budget]) for record in history]
    return np.cumsum(epoch_costs)


def summarise(histories: Histories) -> dict[str, Any]:
    """Compare each variant's test score with the baseline's, under each budget.

    Args:
        histories: The epochs of each run. Each epoch that was the best so far holds its test metrics under `test`.

    Returns:
        The comparison's result, with these keys:

        - `metric`: the name of the score, which is the evaluator's first metric.
        - `budgets`: by budget, slice and variant, the `mean` score and the scores `by_seed`. A variant other than the
          baseline also has a `verdict` and, given enough runs, the mean `difference` with its 95% `interval`.
        - `warnings`: by variant, how many runs warned of a collapse `ever`, and how many in their `last_epoch`.
    """
    any_history = next(iter(histories[BASELINE].values()))
    metric = next(iter(_test_result(any_history, len(any_history))["test"]))
    budgets = {}
    for budget in BUDGETS:
        scores = _scores_within_budget(histories, budget, metric)
        budgets[budget] = {slice_name: _compare_variants(by_variant) for slice_name, by_variant in scores.items()}
    warnings = {name: _count_warnings(list(runs.values())) for name, runs in histories.items()}
    return {"metric": metric, "budgets": budgets, "warnings": warnings}


def _scores_within_budget(histories: Histories, budget: str, metric: str) -> dict[str, dict[str, ScoresBySeed]]:
    """Return the test scores by slice, variant and seed, with each run cut to the budget of its seed."""
    scores: dict[str, dict[str, ScoresBySeed]] = {}
    seeds = {seed for runs in histories.values() for seed in runs}
    for seed in sorted(seeds):
        runs_of_seed = {name: runs[seed] for name, runs in histories.items() if seed in runs}
        for name, epochs in _epochs_within_budget(runs_of_seed, budget).items():
            test_result = _test_result(runs_of_seed[name], epochs)
            for slice_name, metrics in _metrics_by_slice(test_result).items():
                if slice_name not in scores:
                    scores[slice_name] = {variant: {} for variant in histories}
                scores[slice_name][name][seed] = metrics[metric]
    return scores


def _epochs_within_budget(runs: dict[str, History], budget: str) -> dict[str, int]:
    """Return how many epochs of each run cost no more than the whole of the cheapest run. Each keeps at least one."""
    costs = {name: spent(history, budget) for name, history in runs.items()}
    cheapest_run = min(cost[-1] for cost in costs.values())
    costliest_first_epoch = max(cost[0] for cost in costs.values())
    limit = max(cheapest_run * ALLOWANCE, costliest_first_epoch)
    return {name: int((cost <= limit).sum()) for name, cost in costs.items()}


def _test_result(history: History, epochs: int) -> dict[str, Any]:
    """Return the test result of the epoch that did best on validation data, among a run's first `epochs`."""
    best_epoch = history[epochs - 1]["best_epoch"]
    return history[best_epoch - 1]["test"]


def _metrics_by_slice(test_result: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return the metrics of all test rows, and then those of each slice under a name such as `kind=a`."""
    by_slice = {ALL_ROWS: test_result["test"]}
    for column, slices in test_result["slices"]["test"].items():
        for value, metrics in slices.items():
            by_slice[f"{column}={value}"] = metrics
    return by_slice


def _compare_variants(scores_by_variant: dict[str, ScoresBySeed]) -> dict[str, dict[str, Any]]:
    """Return a row of the result for each variant that has a score."""
    rows = {}
    for name, scores in scores_by_variant.items():
        if not scores:
            continue
        row: dict[str, Any] = {
            "mean": float(np.mean(list(scores.values()))),
            "by_seed": {str(seed): score for seed, score in scores.items()},
        }
        if name != BASELINE:
            row |= _paired_difference(scores, scores_by_variant[BASELINE])
        rows[name] = row
    return rows


def _paired_difference(scores: ScoresBySeed, baseline: ScoresBySeed) -> dict[str, Any]:
    """Return the mean difference over the seeds that both have, with Student's 95% interval and a verdict."""
    differences = np.array([score - baseline[seed] for seed, score in scores.items() if seed in baseline])
    count = len(differences)
    # Differences that are all equal say nothing of the noise, unless they are all 0.
    if count < 2 or (differences.any() and np.ptp(differences) < ROUNDING_ERROR):
        return {"verdict": "too few runs to tell"}

    mean = float(differences.mean())
    half_width = float(stats.t.ppf(UPPER_QUANTILE, count - 1) * differences.std(ddof=1) / np.sqrt(count))
    if abs(mean) <= half_width + ROUNDING_ERROR:
        verdict = "within noise"
    elif mean > 0:
        verdict = "better"
    else:
        verdict = "worse"
    return {"difference": mean, "interval": [mean - half_width, mean + half_width], "verdict": verdict}


def _count_warnings(runs: list[History]) -> dict[str, int]:
    """Return how many runs had a warning in any epoch, and how many in their last one."""
    return {
        "ever": sum(any(record["warning"] for record in history) for history in runs),
        "last_epoch": sum(bool(history[-1]["warning"]) for history in runs),
    }
