"""Input past a stated limit is refused, by a message that names the limit."""

import gzip

import numpy as np
import pandas as pd
import pytest

from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.io import limits
from hardneg.experiments.io.tables import read_table
from hardneg.miners import InputError
from tests.samples import refuses, vector_project


@pytest.mark.parametrize("name", ["items.csv", "items.csv.gz", "items.jsonl", "items.parquet"])
@pytest.mark.parametrize(("limit", "value"), [("TABLE_BYTES", 2000), ("ROWS", 999), ("COLUMNS", 1)])
def test_tables(name, limit, value, tmp_path, monkeypatch):
    table, path = pd.DataFrame({"id": range(1000), "label": "a"}), tmp_path / name
    writers = {".parquet": table.to_parquet, ".jsonl": lambda path: table.to_json(path, orient="records", lines=True)}
    writers.get(path.suffix, table.to_csv)(path)
    assert len(read_table(path, ["id"])) == 1000
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match="limit"):
        read_table(path, ["id"])


def test_a_small_file_that_unzips_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_BYTES", 1 << 25)
    (tmp_path / "items.csv.gz").write_bytes(gzip.compress(b"id\n" * (1 << 20)) * 100)
    with pytest.raises(InputError, match="limit"):
        read_table(tmp_path / "items.csv.gz", ["id"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1000000000", "less than or equal to 100000"),
        ("batch_size: 1000000", "less than or equal to 65536"),
        ("inputs: {size: 100000}", "less than or equal to 8192"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "spells out"),
        ("a: &a {b: *a}", "spells out"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("# " + "x" * (1 << 20), "larger than settings may be"),
    ],
    ids=range(7),
)
def test_settings(text, message, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        RecipeRequest.parse(str(tmp_path / "recipe.yaml")).recipe()


def test_mining(tmp_path):
    run = [*vector_project(tmp_path, {"id": [1, 2]}, np.ones((2, limits.WIDTH + 1))), "--out", tmp_path / "out.csv"]
    assert "the limit is 65,536" in refuses(*run)
    assert "at most 10,000" in refuses(*run, "--negatives", 10**9)
    assert "at most 10,000" in refuses("audit", "draw", "any", "--out", tmp_path, "--budget", 10**9)
