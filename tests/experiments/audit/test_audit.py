"""`hardneg audit`, from the draw to the next `mine` and `train`."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from hardneg.experiments.audit.findings import proportion
from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.runs.folder import Run
from hardneg.experiments.training.job import TrainingJob
from hardneg.miners import POSITIVE
from tests.samples import mined, refuses, succeeds, twin_project


def by_truth(anchor, candidate):
    return anchor.row["truth"] == candidate.row["truth"]


def vague(anchor, candidate):
    return 0.7


@pytest.fixture
def drawn(tmp_path):
    run = twin_project(tmp_path)
    mined(tmp_path / "out.csv", *run)
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", tmp_path / "audit", "--budget", 40)
    return tmp_path / "audit", run


def pairs_of(folder):
    return pd.DataFrame(json.loads((folder / "audit.json").read_text())["pairs"])


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def answer(folder, name, verdicts, *options):
    sheet = pd.read_csv(folder / "review.csv", dtype=str, keep_default_na=False).head(len(verdicts))
    path = folder.parent / f"{name}.csv"
    sheet.assign(verdict=verdicts).to_csv(path, index=False)
    return succeeds("audit", "add", folder, path, *options)


def test_the_sample_is_of_mined_pairs_and_the_suspects_find_the_twins(drawn):
    folder, _ = drawn
    pairs = pairs_of(folder)
    table = pd.read_csv(folder.parent / "out.csv", dtype=str)
    assert pairs["drawn"].value_counts().to_dict() == {"random": 20, "suspect": 20}
    assert len({frozenset(pair) for pair in zip(pairs["anchor_id"], pairs["candidate_id"], strict=True)}) == 40
    sample = pairs.query("drawn == 'random'").rename(columns={"candidate_id": "negative_id"})
    assert len(sample.merge(table.replace("^'", "", regex=True), on=["anchor_id", "negative_id"])) == 20
    assert b"suspect" not in (folder / "review.html").read_bytes() + (folder / "review.csv").read_bytes()

    assert "40 model-labelled" in succeeds("audit", "judge", folder, "tests.experiments.audit.test_audit:by_truth")
    assert "Added 0" in succeeds("audit", "judge", folder, "tests.experiments.audit.test_audit:by_truth")
    result = result_of(folder)
    ledger = pd.read_csv(folder / "verdicts.csv", dtype=str)
    assert set(ledger["role"]) == {"model"} and result["model_labelled"] == 40
    assert result["suspects"]["all"]["count"] >= 5 and result["false_negatives"]["of"] == 20
    assert sum(part["of"] for part in result["by_hardness"].values()) == 20
    assert sum(part["of"] for part in result["by_slice"]["family"].values()) == 20
    assert sum(row["as_negative"] for row in result["suppliers"]["family"]) == len(table)
    assert b"<script>x" not in (folder / "report.html").read_bytes() + (folder / "review.html").read_bytes()


def test_verdicts_change_the_next_mine_and_carry_over_to_the_next_audit(drawn, tmp_path):
    folder, run = drawn
    succeeds("audit", "judge", folder, "tests.experiments.audit.test_audit:by_truth")
    found = pd.read_csv(folder / "verdicts.csv", dtype=str).query("verdict == 'positive'")
    found = found.rename(columns={"candidate_id": "negative_id"})[["anchor_id", "negative_id"]]
    assert len(found.merge(mined(tmp_path / "next.csv", *run, "--margin", "none")[0])) >= 5
    after = mined(tmp_path / "next.csv", *run, "--margin", "none", "--verdicts", folder / "verdicts.csv")[0]
    assert found.merge(after).empty
    succeeds("audit", "draw", tmp_path / "next.csv", "--out", tmp_path / "second", "--random-share", 0)
    assert (tmp_path / "second/verdicts.csv").read_bytes() == (folder / "verdicts.csv").read_bytes()
    suspects = pairs_of(tmp_path / "second").query("drawn == 'suspect'")
    assert suspects.merge(pairs_of(folder), on=["anchor_id", "candidate_id"]).empty


def test_people_outrank_models_and_an_adjudicator_settles_their_disputes(drawn):
    folder, _ = drawn
    succeeds("audit", "judge", folder, "tests.experiments.audit.test_audit:by_truth")
    before = (folder / "verdicts.csv").read_bytes()
    answer(folder, "review", ["Positive", "N", "negative", "negative"], "--reviewer", "first")
    assert "Added 0" in answer(folder, "review", ["positive"], "--reviewer", "first")
    answer(folder, "review", ["negative", "positive", "negative"])
    result = result_of(folder)
    assert (result["disagreement"]["count"], result["disagreement"]["of"], result["open_disputes"]) == (2, 3, 2)
    assert result["model_labelled"] == 36 and (folder / "disputes.html").exists()
    answer(folder, "third", ["positive", "negative"], "--role", "adjudicator")
    assert result_of(folder)["positive_after_adjudication"]["rate"] == 0.5 and not (folder / "disputes.html").exists()
    assert (folder / "verdicts.csv").read_bytes().startswith(before)


def test_two_nameless_sheets_of_one_name_are_two_reviewers(drawn):
    for verdict in ("positive", "negative"):
        answer(drawn[0], "review", [verdict])
    assert result_of(drawn[0])["open_disputes"] == 1


def test_a_sheet_survives_a_spreadsheet(drawn, tmp_path):
    folder, _ = drawn
    sheet = pd.read_csv(folder / "review.csv", dtype=str, keep_default_na=False)
    assert not sheet.stack().str.startswith("=").any() and sheet["anchor"].str.startswith("'=SUM").all()
    sheet = sheet.assign(anchor_id=sheet["anchor_id"].str.lstrip("0'"), verdict="Unknown").rename(columns=str.upper)
    sheet[::-1].to_csv(tmp_path / "saved.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    succeeds("audit", "add", folder, tmp_path / "saved.csv")
    assert result_of(folder)["reviewed"] == 40 and result_of(folder)["false_negatives"]["unknown"] == 20


def test_mistakes_leave_the_verdicts_as_they_were(drawn, tmp_path):
    folder, _ = drawn
    answer(folder, "first", ["positive"])
    before = (folder / "verdicts.csv").read_bytes()
    files = {
        "001,002,maybe,": "one of positive",
        "001,none,positive,": "no row with",
        "001,002,positive,p1-x": "not of",
    }
    for line, message in files.items():
        (tmp_path / "bad.csv").write_text(f"anchor_id,candidate_id,verdict,pair\n001,004,negative,\n{line}\n")
        assert message in refuses("audit", "add", folder, tmp_path / "bad.csv")
    assert "no verdict yet" in refuses("audit", "add", folder, folder / "review.csv")
    assert "answered 0.7" in refuses("audit", "judge", folder, "tests.experiments.audit.test_audit:vague")
    assert "never replaced" in refuses("audit", "draw", tmp_path / "out.csv", "--out", folder)
    assert (folder / "verdicts.csv").read_bytes() == before


def test_verdicts_reach_training_but_never_the_test_set(pictures, finished, tmp_path):
    manifest = pictures.parent / "pairs.csv"
    folder = tmp_path / "audit"
    succeeds("mine", manifest, "--model", finished, "--format", "triplet", "--out", tmp_path / "out.parquet")
    succeeds("audit", "draw", tmp_path / "out.parquet", "--out", folder, "--budget", 6)
    assert (folder / "review.html").read_text().count("data:image/png") == 18
    answer(folder, "first", ["positive"] * 6)
    (tmp_path / "late.csv").write_text("anchor_id,candidate_id,verdict\n110,111,positive\n")
    assert "1 verdicts are about held-out rows" in succeeds("audit", "add", folder, tmp_path / "late.csv")

    recipe = RecipeRequest.parse(str(pictures), [f"data.verdicts={folder / 'verdicts.csv'}"]).recipe()
    job = TrainingJob.prepare(recipe, Run(Storage(tmp_path / "run")))
    pairs = pairs_of(folder)
    relations = job.first_epoch().relations
    assert (relations.between(pairs["anchor_id"].astype(int), pairs["candidate_id"].astype(int)) == POSITIVE).all()
    assert len(relations.verdicts.pairs) == 6 and job.data.digest == Run(Storage(finished)).record["data_hash"]


def test_a_budget_beyond_the_mined_pairs_takes_them_all(tmp_path):
    table = mined(tmp_path / "out.csv", *twin_project(tmp_path), "--negatives", 1)[0]
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", tmp_path / "audit", "--budget", 900)
    assert pairs_of(tmp_path / "audit")["drawn"].eq("random").sum() == len(set(map(frozenset, table.to_numpy()[:, :2])))


@pytest.mark.parametrize(("count", "total"), [(0, 100), (3, 100), (50, 100), (7, 7)])
def test_the_interval_is_wilsons(count, total):
    np.testing.assert_allclose(
        proportion(count, total)["interval"], binomtest(count, total).proportion_ci(0.95, "wilson"), atol=1e-6
    )
