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


def _pairs_with(folder, header, values, rows_per_query=1, last=""):
    """Twelve pairs whose further cells take `values` in turn."""
    rows = [f"q{row // rows_per_query},r{row},{values[row % len(values)]}\n" for row in range(12)]
    return saved(folder, f"query,reference,{header}\n{''.join(rows)}{last}")


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("score", ["90%", "10%"]),
        ("score", [f"{percent}%" for percent in range(12)]),
        ("isRelevant", ["yes", "no"]),
        ("ismatch", ["x", ""]),
        ("humanRating", ["high", "low"]),
        ("annotation", ["A", "B"]),
        ("quality", ["Perfect", "Bad"]),
        ("relevance_label", ["100", "10"]),
        ("label", ["related", "unrelated"]),
        ("label", ["SUPPORTS", "REFUTES", "NOT ENOUGH INFO"]),
        ("class", ["positive", "negative"]),
        ("note", ["2", "1", "0"]),
    ],
)
def test_grades_are_noticed_by_their_name_or_their_values(column, values, tmp_path):
    path = _pairs_with(tmp_path, f"{column},source", [f"{value},web" for value in values])
    with pytest.raises(InputError, match=f"'{column.lower()}' .* may hold grades"):
        load(path)
    assert len(load(path, labels="identities")) == 12


@pytest.mark.parametrize(("column", "values"), [("label", "10"), ("label", "012345"), ("score", range(12))])
def test_a_stray_cell_does_not_hide_grades(column, values, tmp_path):
    with pytest.raises(InputError, match="may hold grades"):
        load(_pairs_with(tmp_path, column, values, last="q,r,tbd\n"))


@pytest.mark.parametrize("values", [["VRAI", "FAUX"], ["yes", "no"], ["x", ""]])
def test_any_column_that_tells_a_querys_references_apart_may_hold_grades(values, tmp_path):
    with pytest.raises(InputError, match="may hold grades"):
        load(_pairs_with(tmp_path, "avis", values, rows_per_query=2))
    assert len(load(_pairs_with(tmp_path, "avis", values))) == 12


def test_mine_takes_the_grades_from_the_column_that_is_named_like_them(tmp_path, text_model):
    path = saved(tmp_path, "query,reference,fold,relevance\nw1,w2,0,1\nw1,w3,1,0\nw4,w5,0,1\nw4,w6,1,0\n")
    run = ["mine", path, "--model", text_model, "--format", "triplet", "--labels", "grades"]
    assert set(mined(tmp_path / "out.csv", *run)[0]["reference"]) == {"w2", "w5"}


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("season,source,coast", ["summer,web,yes", "winter,book,no"]),
        ("x,y", ["0.5,1.5", "3.5,2.25"]),
        ("match_date", ["20200101", "20200102"]),
        ("target_language", ["en", "de"]),
        ("negative_count", ["0", "3"]),
        ("negative", ["17", "250"]),
        ("pos", ["NOUN", "VERB"]),
        ("role", ["user", "bot"]),
        ("role,role", ["user,admin"]),
    ],
)
def test_ordinary_columns_of_pairs_need_no_setting(header, values, tmp_path, text_model):
    path = _pairs_with(tmp_path, header, values)
    assert set(load(path).manifest.column("role")) == {"both"}
    if header != "negative":  # `mine` reads that as a triplet
        succeeds("mine", path, "--model", text_model, "--out", tmp_path / "out.csv")


@pytest.mark.parametrize("cells", ["user,gallery", "query,admin"])
def test_two_role_columns_are_refused_if_either_is_ours(cells, tmp_path):
    with pytest.raises(InputError, match="two columns named 'role'"):
        load(_pairs_with(tmp_path, "role,role", [cells]))


def test_two_role_columns_of_the_users_own_may_meet_a_corpus(tmp_path, text_model):
    corpus = saved(tmp_path, "text\nw1\n", "corpus.csv")
    path = _pairs_with(tmp_path, "role,role", ["user,admin"])
    succeeds("mine", path, "--model", text_model, "--corpus", corpus, "--out", tmp_path / "out.csv")


def test_two_label_columns_matter_only_where_labels_do(tmp_path, text_model):
    path = _pairs_with(tmp_path, "label,label", ["a,b"])
    succeeds("embed", text_model, path, "--out", tmp_path / "vectors")
    with pytest.raises(InputError, match="two columns named 'label'"):
        load(path)


@pytest.mark.parametrize("name", ["negative_answer", "negative_sentence", "negative_reference", "hard-negative", "pos"])
def test_listed_items_are_refused_under_their_other_names(name, tmp_path):
    with pytest.raises(InputError, match="lists items"):
        load(_pairs_with(tmp_path, name, [f"w{row}" for row in range(12)]))


@pytest.mark.parametrize("cell", ['["w1", "w2"]', "['w1' 'w2']", "{'text': ['w1'], 'start': [1]}", '{"a": null}'])
def test_written_lists_and_objects_are_refused_among_plain_cells(cell, tmp_path):
    with pytest.raises(InputError, match="holds lists or objects"):
        load(as_lines(tmp_path, [{"query": "w0", "reference": text} for text in ("w3", cell, cell)]))


def test_text_in_brackets_is_no_list(tmp_path):
    assert len(load(as_lines(tmp_path, [{"query": text} for text in ("[deleted]", "[1] w1", "{name} w2")]))) == 3


@pytest.mark.parametrize("name", ["body", "content", "contents", "abstract"])
def test_a_title_belongs_to_a_document_by_any_usual_name(name, tmp_path):
    path = saved(tmp_path, f"question,title,{name}\nw1,w2,w3\n")
    assert load(path, columns={"query": name}).manifest.column("query").tolist() == ["w2 w3"]
    with pytest.raises(InputError, match="'title' would be left out"):
        load(path, columns={"query": "question", "reference": name})


@pytest.mark.parametrize(("name", "options"), [("text", ["--column", "reference=text"]), ("reference", [])])
def test_embed_joins_the_titles_of_references_without_queries(name, options, tmp_path, text_model):
    succeeds("embed", text_model, saved(tmp_path, f"title,{name}\nw5,w6\n"), *options, "--out", tmp_path / "titled")
    succeeds("embed", text_model, saved(tmp_path, "reference\nw5 w6\n"), "--out", tmp_path / "joined")
    titled, joined = (np.load(tmp_path / folder / "references.npy") for folder in ("titled", "joined"))
    np.testing.assert_array_equal(titled, joined)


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
    path = saved(tmp_path, text)
    succeeds("embed", text_model, path, "--out", tmp_path / "vectors")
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


def test_declared_grades_are_those_in_the_label_column(tmp_path, text_model):
    rows = "".join(f"w{row},w{row + 10},{row},{row % 2}\n" for row in range(10))
    run = ["mine", saved(tmp_path, "query,reference,label,fold\n" + rows), "--model", text_model, "--labels", "grades"]
    assert set(mined(tmp_path / "out.csv", *run, "--format", "triplet")[0]["query"]) == {f"w{n}" for n in range(1, 10)}
