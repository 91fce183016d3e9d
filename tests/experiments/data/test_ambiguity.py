"""Tables that could be misread are read rightly, or refused with the setting that decides."""

import gzip
import json
import resource

import numpy as np
import pandas as pd
import pytest

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.io.tables import read_table
from hardneg.miners import POSITIVE, UNKNOWN, InputError
from tests.samples import mined, refuses, succeeds

PAIRS = pd.DataFrame({"query": ["café €5", "b, c"], "reference": ["“x”", "y"]})
GRADED = [("w1", "w2", 1), ("w3", "w4", 0), ("w5", "w6", 1), ("w7", "w8", 1)]
GRADES = {
    "label": [("0", "1"), ("0", "2"), ("False", "True"), ("no", "yes"), ("0.0", "1.0"), ("-1", "1")],
    "score": [("0", "3")],
    "relevance": [("irrelevant", "relevant")],
    "is_duplicate": [("0", "1")],
    "judged": [("FALSE", "TRUE")],
}


def load(path, **settings):
    return Dataset.load(DataSettings(manifest=str(path), **settings), Texts())


def saved(folder, text, name="table.csv"):
    (folder / name).write_text(text)
    return folder / name


def as_lines(folder, records):
    return saved(folder, "\n".join(map(json.dumps, records)), "table.jsonl")


@pytest.mark.parametrize(("column", "words"), [(name, words) for name, all_ in GRADES.items() for words in all_])
def test_a_judged_non_match_never_becomes_a_positive(column, words, tmp_path, text_model):
    path = saved(tmp_path, f"query,reference,{column}\n" + "".join(f"{q},{r},{words[g]}\n" for q, r, g in GRADED))
    assert "data.labels=identities" in refuses("train", "text", f"data.manifest={path}", "--out", tmp_path / "run")
    run = ["mine", path, "--model", text_model, "--format", "triplet"]
    assert "--labels grades" in refuses(*run, "--out", tmp_path / "out.csv")
    table = mined(tmp_path / "out.csv", *run, "--labels", "grades")[0]
    assert set(table["reference"]) == {"w2", "w6", "w8"} and "w4" in set(table["negative"])
    assert "w4" in set(mined(tmp_path / "out.csv", *run, "--labels", "identities")[0]["reference"])


def test_similarities_are_no_grades_and_train_reads_no_grades(tmp_path, text_model):
    path = saved(tmp_path, "sentence1,sentence2,score\nw1,w2,0.1\nw3,w4,0.9\n")
    run = ["mine", path, "--model", text_model, "--out", tmp_path / "out.csv"]
    assert "--labels" in refuses(*run) and "whole number" in refuses(*run, "--labels", "grades")
    with pytest.raises(InputError, match="cannot read grades"):
        load(saved(tmp_path, "query,reference,label\na,b,1\n"), labels="grades")


def test_labels_that_cannot_be_grades_need_no_setting(tmp_path):
    rows = "".join(f"q{row},r{row},{row // 2},{2000 + row}\n" for row in range(40))
    assert load(saved(tmp_path, "query,reference,label,year\n" + rows)).relations().between(0, 1) == POSITIVE
    assert load(saved(tmp_path, "query,label\na,0\nb,0\nc,1\n")).relations().between(0, 1) == POSITIVE


@pytest.mark.parametrize("word", ["NA", "N/A", "null", "None", "nan", "NULL", "#N/A"])
def test_a_label_that_may_stand_for_none_is_ambiguous(word, tmp_path, text_model):
    path = saved(tmp_path, f"query,label\nw1,{word}\nw2,{word}\nw3,EU\n")
    with pytest.raises(InputError, match=r"data\.na_labels=missing"):
        load(path)
    assert "--na-labels real" in refuses("mine", path, "--model", text_model, "--out", tmp_path / "out.csv")
    assert load(path, na_labels="missing").relations().between(0, 1) == UNKNOWN
    assert load(path, na_labels="real").relations().between(0, 1) == POSITIVE


@pytest.mark.parametrize(
    ("record", "message", "mine_reads_it"),
    [
        ({"query": "w1", "reference": "w2", "negative": "w3"}, "'negative' lists items", True),
        ({"query": "w1", "reference": "w2", "hard_negatives": ["w3"]}, "'hard_negatives' lists items", False),
        ({"query": "w1", "reference": ["w2", "w3"]}, "'reference' holds lists", False),
        ({"query": "w1", "reference": "['w2', 'w3']"}, "'reference' holds lists", False),
        ({"query": "w1", "reference": {"text": "w2"}}, "'reference' holds lists", False),
        ({"query": "w1", "positive": ["w2", "w3"]}, "'positive'", False),
        ({"query": "w1", "positive_passages": [{"text": "w2"}], "query_id": 1}, "'positive_passages'", False),
        ({"query": "w1", "label": ["x", "y"]}, "'label' holds lists", False),
    ],
)
def test_content_is_never_dropped_or_garbled(record, message, mine_reads_it, tmp_path, text_model):
    path = as_lines(tmp_path, [record])
    with pytest.raises(InputError, match=message):
        load(path)
    if not mine_reads_it:
        assert message in refuses("mine", path, "--model", text_model, "--out", tmp_path / "out.csv")


def test_a_corpus_keeps_its_titles(tmp_path, text_model):
    corpus = as_lines(tmp_path, [{"_id": 1, "title": "w5", "text": "w6"}, {"_id": 2, "title": "w7", "text": ""}])
    run = ["mine", saved(tmp_path, "query,reference\nw1,w2\n"), "--model", text_model, "--corpus", corpus]
    assert set(mined(tmp_path / "out.csv", *run, "--format", "triplet")[0]["negative"]) == {"w5 w6", "w7"}
    succeeds("embed", text_model, corpus, "--column", "query=text", "--out", tmp_path / "titled")
    succeeds("embed", text_model, saved(tmp_path, "query\nw5 w6\nw7\n"), "--out", tmp_path / "joined")
    np.testing.assert_array_equal(np.load(tmp_path / "titled/queries.npy"), np.load(tmp_path / "joined/queries.npy"))
    pairs = saved(tmp_path, "question,title,passage\nw1,w2,w3\n")
    assert "'title'" in refuses("mine", pairs, "--model", text_model, "--out", tmp_path / "other.csv")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_row_of_data_is_never_the_header(separator, tmp_path):
    table = pd.DataFrame({"query": ["a", "sort by id, label, split, role"], "reference": ["id, query, label", "b"]})
    table.to_csv(tmp_path / "table.csv", sep=separator, index=False)
    assert load(tmp_path / "table.csv").manifest.table[list(table)].equals(table)


@pytest.mark.parametrize("text", ["query\nw1\n\nw2\nw3\n", 'query\nw1\n""\nw2\nw3\n\n'])
def test_embed_keeps_the_place_of_an_empty_cell_in_one_column(text, tmp_path, text_model):
    succeeds("embed", text_model, path := saved(tmp_path, text), "--out", tmp_path / "vectors")
    assert np.load(tmp_path / "vectors/queries.npy").any(axis=1).tolist() == [True, False, True, True]
    table = mined(tmp_path / "out.csv", "mine", path, "--queries", tmp_path / "vectors/queries.npy")[0]
    assert set(table["anchor_id"]) == set(table["negative_id"]) == {"0", "2", "3"}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("table.xlsx", lambda path: PAIRS.to_excel(path, index=False, startrow=2)),
        ("table.json", lambda path: PAIRS.to_json(path, orient="records", indent=2)),
        ("table.csv", lambda path: PAIRS.to_csv(path, index=False, encoding="cp1252", sep=";")),
        ("table.txt", lambda path: PAIRS.to_csv(path, index=False, encoding="utf-16", sep="\t")),
        ("table.csv", lambda path: PAIRS.assign(role=["user", "admin"], labels=["a b", "c"]).to_csv(path)),
        ("table.csv", lambda path: PAIRS.assign(a=7, b=8).to_csv(path, header=[*PAIRS, "note", "note"])),
    ],
)
def test_ordinary_files_are_read(name, write, tmp_path):
    write(tmp_path / name)
    assert load(tmp_path / name).manifest.table[list(PAIRS)].equals(PAIRS)


def test_long_is_a_longitude_only_beside_lat(tmp_path):
    assert load(saved(tmp_path, "query,lat,long\na,40,-100\n")).manifest.places.known.all()
    assert load(saved(tmp_path, "query,long\na,yes\n")).manifest.places is None


def test_a_list_item_is_written_as_it_is_but_a_formula_is_not(tmp_path, text_model):
    run = ["mine", tmp_path / "table.csv", "--model", text_model, "--format", "triplet"]
    saved(tmp_path, "query,reference\nw1,- w2 (w3)\nw4,-5 degrees\n")
    assert set(mined(tmp_path / "out.csv", *run)[0]["negative"]) == {"- w2 (w3)", "-5 degrees"}
    for formula in ("- SUM(A1)", "- cmd|' /C calc'!A0", "=1+1"):
        saved(tmp_path, f"query,reference\nw1,{formula}\nw4,w5\n")
        assert "formula" in refuses(*run, "--out", tmp_path / "other.csv")


def test_a_small_file_of_too_many_rows_is_refused_before_it_is_loaded(tmp_path):
    with gzip.open(tmp_path / "table.csv.gz", "wb", compresslevel=1) as file:
        file.write(b"query\n" + b"a\n" * 105_000_000)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(InputError, match="past the limit"):
        read_table(tmp_path / "table.csv.gz", ["query"])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000  # kB
