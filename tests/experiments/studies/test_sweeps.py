import json
import signal
import subprocess

import pandas as pd
import pytest

from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.studies import halving, ranking
from hardneg.experiments.studies.state import StudyState, Trial
from hardneg.experiments.studies.sweep import SWEEPS, Sweep
from hardneg.miners import DSS, Random
from hardneg.orchestration import cli
from tests.samples import HARDNEG, command, family, refuses, result_of, succeeds


def sweep_of(tmp_path, space, *overrides):
    (tmp_path / "sweep.yaml").write_text(f"recipe: earth\nspace: {space}")
    return Sweep.parse(str(tmp_path / "sweep.yaml"), overrides)


def played(sweep, score=lambda point: 0.0):
    """The state after every trial has had its score."""
    state = StudyState(Storage("unused"), {})
    while (point := sweep.next_point(state, lambda recipe: None)) is not None:
        trial = state.add(point)
        trial.status, trial.scores = "done", [score(point)]
    return state


@pytest.mark.parametrize("name", SWEEPS)
def test_built_in_sweeps_have_trials(name):
    assert len(played(Sweep.parse(name)).trials) >= 4 and name in cli.SWEEPS.split(", ")


@pytest.mark.parametrize("search", ["grid", "random", "optuna"])
def test_a_small_space_is_used_up_without_repeats_or_impossible_points(search, tmp_path):
    sweep = sweep_of(
        tmp_path, "{planner: {k: {integer: [1, 3]}, pool: {choice: [1, 2]}}}", "planner.use=dss", f"search={search}"
    )
    state = played(sweep)
    assert sorted(tuple(trial.settings.values()) for trial in state.trials) == [(1, 1), (1, 2), (2, 2)]
    assert len(state.impossible) == 3 and "cannot exceed pool" in state.impossible[0]["reason"]


def test_ranges_are_covered_and_draws_repeat(tmp_path):
    sweep = sweep_of(
        tmp_path, "{optimizer.lr: {log-uniform: [1e-6, 1]}, objective.smoothing: {uniform: [0.2, 0.4]}}", "trials=40"
    )
    table = pd.DataFrame(trial.settings for trial in played(sweep).trials)
    assert table.equals(pd.DataFrame(trial.settings for trial in played(sweep).trials)) and len(table) == 40
    assert 1e-4 < table["optimizer.lr"].median() < 1e-2 and table["objective.smoothing"].between(0.2, 0.4).all()


def test_optuna_closes_in_on_the_best(tmp_path):
    sweep = sweep_of(tmp_path, "{objective.smoothing: {uniform: [0, 0.9]}}", "search=optuna", "trials=30")
    late = played(sweep, lambda point: -abs(point["objective.smoothing"] - 0.8)).trials[-10:]
    assert pd.Series(trial.score for trial in late).median() > -0.12  # at random, about -0.35


def test_an_override_pins_a_swept_key_or_replaces_its_range():
    sweep = Sweep.parse("earth-dss", ["planner.k=8", "epochs=3", "trials=2", "space.planner.pool={integer: [8, 9]}"])
    recipes = [sweep.recipe(trial.settings) for trial in played(sweep).trials]
    assert [(recipe.epochs, recipe.planner["k"], recipe.planner["pool"] in (8, 9)) for recipe in recipes] == [
        (3, 8, True)
    ] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("space: {planner.kk: {grid: [1]}}", "Unknown key planner.kk. Did you mean 'planner.k'"),
        ("space: {planner.k: [1, 2]}", "must be like {grid"),
        ("space: {planner.k: {gird: [1]}}", "Did you mean 'grid'"),
        ("space: {planner.k: {grid: []}}", "a list of different values"),
        ("space: {planner.k: {grid: [1, many]}}", "planner.k: Input should be a valid integer"),
        ("space: {planner.k: {uniform: [1, 9]}}", "planner.k: Input should be a valid integer"),
        ("space: {planner.k: {integer: [9, 1]}}", "two rising whole numbers"),
        ("space: {optimizer.lr: {log-uniform: [0, 1]}}", "numbers above 0"),
        ("space: {optimizer.lr: {uniform: [0.1, 1]}}\nsearch: grid", "needs lists of values"),
        ("space: {evaluator.match_within: {grid: [1]}}", "the same data, metric and hardware"),
        ("space: {planner.k: {grid: [1]}}\ntrails: 3", "Did you mean 'trials'"),
        ("space: {planner.k: {grid: [16, 32]}}", "No combination in the space is possible"),
        ("trials: 3", "space"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(text, message, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")  # which would give another message
    (tmp_path / "sweep.yaml").write_text(f"recipe: {pictures}\n{text}")
    assert message in refuses("sweep", tmp_path / "sweep.yaml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_pins_may_nest_or_clash_with_a_swept_keys_default():
    assert "planner.k" not in Sweep.parse("earth-dss", ["planner={k: 16}"]).space
    state = played(Sweep.parse("lvs-thresholds", ["objective.positive=0.35"]))
    assert [trial.settings for trial in state.trials] == [{"objective.negative": 0.3}] and len(state.impossible) == 2


def test_the_order_of_a_spaces_keys_does_not_make_a_point_new(tmp_path):
    state = played(sweep_of(tmp_path, "{seed: {grid: [1, 2]}, epochs: {grid: [3]}}"))
    assert sweep_of(tmp_path, "{epochs: {grid: [3]}, seed: {grid: [1, 2]}}").next_point(state, print) is None


def test_halving_stops_the_worse_half_at_a_rung_but_never_before_mining():
    others = [Trial(1, {}, "done", [0.5] * 8, epochs=8), Trial(2, {}, "stopped", [0.3] * 2, epochs=8)]

    def stops(score, planner):
        trials = [Trial(3, {}, scores=[score] * epoch, epochs=8) for epoch in range(1, 9)]
        return [len(trial.scores) for trial in trials if halving.should_stop(trial, planner, [*others, trial])]

    assert (stops(0.1, Random()), stops(0.4, Random()), stops(0.6, Random())) == ([2, 4], [4], [])
    assert (stops(0.1, DSS(switch_epoch=3)), stops(0.1, DSS(switch_epoch=5))) == ([4], [])


def test_text_in_the_table_is_no_formula():
    state = StudyState(
        Storage("unused"), {}, trials=[Trial(1, {"inputs.query_prompt": "=SUM(A1)", "x": -1}, "done", [1])]
    )
    assert b"1,'=SUM(A1),-1," in ranking.to_csv(state)


def test_a_sweep_survives_failures_and_scores_only_its_winner_on_test(swept, pictures, monkeypatch):
    (out, output), result = swept, result_of(swept[0])
    table = pd.read_csv(out / "trials.csv", dtype={"encoder.fail": str})
    assert (result["trials"]["failed"], result["trials"]["impossible"], len(table)) == (3, 6, 6)
    assert table.set_index("trial").loc[3, ["status", "epochs_run"]].tolist() == ["stopped", 2]
    assert table["trial"][0] == result["best_trial"] and "a bug in the encoder" in table["error"].iloc[-1] in output
    assert [int(path.parent.name) for path in out.glob("trials/*/result.json")] == [result["best_trial"]]

    parent, children = family(out)
    assert parent.info.status == "FINISHED" and parent.data.metrics["test/mrr"] == result["test"]["mrr"]
    assert sorted(child.info.status for child in children) == ["FAILED"] * 3 + ["FINISHED"] * 3
    assert [sum(name in child.data.metrics for child in children) for name in ("test/mrr", "best/val/mrr")] == [1, 3]
    assert {child.data.params["optimizer.lr"] for child in children} == {"0.003", "0.001", "1e-09"}

    monkeypatch.chdir(pictures.parent)
    assert RecipeRequest.parse(str(out / "best.yaml")).recipe().optimizer.lr == result["settings"]["optimizer.lr"]
    assert "already finished" in succeeds("sweep", "sweep.yaml", "--out", out)
    (verdicts := out.parent / "verdicts.csv").write_text("anchor_id,candidate_id,verdict\n001,002,positive")
    assert "data.verdicts.hash" in refuses("sweep", "sweep.yaml", f"data.verdicts={verdicts}", "--out", out)
    assert "epochs=8, but this has epochs=9" in refuses("sweep", "sweep.yaml", "epochs=9", "--out", out)


def test_the_best_recipe_trains_to_the_winners_result(swept, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(pictures.parent)
    succeeds("train", swept[0] / "best.yaml", "--out", tmp_path, "--workers", 0)
    assert result_of(tmp_path)["test"] == result_of(swept[0])["test"]


@pytest.mark.slow
def test_a_killed_sweep_repeats_no_trial_and_outlives_a_dead_process(pictures, cluster, tmp_path):
    space = "space={encoder.fail: {grid: ['', die]}, seed: {grid: [1, 2, 3]}}"
    arguments = ["sweep", "sweep.yaml", space, "epochs=30", "early_stopping=none", "--out", tmp_path]
    options = {"cwd": pictures.parent, "env": cluster}
    with subprocess.Popen([*HARDNEG, *arguments], stdout=subprocess.PIPE, text=True, **options) as driver:
        first = next(line for line in driver.stdout if line.startswith("trial"))
        driver.send_signal(signal.SIGKILL)
    again = command(*arguments, **options)
    assert again.returncode == 0 and first[:8] not in again.stdout, again.stdout + again.stderr
    assert result_of(tmp_path)["trials"] == {"done": 3, "failed": 3} and "process was lost" in again.stdout
    children = family(tmp_path)[1]
    assert len(children) == 6 and sorted(child.data.metrics.get("epoch", 0) for child in children) == [0] * 3 + [30] * 3


@pytest.mark.slow
def test_trials_on_two_workers_take_turns_and_a_stopped_one_frees_them(pictures, tmp_path):
    space = "space={optimizer.lr: {grid: [3e-3, 1e-9, 1e-3]}}"
    done = command("sweep", "sweep.yaml", space, "epochs=40", "--workers", 2, "--out", tmp_path, cwd=pictures.parent)
    assert done.returncode == 0 and "1 at a time, each on 2 workers" in done.stdout, done.stdout + done.stderr
    trials = json.loads((tmp_path / "study.json").read_text())["trials"]
    assert [trial["status"] for trial in trials[:2]] == ["done", "stopped"] and trials[2]["scores"]
