"""The splits that hardneg makes do not mislead."""

import json

import numpy as np
import pandas as pd
import pytest

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.data import splits
from hardneg.experiments.data.manifest import Manifest
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.runs.folder import Run
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import NEGATIVE, POSITIVE, UNKNOWN, Places, Relations
from tests.samples import edited, mined, succeeds


def split_of(columns, **settings):
    manifest = Manifest.checked("table", pd.DataFrame(columns).astype(str))
    return splits.with_splits(manifest, DataSettings(**settings), np.arange(len(manifest))).column("split")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("places", "scatter", "radius"), [(8, 3, 0), (30, 20, 0), (90, 3, 10), (30, 0.1, 0)])
def test_no_place_is_cut(places, scatter, radius, seed):
    rng, place = np.random.default_rng(seed), np.repeat(np.arange(places), 12)
    points = rng.uniform(0, 50_000, (places, 2))[place] + rng.uniform(-scatter, scatter, (len(place), 2))
    split = split_of({"easting": points[:, 0], "northing": points[:, 1]}, positive_within=radius, split_seed=seed)
    assert pd.Series(split).groupby(place).nunique().max() == 1
    assert pd.Series(place).groupby(split).nunique()[["train", "val", "test"]].min() >= 2


def test_a_road_is_cut_with_a_gap():
    metres = np.arange(0, 20_000, 5)
    split = split_of({"easting": metres, "northing": 0})
    assert 300 < (split == "test").sum() < 500
    assert np.abs(metres[split == "train"] - metres[split == "test", None]).min() > 25


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("large", [1000, 1800, 150])
def test_a_large_label_stays_in_training(large, seed):
    labels = np.r_[np.zeros(large, int), 1 + np.arange(2000 - large) // 4]
    split = split_of({"label": labels}, split_seed=seed)
    assert set(split[labels == 0]) == {"train"}
    assert all(abs((split == name).sum() - (2000 - large) / 10) <= 4 for name in ("val", "test"))


@pytest.mark.parametrize("holdout", ["none", "auto"])
def test_photos_of_a_small_catalogue_are_held_out_one_by_one(holdout, pictures, tmp_path):
    def catalogue(table):
        return table[["query"]].assign(reference=table["reference"].to_numpy()[np.arange(120) % 20])

    settings = [edited(pictures, tmp_path, catalogue), f"data.holdout={holdout}"]
    job = TrainingJob.prepare(RecipeRequest.parse(str(pictures), settings).recipe(), Run(Storage(tmp_path / "run")))
    assert job.data.counts() == {"train": 96, "val": 12, "test": 12} and min(job.galleries().values()) >= 7


def test_each_gallerys_size_is_printed(finished):
    assert succeeds("evaluate", finished).count("gallery of 20") == 2
    assert json.loads(succeeds("evaluate", finished, "--json"))["galleries"] == {"val": 20, "test": 20}
    assert "test gallery holds 20" in (finished / "report.html").read_text()


def test_mine_leaves_out_the_rows_that_the_run_took_for_validation(pictures, tmp_path):
    setting = edited(pictures, tmp_path, lambda table: table.replace({"split": {"val": "train"}}))
    succeeds("train", pictures, setting, "epochs=1", "--out", tmp_path / "run", "--workers", 0)
    succeeds("embed", tmp_path / "run", tmp_path / "edited.csv", "--out", tmp_path / "vectors")
    rows = pd.read_parquet(tmp_path / "run/splits.parquet")
    for model in (["--model", tmp_path / "run"], ["--queries", tmp_path / "vectors/queries.npy"]):
        run = [tmp_path / "out.csv", "mine", tmp_path / "edited.csv", *model]
        assert set(mined(*run)[0].filter(like="_id").stack()) == set(rows["id"][rows["split"] == "train"])
        assert set(mined(*run, "--include-held-out")[0]["anchor_id"]) == set(rows["id"][rows["split"] != "test"])


def test_without_a_radius_close_rows_are_unknown():
    places = Places.from_metres([0, 0, 0.11, 25, 26], [0] * 5)
    assert Relations(5, places=places).between(0, [1, 2, 3, 4]).tolist() == [POSITIVE, UNKNOWN, UNKNOWN, NEGATIVE]
    assert Relations(5, places=places, negative_beyond=0).between(0, 2) == NEGATIVE
