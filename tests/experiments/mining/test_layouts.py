"""Lists in the formats of FlagEmbedding and sentence-transformers are read as they were meant, or refused."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.samples import mined, refuses


def write_lines(folder, *lines):
    path = folder / "in.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def positives_of(path, model, *options):
    run = ["mine", path, "--model", model, "--format", "flag-embedding", *options]
    return {line["query"]: line["pos"] for line in mined(path.with_name("out.jsonl"), *run)[0]}


@pytest.mark.parametrize("kind", [list, np.array])
def test_lists_that_pandas_wrote_to_csv_are_read_as_lists(kind, text_model, tmp_path):
    table = {"query": ["w1", "w2"], "pos": [kind(["w10", "w20's"]), kind(["w11"])], "neg": [kind(["w30"]), kind([])]}
    pd.DataFrame(table).to_csv(tmp_path / "in.csv", index=False)
    assert positives_of(tmp_path / "in.csv", text_model) == {"w1": ["w10", "w20's"], "w2": ["w11"]}


@pytest.mark.parametrize("column", ["pos", "neg"])
@pytest.mark.parametrize("cell", [{"title": "w3", "text": "w4"}, "{'text': 'w4'}", "[{'text': 'w4'}]", "[3, 4]"])
def test_a_document_that_is_no_text_is_refused(cell, column, text_model, tmp_path):
    path = write_lines(tmp_path, {"query": "w1", "pos": ["w2"], "neg": ["w5"]} | {column: cell})
    assert "text" in refuses("mine", path, "--model", text_model, "--out", tmp_path / "out.csv")


def test_whole_scores_of_a_list_are_ambiguous(text_model, tmp_path):
    line = {"query": "w0", "document": ["w1", "w2", "w3"], "scores": [0, 1, 2]}
    path = write_lines(tmp_path, line)
    assert "--labels grades" in refuses("mine", path, "--model", text_model, "--out", tmp_path / "out.csv")
    assert positives_of(path, text_model, "--labels", "grades") == {"w0": ["w2", "w3"]}
    assert positives_of(path, text_model, "--labels", "identities") == {"w0": ["w1"]}

    write_lines(tmp_path, line | {"scores": [0.9, 1.0, 0.2]})
    assert positives_of(path, text_model) == {"w0": ["w1"]}
    as_grades = ["--labels", "grades", "--out", tmp_path / "out.csv"]
    assert "whole number" in refuses("mine", path, "--model", text_model, *as_grades)

    write_lines(tmp_path, line | {"labels": [0, 0, 1]})
    assert positives_of(path, text_model) == {"w0": ["w3"]}
