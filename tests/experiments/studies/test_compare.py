import pytest
from scipy import stats

from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.studies.comparison import Comparison, summarise
from tests.samples import command, family, refuses, result_of, succeeds


def history(tests, steps, seconds):
    """Each epoch is a new best. Half of its time is mining, and its validation takes an age."""
    costs = {
        "training": seconds / 2,
        "embedding": seconds / 2,
        "search": 0,
        "packing": 0,
        "validation": 99 * seconds**2,
    }
    metrics = {"train/steps": steps} | {f"seconds/{name}": value for name, value in costs.items()}
    results = ({"test": {"mrr": t}, "slices": {"test": {"kind": {"a": {"queries": 5, "mrr": -t}}}}} for t in tests)
    return [{"best_epoch": at, "warning": None, "metrics": metrics, "test": t} for at, t in enumerate(results, 1)]


def test_differences_are_paired_and_budgets_cut_the_costlier_runs():
    plain, mined = [0.30, 0.50, 0.70], [0.34, 0.55, 0.76]
    summary = summarise(
        {
            "baseline": {seed: history([0, score], steps=100, seconds=1) for seed, score in enumerate(plain)},
            "slow": {seed: history([plain[seed] + (-1) ** seed / 50, s], 101, 2) for seed, s in enumerate(mined)},
            "unlucky": {0: history([0, 1], 100, 1)},
        }
    )["budgets"]
    end, timed = summary["end"]["all"]["slow"], summary["seconds"]["all"]["slow"]
    assert end["interval"] == pytest.approx(stats.ttest_rel(mined, plain).confidence_interval())
    assert (end["verdict"], timed["verdict"], summary["steps"]["all"]["slow"]) == ("better", "within noise", end)
    assert summary["end"]["kind=a"]["slow"]["verdict"] == "worse"
    assert summary["end"]["all"]["unlucky"]["verdict"] == "too few runs to tell"


def test_the_baseline_is_always_there_and_never_twice():
    comparison = Comparison.parse(RecipeRequest.parse("earth", ["seed=7"]), ["planner=random", "planner=dss"], 2)
    assert list(comparison.arms) == ["baseline", "recipe", "planner=dss"] and comparison.seeds == [7, 8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--variant", "planner.kk=1"], "In the variant planner.kk=1: Unknown key"),
        (["--variant", "data.split_seed=1"], "must be the same for all"),
        (["planner=random"], "its own baseline"),
    ],
)
def test_mistakes(arguments, message, pictures, tmp_path):
    assert message in refuses("compare", pictures, *arguments, "--out", tmp_path / "out")


def test_a_comparison_gives_the_results_of_plain_runs(pictures, finished, cluster, tmp_path):
    arguments = "compare", pictures, "--variant", "optimizer.lr=1e-9", "--seeds", 2, "--out", tmp_path
    done = command(*arguments, env=cluster)
    assert done.returncode == 0 and "at equal time" in done.stdout and "kind=a" in done.stdout, (
        done.stdout + done.stderr
    )
    end = result_of(tmp_path)["budgets"]["end"]["all"]
    assert end["recipe"]["by_seed"]["0"] == result_of(finished)["test"]["recall_at_1"]
    assert end["optimizer.lr=1e-9"]["difference"] < 0 and len(family(tmp_path)[1]) == 6
    assert (tmp_path / "report.html").read_text().count("<svg") == 3 and "already finished" in succeeds(*arguments)
