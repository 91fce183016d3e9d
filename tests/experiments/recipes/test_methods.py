"""Every method through the one loop."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.images import Images
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.data.verdicts import read_verdicts
from hardneg.experiments.data.views import read_view
from hardneg.experiments.runs import checkpoints
from hardneg.experiments.runs.folder import Run
from hardneg.miners import InputError
from tests import samples
from tests.samples import assert_same_run, command, result_of, succeeds, tracked
from tests.stopping import stopped_after

METHODS = ["glyphs", "semi-hard", "lap", "minkloc3d", "lvs", "avsd"]
ALONE = ("--workers", 0)


@pytest.fixture(scope="module", params=METHODS)
def trained(request, tmp_path_factory, text_model):
    """A method's name, a recipe of it on small data, and a finished run of that."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    makers = {"minkloc3d": samples.cloud_project, "lvs": samples.sound_project}
    makers["avsd"] = lambda folder: samples.dialog_project(folder, text_model)
    recipe = makers[name](folder) if name in makers else samples.identity_project(folder, name)
    succeeds("train", recipe, "--out", folder / "run", *ALONE)
    return name, recipe, folder / "run"


def curve(run, name):
    client, found = tracked(run)
    return [point.value for point in client.get_metric_history(found.info.run_id, name)]


def test_it_trains_reports_and_evaluates(trained):
    name, _, run = trained
    result, report = result_of(run), (run / "report.html").read_text()
    assert json.loads(succeeds("evaluate", run, "--json"))["test"] == result["test"]
    if name == "lvs":
        assert list(result["val"]) == ["match_rate"] and result["test"]["centre_ciou"] == 1
        assert report.count("<figure>") == 3 and "centre cIoU" in report
    elif name == "avsd":
        assert min(result["test"][name] for name in ("mrr", "mrr_all_near", "mrr_all_random")) > 0.5
    else:
        assert result["test"]["recall_at_1"] > 0.5
    if name == "minkloc3d":
        assert curve(run, "train/batch_size")[-1] > 8
    if name in ("semi-hard", "lap"):
        assert curve(run, "mining/rows_without_negatives")


def test_it_learns_what_a_model_that_stands_still_does_not(trained, tmp_path):
    """Untrained, most of these models already retrieve well, so only the loss can show that they learn."""
    name, recipe, run = trained
    succeeds("train", recipe, "optimizer.lr=1e-12", "--out", tmp_path, *ALONE)
    measure = "train/active" if name in ("glyphs", "minkloc3d") else "train/loss"
    assert curve(run, measure)[-1] < 0.98 * curve(tmp_path, measure)[-1]


def test_it_resumes_to_the_same_end(trained, tmp_path):
    _, recipe, run = trained
    last_but_one = RecipeRequest.parse(str(recipe)).recipe().epochs - 1
    for position in [(0, 1), last_but_one, (last_but_one, 1)]:
        stopped_after(position, "train", recipe, "checkpoint_every=1", "--out", tmp_path, *ALONE)
    succeeds("train", recipe, "--out", tmp_path, *ALONE)
    assert_same_run(tmp_path, run)
    assert curve(tmp_path, "train/batch_size") == curve(run, "train/batch_size")


def test_its_baseline_trains_otherwise(trained, tmp_path):
    _, recipe, run = trained
    overrides = [
        f"{key}={json.dumps(value)}" for key, value in RecipeRequest.parse(str(recipe)).recipe().baseline.items()
    ]
    succeeds("train", recipe, *overrides, "--out", tmp_path, *ALONE)
    assert curve(tmp_path, "train/loss") != curve(run, "train/loss")


@pytest.mark.slow
def test_it_trains_on_two_ray_workers(trained, cluster, tmp_path):
    name, recipe, run = trained
    done = command("train", recipe, "--out", tmp_path, "--workers", 2, env=cluster)
    assert done.returncode == 0, done.stderr
    assert list(result_of(tmp_path)["test"]) == list(result_of(run)["test"])
    if name in ("glyphs", "semi-hard", "lap"):  # the others have batch norm or dropout
        assert curve(tmp_path, "train/loss") == pytest.approx(curve(run, "train/loss"), abs=2e-3)


@pytest.mark.parametrize("recipe", ["glyphs", "semi-hard", "lap"])
def test_it_takes_two_views_too(recipe, pictures, tmp_path):
    small = "inputs.size=8", "encoder.depth=1", "epochs=3", "batch_size=16"
    if recipe == "semi-hard":
        small += ("objective.margin=1.5",)  # these pairs are so easy that the default band holds no negative
    succeeds("train", recipe, f"data.manifest={pictures.parent / 'pairs.csv'}", *small, "--out", tmp_path, *ALONE)
    hardness, positive = (curve(tmp_path, f"train/{name}") for name in ("hardness", "positive_score"))
    assert result_of(tmp_path)["test"]["recall_at_1"] > 0.9 and positive[-1] > hardness[-1]
    first, last = (load_file(tmp_path / f"checkpoints/epoch-000{epoch}.safetensors") for epoch in (2, 3))
    assert not first["model/towers.encoder.head.weight"].equal(last["model/towers.encoder.head.weight"])


def test_a_collapse_is_announced(tmp_path):
    recipe = samples.identity_project(tmp_path, "glyphs")
    output = succeeds("train", recipe, "objective.margin=100", "epochs=1", "--out", tmp_path / "run", *ALONE)
    assert (
        "Warning: The embeddings have collapsed" in output and "collapsed" in (tmp_path / "run/report.html").read_text()
    )


def test_mining_can_be_limited_to_reviewed_negatives(tmp_path):
    recipe, rng = samples.identity_project(tmp_path, "semi-hard"), np.random.default_rng(0)
    ids = pd.read_csv(tmp_path / "manifest.csv")["id"].to_numpy()
    pairs = [(a, b) for a, b in rng.choice(ids, (150, 2)) if a.split("/")[0] != b.split("/")[0]]
    pd.DataFrame(pairs, columns=["anchor_id", "candidate_id"]).assign(verdict="Negative").to_csv(tmp_path / "v.csv")
    settings = (
        "train",
        recipe,
        f"data.verdicts={tmp_path / 'v.csv'}",
        "data.otherwise=unknown",
        "--out",
        tmp_path / "run",
    )
    assert "reviewed pairs are among the training rows" in succeeds(*settings, *ALONE)

    run = Run.open(str(tmp_path / "run"))
    lists, train = checkpoints.state_of(run).neighbours, ids[run.splits()["split"] == "train"]
    mined = {frozenset((train[row], train[lists[row, at]])) for row, at in np.argwhere(lists >= 0)}
    assert mined and mined <= set(map(frozenset, pairs))
    (tmp_path / "v.csv").unlink()  # the run has its own snapshot
    assert "already finished" in succeeds(*settings)


def test_verdicts_are_settled_by_rank(tmp_path):
    manifest = Manifest.checked("table", pd.DataFrame({"id": list("abcde")}))
    lines = """Anchor_ID;candidate_id;verdict;reviewer;role
        a;b;negative;one;
        b;a;positive;one;
        a;c;negative;one;
        a;c;positive;two;
        a;d;negative;one;person
        a;d;positive;judge;model
        a;e;negative;lead;adjudicator
        a;e;positive;one;
        b;c;;;
    """
    (path := tmp_path / "verdicts.csv").write_text(lines)
    data = Dataset(manifest, read_view(manifest, "query", Texts()), None)
    settled = read_verdicts(path, data).set_index("candidate_id")["verdict"].to_dict()
    assert settled == {"b": "positive", "c": "unknown", "d": "negative", "e": "negative"}
    for line, message in (("a;a;negative", "of itself"), ("a;b;maybe", "must be one of")):
        path.write_text(lines + line)
        with pytest.raises(InputError, match=message):
            read_verdicts(path, data)


def test_glyphs_keeps_twins_apart_by_label_and_together_by_split():
    data = Dataset.load(DataSettings(manifest="builtin:glyphs"), Images())
    table = data.manifest.table.assign(content=data.queries.content).set_index("id")
    latin, greek = table.loc["U+0041 DejaVuSans"], table.loc["U+0391 DejaVuSans"]
    assert (latin["content"], latin["twins"]) == (greek["content"], greek["twins"]) and table["face"].nunique() == 16
    assert table.groupby("twins")["split"].nunique().max() == table.groupby("label")["split"].nunique().max() == 1
