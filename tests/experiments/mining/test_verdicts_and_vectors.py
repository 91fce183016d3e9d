"""Verdicts and vectors stay with their items."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

from hardneg.miners import Embeddings, InputError, Relations, Selection, assign, mine, nearest
from tests.samples import WORDS, edited, mined, negatives_of, refuses, succeeds, vector_project

VECTORS = np.random.default_rng(0).normal(size=(12, 4))
TABLE = pd.DataFrame({"id": [f"{row:03d}" for row in range(12)], "query": WORDS[:12], "reference": WORDS[12:24]})


def project(folder, table=TABLE):
    return [*vector_project(folder, table, VECTORS[table.index], VECTORS[table.index]), "--negatives", 11]


def verdicts(folder, *lines, name="verdicts.csv", header="anchor_id,candidate_id,verdict"):
    (folder / name).write_text("\n".join([header, *lines]))
    return folder / name


@pytest.fixture
def audit(tmp_path):
    """An audit in which row 001's reference is a match for row 000."""
    mined(tmp_path / "out.csv", *project(tmp_path))
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", tmp_path / "audit", "--budget", 200)
    succeeds("audit", "add", tmp_path / "audit", verdicts(tmp_path, "000,001,positive"))
    return tmp_path / "audit"


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("change", ["sorted", "edited", "references swapped"])
def test_vectors_of_other_rows_are_refused(change, ids, text_model, tmp_path):
    table = TABLE if ids else TABLE.drop(columns="id")
    table.to_csv(tmp_path / "items.csv", index=False)
    succeeds("embed", text_model, tmp_path / "items.csv", "--out", tmp_path)
    run = ["mine", tmp_path / "items.csv", "--queries", tmp_path / "queries.npy"]
    run += ["--references", tmp_path / "references.npy"]
    table.assign(note="new").to_csv(tmp_path / "items.csv", index=False, sep=";")
    assert len(mined(tmp_path / "out.csv", *run)[0]) == 60
    changed = {
        "sorted": table.assign(query=table["query"].to_numpy()[::-1], reference=table["reference"].to_numpy()[::-1]),
        "edited": table.replace("w3", "w39"),
        "references swapped": table.assign(reference=np.roll(table["reference"], 1)),
    }
    changed[change].to_csv(tmp_path / "items.csv", index=False)
    assert "another row's vector" in refuses(*run, "--out", tmp_path / "other.csv")


def test_the_vectors_of_a_sorted_corpus_are_refused(text_model, tmp_path):
    pd.DataFrame({"text": WORDS[30:]}).to_csv(tmp_path / "corpus.csv", index=False)
    TABLE.to_csv(tmp_path / "items.csv", index=False)
    succeeds("embed", text_model, tmp_path / "items.csv", "--out", tmp_path)
    succeeds("embed", text_model, tmp_path / "corpus.csv", "--column", "query=text", "--out", tmp_path / "corpus")
    run = ["mine", tmp_path / "items.csv", "--queries", tmp_path / "queries.npy", "--corpus", tmp_path / "corpus.csv"]
    run += ["--references", tmp_path / "references.npy", "--corpus-vectors", tmp_path / "corpus/queries.npy"]
    assert mined(tmp_path / "out.csv", *run)[1]["counts"]["candidates"] == 22
    pd.DataFrame({"text": WORDS[30:][::-1]}).to_csv(tmp_path / "corpus.csv", index=False)
    assert "another row's vector" in refuses(*run, "--out", tmp_path / "other.csv")


IDS = {
    "names": list("abcdefghijkl"),
    "from 0": [str(row) for row in range(12)],
    "from 001": [f"{row:03d}" for row in range(1, 13)],
}


def make_format_1(folder):
    record = json.loads((folder / "embeddings.json").read_text())
    del record["items"]
    (folder / "embeddings.json").write_text(json.dumps(record | {"format": 1}))


def reversed_rows(table, ids):
    """The rows turned round. Ids that count them are filled in again, as after a sort in a spreadsheet."""
    return table[::-1] if ids in ("names", None) else table[::-1].assign(id=IDS[ids])


@pytest.mark.parametrize("record_format", [1, 2])
@pytest.mark.parametrize("ids", [*IDS, None])
def test_a_corpus_that_shares_no_item_with_its_record_must_still_be_in_order(ids, record_format, text_model, tmp_path):
    corpus = pd.DataFrame({"query": WORDS[:12], "reference": WORDS[24:36]})  # the queries stand in for captions
    corpus = corpus.assign(id=IDS[ids]) if ids else corpus
    corpus.to_csv(tmp_path / "corpus.csv", index=False)
    succeeds("embed", text_model, tmp_path / "corpus.csv", "--out", tmp_path / "corpus")
    if record_format == 1:
        make_format_1(tmp_path / "corpus")
    vectors = np.load(tmp_path / "corpus/queries.npy")
    run = [*vector_project(tmp_path, TABLE, vectors, vectors), "--corpus", tmp_path / "corpus.csv"]
    run += ["--corpus-vectors", tmp_path / "corpus/queries.npy"]
    succeeds(*run, "--out", tmp_path / "out.csv")
    reversed_rows(corpus, ids).to_csv(tmp_path / "corpus.csv", index=False)
    assert "Embed" in refuses(*run, "--out", tmp_path / "other.csv")


@pytest.mark.parametrize("record_format", [1, 2])
@pytest.mark.parametrize("ids", IDS)
def test_ids_that_only_count_the_rows_do_not_vouch_for_their_order(ids, record_format, text_model, tmp_path):
    table = pd.DataFrame({"id": IDS[ids], "query": WORDS[:12], "caption": WORDS[12:24]})
    table.to_csv(tmp_path / "items.csv", index=False)
    other_column = ["--column", "query=caption"] if record_format == 2 else []
    succeeds("embed", text_model, tmp_path / "items.csv", *other_column, "--out", tmp_path)
    if record_format == 1:
        make_format_1(tmp_path)
    run = ["mine", tmp_path / "items.csv", "--queries", tmp_path / "queries.npy"]
    succeeds(*run, "--out", tmp_path / "out.csv")
    reversed_rows(table, ids).to_csv(tmp_path / "items.csv", index=False)
    assert "Embed" in refuses(*run, "--out", tmp_path / "other.csv")


def test_a_zero_vector_has_no_cosine(tmp_path):
    vectors = VECTORS * (np.arange(12) != 7)[:, None]
    table = Embeddings(VECTORS, vectors)
    relations = Relations(12, two_views=True)
    calls = [lambda: nearest(VECTORS, vectors, 1), lambda: mine(table, relations, Selection(1))]
    for call in [*calls, lambda: assign(table, relations)]:
        with pytest.raises(InputError, match="Row 7 of references is all zeros"):
            call()
    run = vector_project(tmp_path, TABLE, VECTORS, vectors)
    assert "row '007'" in refuses(*run, "--out", tmp_path / "out.csv")
    assert len(mined(tmp_path / "out.csv", *run, "--metric", "euclidean")[0]) == 60


def test_ids_that_lost_their_zeros_are_found_and_removed_rows_do_no_harm(tmp_path):
    file = verdicts(tmp_path, "0,1,positive", "0.0,10,positive", "000,gone,positive")
    run = [*project(tmp_path), "--verdicts", file]
    assert "2 of 3 reviewed pairs" in succeeds(*run, "--out", tmp_path / "out.csv")
    assert len({"001", "010"} | set(negatives_of(mined(tmp_path / "out.csv", *run)[0], "000"))) == 11
    assert not {"001", "010"} & set(negatives_of(mined(tmp_path / "out.csv", *run)[0], "000"))

    project(tmp_path, TABLE.replace({"id": {"002": "01"}}))
    assert "could be '001' or '01'" in refuses(*run, "--out", tmp_path / "other.csv")
    verdicts(tmp_path, "000,1.23E+11,positive")
    assert "rounded" in refuses(*run, "--out", tmp_path / "other.csv")
    verdicts(tmp_path, "a,b,positive")
    assert "0 of 1 reviewed pairs" in succeeds(*run, "--out", tmp_path / "other.csv")


def test_verdicts_on_removed_rows_whose_ids_were_taken_over_do_no_harm(audit, tmp_path):
    rest = TABLE.iloc[2:].assign(id=TABLE["id"].to_numpy()[:-2])
    run = [*project(tmp_path, rest), "--verdicts", audit / "verdicts.csv"]
    assert "0 of 1 reviewed pairs" in succeeds(*run, "--out", tmp_path / "other.csv")
    assert "001" in negatives_of(mined(tmp_path / "other.csv", *run)[0], "000")


def test_verdicts_follow_their_items_when_ids_are_renumbered(audit, tmp_path):
    renumbered = TABLE.iloc[::-1].assign(id=TABLE["id"].to_numpy())
    table = mined(tmp_path / "out.csv", *project(tmp_path, renumbered), "--verdicts", audit / "verdicts.csv")[0]
    assert "010" not in negatives_of(table, "011") and "001" in negatives_of(table, "000")


def test_a_verdict_on_an_edited_item_leaves_the_pair_unknown(audit, tmp_path):
    run = [*project(tmp_path, TABLE.replace("w13", "w13!")), "--verdicts", audit / "verdicts.csv"]
    assert mined(tmp_path / "out.csv", *run)[1]["verdicts"] == [["000", "001", "unknown"]]


def test_the_ledger_has_a_version(audit, tmp_path):
    table = pd.read_csv(audit / "verdicts.csv", dtype=str)
    assert table["hardneg_format"].tolist() == ["2"]
    table.assign(hardneg_format=3).to_csv(audit / "verdicts.csv", index=False)
    assert "format 3" in refuses(*project(tmp_path), "--verdicts", audit / "verdicts.csv", "--out", tmp_path / "b.csv")


@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_an_older_export_does_not_undo_a_correction(order, dated, audit, tmp_path):
    files = []
    header = "anchor_id,candidate_id,verdict,reviewer,answered_at"
    for day, (verdict, name) in enumerate([("negative", "ann"), ("positive", "Ann ")], 1):
        answered_at = f"2027-01-0{day}T10:00:00Z" if dated else ""
        line = f"002,003,{verdict},{name},{answered_at}"
        files.append(verdicts(tmp_path, line, name=f"{day}.csv", header=header))
        os.utime(files[-1], (0, 1e9 if dated else 1e9 + day))
    for _ in range(2):
        succeeds("audit", "add", audit, *files[::order])
    record = mined(tmp_path / "out.csv", *project(tmp_path), "--verdicts", audit / "verdicts.csv")[1]
    assert ["002", "003", "positive"] in record["verdicts"]


def test_a_text_that_names_a_file_stays_text(tmp_path):
    (tmp_path / "requirements.txt").write_text("a secret")
    table = TABLE.assign(reference=["requirements.txt"] * 5 + WORDS[:7])
    mined(tmp_path / "out.csv", *project(tmp_path, table))
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", tmp_path / "audit")
    assert not any("a secret" in file.read_text() for file in (tmp_path / "audit").iterdir())
    assert "requirements.txt" in (tmp_path / "audit/review.html").read_text()


def test_a_column_of_texts_that_all_name_files_shows_its_cells(tmp_path):
    names = [f"note{row}.{'txt' if row % 2 else 'md'}" for row in range(12)]
    for name in names:
        (tmp_path / name).write_text(f"a secret in {name}")
    mined(tmp_path / "out.csv", *project(tmp_path, TABLE.assign(reference=names)))
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", tmp_path / "audit")
    assert not any("a secret" in file.read_text() for file in (tmp_path / "audit").iterdir())
    page = (tmp_path / "audit/review.html").read_text()
    assert "note1.txt" in page
    assert str(tmp_path) not in page


def make_first_release(audit):
    """Take from an audit what the first release did not write."""
    record = json.loads((audit / "audit.json").read_text())
    for pair in record["pairs"]:
        del pair["anchor_hash"], pair["candidate_hash"]
        for item in pair["items"].values():
            del item["is_file"]
    (audit / "audit.json").write_text(json.dumps(record))
    ledger = pd.read_csv(audit / "verdicts.csv", dtype=str)
    ledger.loc[:, :"audit"].to_csv(audit / "verdicts.csv", index=False)


@pytest.mark.parametrize("items", ["texts", "files"])
@pytest.mark.parametrize("migrated", [False, True])
def test_the_verdicts_of_an_audit_without_hashes_follow_their_items(migrated, items, tmp_path):
    table = TABLE
    if items == "files":
        table = TABLE.assign(reference=TABLE["reference"] + ".dat")
        for name in table["reference"]:
            (tmp_path / name).write_text(name)
    audit = tmp_path / "audit"
    mined(tmp_path / "out.csv", *project(tmp_path, table))
    succeeds("audit", "draw", tmp_path / "out.csv", "--out", audit, "--budget", 200)
    succeeds("audit", "add", audit, verdicts(tmp_path, "000,001,positive"))
    make_first_release(audit)
    ledger = audit / "verdicts.csv"
    expected = [["011", "010", "positive"]]
    if migrated:
        succeeds("audit", "add", audit, verdicts(tmp_path, "002,003,unknown"))
        ledger = shutil.copy(ledger, tmp_path / "alone.csv")
        expected.append(["009", "008", "unknown"])
    renumbered = table.iloc[::-1].assign(id=TABLE["id"].to_numpy())
    assert mined(tmp_path / "out.csv", *project(tmp_path, renumbered), "--verdicts", ledger)[1]["verdicts"] == expected


def test_a_run_keeps_its_verdicts_and_passes_them_on(pictures, finished, tmp_path):
    manifest = pictures.parent / "pairs.csv"
    hardest = negatives_of(mined(tmp_path / "out.csv", "mine", manifest, "--model", finished)[0], "000")
    file = verdicts(tmp_path, *(f"000,{row:03d},positive" for row in range(1, 78)))
    resume = ["train", pictures, f"data.verdicts={file}", "--workers", 0, "--out"]
    other = shutil.copytree(finished, tmp_path / "other")
    (other / "result.json").unlink()
    assert hardest and "began with other verdicts" in refuses(*resume, other)
    assert (other / "recipe.yaml").read_text() == (finished / "recipe.yaml").read_text()

    run = tmp_path / "run"
    succeeds(*resume, run, "epochs=1")
    assert "already finished" in succeeds(*resume, run, "epochs=1", f"data.verdicts={run}/verdicts.parquet")
    succeeds("embed", run, manifest, "--out", tmp_path / "vectors")
    given = ["--queries", tmp_path / "vectors/queries.npy", "--references", tmp_path / "vectors/references.npy"]
    for model in (given, ["--model", run]):
        assert (
            len(negatives_of(mined(tmp_path / "out.csv", "mine", manifest, *model, "--verdicts", "none")[0], "000"))
            == 5
        )
        assert set(negatives_of(mined(tmp_path / "out.csv", "mine", manifest, *model)[0], "000")) == {"078", "079"}

    succeeds("audit", "draw", tmp_path / "out.csv", "--out", tmp_path / "audit", "--budget", 3)
    assert len(pd.read_csv(tmp_path / "audit/verdicts.csv")) == 77
    sheet = pd.read_csv(tmp_path / "audit/review.csv")
    assert all(not cell.startswith("/") and (tmp_path / "audit" / cell).is_file() for cell in sheet["candidate"])

    edited(pictures, tmp_path, lambda table: table.assign(id="new" + table["id"]))
    table = mined(tmp_path / "out.csv", "mine", tmp_path / "edited.csv", "--model", run)[0]
    assert set(negatives_of(table, "new000")) == {"new078", "new079"}
    assert json.loads((tmp_path / "vectors/embeddings.json").read_text())["format"] == 2
