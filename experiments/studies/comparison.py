"""A recipe beside its baseline and other variants, over several seeds."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from hardneg.experiments.config.recipe import Recipe, flatten
from hardneg.experiments.config.request import Overrides, RecipeRequest, parse_overrides
from hardneg.experiments.runs.checkpoints import final_state
from hardneg.experiments.studies.state import StudyState
from hardneg.experiments.studies.sweep import FIXED, SWEPT_DATA
from hardneg.miners import InputError
from hardneg.miners.refresh.stopwatch import PHASES

BASELINE, RECIPE = "baseline", "recipe"
BUDGETS = {"end": "at the end", "steps": "at equal steps", "seconds": "at equal time"}
ALLOWANCE = 1.02  # on a budget, so that a dropped batch does not cost a whole epoch

History = list[dict[str, Any]]


@dataclass(frozen=True)
class Comparison:
    """`arms` holds each variant's overrides, by name, the baseline's first."""

    request: RecipeRequest
    arms: dict[str, Overrides]
    seeds: list[int]

    @classmethod
    def parse(cls, request: RecipeRequest, variants: Sequence[str], seeds: int) -> Comparison:
        recipe = request.recipe()
        try:
            arms = {text: flatten(parse_overrides(shlex.split(text))) for text in variants}
        except ValueError as error:
            raise InputError(f"--variant: {error}") from error
        distinct: dict[str, Recipe] = {}
        for name, layer in (arms := {BASELINE: recipe.baseline, RECIPE: {}} | arms).items():
            for key in layer:
                if key.partition(".")[0] in (*FIXED, "seed") and key not in SWEPT_DATA:
                    raise InputError(f"The variant {name!r} sets {key}, which must be the same for all.")
            try:
                resolved = request.plus(layer).recipe()
            except InputError as error:
                hint = " Give one that fits, as in 'baseline={planner.use: random}'." * (name == BASELINE)
                raise InputError(f"In the {'variant ' * (name != BASELINE)}{name}: {error}{hint}") from error
            if resolved not in distinct.values():
                distinct[name] = resolved
        if len(distinct) < 2:
            raise InputError("The recipe is its own baseline, so there is nothing to compare. Add a --variant.")
        return cls(request, {name: arms[name] for name in distinct}, [recipe.seed + at for at in range(seeds)])

    def points(self) -> list[Overrides]:
        """Seed by seed, so that the runs of one seed share the machine's conditions."""
        return [{"variant": name, "seed": seed} for seed in self.seeds for name in self.arms]

    def recipe(self, point: Overrides) -> Recipe:
        return self.request.plus(self.arms[point["variant"]] | {"seed": point["seed"]}).recipe()

    def histories(self, ledger: StudyState) -> dict[str, dict[int, History]]:
        """Of the runs that ended well, by variant and seed."""
        found: dict[str, dict[int, History]] = {name: {} for name in self.arms}
        for trial in ledger.trials:
            if trial.status == "done":
                found[trial.settings["variant"]][trial.settings["seed"]] = final_state(ledger.run_of(trial)).history
        if not found[BASELINE]:
            raise InputError(f"Every run of the baseline failed: {ledger.trials[0].error}")
        return found


def spent(history: History, budget: str) -> np.ndarray:
    """Steps or seconds up to each epoch; under `end`, nothing counts. Mining is time, and validation is not."""
    names = {
        "end": [],
        "steps": ["train/steps"],
        "seconds": [f"seconds/{p}" for p in PHASES if p != "validation"],
    }
    return np.cumsum([sum(record["metrics"][name] for name in names[budget]) for record in history])


def summarise(histories: dict[str, dict[int, History]]) -> dict[str, Any]:
    """For each budget, slice and variant: the first test metric's mean, and its difference from the baseline."""
    tables: dict[str, Any] = {}
    for budget in BUDGETS:
        values: dict[str, dict[str, dict[int, float]]] = {}
        for seed in sorted({seed for runs in histories.values() for seed in runs}):
            costs = {name: spent(runs[seed], budget) for name, runs in histories.items() if seed in runs}
            limit = max(min(cost[-1] for cost in costs.values()) * ALLOWANCE, *(cost[0] for cost in costs.values()))
            for name, cost in costs.items():
                history = histories[name][seed]
                test = history[history[int((cost <= limit).sum()) - 1]["best_epoch"] - 1]["test"]
                metric = next(iter(test["test"]))
                parts = {f"{column}={key}": m for column, s in test["slices"]["test"].items() for key, m in s.items()}
                for part, metrics in ({"all": test["test"]} | parts).items():
                    values.setdefault(part, {name: {} for name in histories})[name][seed] = metrics[metric]
        tables[budget] = {
            part: {
                name: _paired(own, None if name == BASELINE else runs[BASELINE]) for name, own in runs.items() if own
            }
            for part, runs in values.items()
        }
    warned = {name: sum(any(r["warning"] for r in h) for h in runs.values()) for name, runs in histories.items()}
    ended = {name: sum(bool(h[-1]["warning"]) for h in runs.values()) for name, runs in histories.items()}
    return {
        "metric": metric,
        "budgets": tables,
        "warnings": {n: {"ever": warned[n], "last_epoch": ended[n]} for n in warned},
    }


def _paired(own: dict[int, float], baseline: dict[int, float] | None) -> dict[str, Any]:
    """The interval is Student's, at 95%, over the seeds that both have."""
    row = {"mean": float(np.mean(list(own.values()))), "by_seed": {str(seed): value for seed, value in own.items()}}
    if baseline is None:
        return row
    gaps = np.array([value - baseline[seed] for seed, value in own.items() if seed in baseline])
    if len(gaps) < 2 or (gaps.any() and np.ptp(gaps) < 1e-12):  # equal gaps say nothing of the noise
        return row | {"verdict": "too few runs to tell"}
    gap, reach = float(gaps.mean()), float(stats.t.ppf(0.975, len(gaps) - 1) * gaps.std(ddof=1) / np.sqrt(len(gaps)))
    verdict = "within noise" if abs(gap) <= reach + 1e-12 else "better" if gap > 0 else "worse"
    return row | {"difference": gap, "interval": [gap - reach, gap + reach], "verdict": verdict}
