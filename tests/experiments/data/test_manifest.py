"""Tables as people save them, and the splits."""

import gzip

import numpy as np
import pandas as pd
import pytest

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data import splits
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.inputs import Texts
from hardneg.experiments.data.manifest import Manifest
from hardneg.miners import NEGATIVE, POSITIVE, InputError

CLEAN = 'id,query,lat,lon,split\n007,"a, b",1.5,2.25,train\nNA,é,-3,4,val\n1e5,c,,,test\n'
JSON_LINES = (
    '{"id":"007","query":"a, b","lat":1.5,"lon":2.25,"split":"train"}\n\n'
    '{"ID":"NA","query":"é","lat":-3,"lon":4,"split":"val"}\n{"id":1e5,"query":"c","lat":null,"split":"test"}\n'
)
SAVED = {
    "semicolons.csv": "id;query;lat;lon;split\n007;a, b;1,5;2,25;train\nNA;é;-3;4;val\n1e5;c;;;test\n",
    "tabs.tsv": "id\tquery\tlat\tlon\tsplit\n007\ta, b\t1.5\t2.25\ttrain\nNA\té\t-3\t4\tval\n1e5\tc\t\t\ttest",
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "case.CSV": CLEAN.replace("id,query,lat,lon", "ID, Query ,Latitude,LON").replace(",val", ", Dev "),
    "title.csv": "Our places, 2026\n\n" + CLEAN,
    "blanks.csv": CLEAN.replace("\n", ",,\n,,,,\n\n"),
    "lines.jsonl": JSON_LINES,
}


def load(path, **settings):
    return Dataset.load(DataSettings(manifest=str(path), **settings), Texts())


def written(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.parametrize("name", [*SAVED, "zipped.csv.gz", "table.parquet"])
def test_every_dialect_reads_as_the_clean_table(name, tmp_path):
    clean = load(written(tmp_path, CLEAN))
    if name.endswith("parquet"):
        clean.manifest.table.assign(lat=[1.5, -3, None], lon=[2.25, 4, None]).to_parquet(tmp_path / name)
    else:
        written(tmp_path, SAVED.get(name) or gzip.compress(CLEAN.encode()), name)
    data = load(tmp_path / name)
    assert data.manifest.column("id").tolist() == ["007", "NA", "1e5"]
    assert data.manifest.column("query").tolist() == ["a, b", "é", "c"]
    assert data.digest(Texts()) == clean.digest(Texts())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,query\n", "has no rows"),
        ("question,answer\na,b\n", "--column query=question"),
        ("id,qeury\n1,a\n", "no column 'query'. Did you mean 'qeury'"),
        ("query,Query\na,b\n", "two columns named 'query'"),
        ("id,query\n1,a, b\n", "line 2: 3 cells under 2 names"),
        ('id,query\n1,"a\n2,b\n', "stray quotation mark"),
        ("id,query\n1,a\n1,b\n", "row '1': two rows have this id"),
        ("id,query\n1,a\n,b\n", "row 2 under the header has no id"),
        ("id,query,reference\nx,a,\n", "row 'x': reference is empty"),
        ("id,query,split\nx,a,trian\n", "row 'x': split must be one of train, test, val, not 'trian'"),
        ("id,query,lat,lon\nx,a,91,0\n", "row 'x': lat must lie between"),
        ("id,query,lat,lon\nx,a,1°,0\n", "lat must be a plain number"),
        ("id,query,lat,lon\nx,a,1,\n", "give both lat and lon"),
        ("id,query,lat\nx,a,1\n", "no column 'lon'"),
        ("query;easting;northing\na;620,084;5\n", "decimals or thousands"),
        (b"query\na\0\xff\xfe\x81\n", "not text in UTF-8"),
        ("query\nMüller\n".encode() + b"caf\xe9\n", "mixes UTF-8"),
        ("query\nit’s\n".encode() + b"caf\xe9\n", "mixes UTF-8"),
        ("Query\n\nquestion,answer\na,b\n", "either row 1 or row 3"),
        ("question,answer,topic\n\ntext,image,document\n\na,b,c\n\n", "either row 1 or row 3"),
        ("query,role\na,galery\n", "role must be one of"),
        ("query,Labels\na,b\n", "Add --column label=labels"),
        ("query\ntable.csv\n", "names files"),
        ("query,label,split\na,cat,train\nb,cat,val\n", "row '0' in train and row '1' in val share the label 'cat'"),
        ("query,lat,lon,split\na,1,2,train\nb,1,2,test\n", "share a place"),
    ],
)
def test_bad_tables_name_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(written(tmp_path, text))


def test_cp1252_that_is_partly_utf8_by_chance_is_read(tmp_path):
    queries = ["“CAFÉ”", "„Gruß“ aus Köln"]
    path = written(tmp_path, "\n".join(["query", *queries]).encode("cp1252"))
    assert load(path).manifest.column("query").tolist() == queries


@pytest.mark.parametrize(
    ("text", "queries"),
    [
        ("query,reference,topic\n\nquestion,answer,text\n\nw5,w6,c\n\nw7,w8,c", ["question", "w5", "w7"]),
        ("query,reference,topic\r\r\nimage,document,text\r\r\nw1,w2,a\r\r\n", ["image", "w1"]),
        ("query\n\nw1, text\nw2, w3\nw4, w5", ["w1, text", "w2, w3", "w4, w5"]),
        ("Text\n\nquery,topic\n\nw1,a\n\nw2,b\n\n", ["w1", "w2"]),
    ],
)
def test_a_blank_line_does_not_make_the_header_a_title(text, queries, tmp_path):
    assert load(written(tmp_path, text)).manifest.column("query").tolist() == queries


def test_columns_can_be_mapped_and_swapped(tmp_path):
    data = load(written(tmp_path, "Question,query\na,b\n"), columns={"query": "question", "reference": "query"})
    assert data.manifest.table[["query", "reference"]].to_numpy().tolist() == [["a", "b"]]


def test_quotation_marks_in_tsv_are_text_unless_they_enclose_a_cell(tmp_path):
    text = 'query\treference\n"Jaws" is by whom\t"a\nb\t5"\n"c ""d"""\te\n'
    table = load(written(tmp_path, text, "table.tsv")).manifest.table
    assert table[["query", "reference"]].to_numpy().tolist() == [
        ['"Jaws" is by whom', '"a'],
        ["b", '5"'],
        ['c "d"', "e"],
    ]


def test_text_that_differs_in_case_or_spaces_is_one_content(tmp_path):
    data = load(written(tmp_path, "query,reference\na,The  Answer\nb,the answer \nc,other\n"))
    assert data.relations().between(0, [1, 2]).tolist() == [POSITIVE, NEGATIVE]


def test_what_counts_as_a_leak(tmp_path):
    path = written(tmp_path, "query,label,who,split,role\na,cat,x,train,\nb,cat,y,test,gallery\nc,dog,x,test,\n")
    assert len(load(path)) == len(load(path, holdout="none")) == 3
    with pytest.raises(InputError, match="share the who 'x'"):
        load(path, holdout="Who")
    path = written(tmp_path, "query,easting,northing,site,split\na,0,0,A,train\nb,0,9,A,val\nc,0,0,B,test\n")
    assert len(load(path, positive_within=8)) == 3
    with pytest.raises(InputError, match="within 9 m"):
        load(path, positive_within=9)


@pytest.mark.parametrize("unit", ["label", "place", "none"])
def test_missing_splits_are_made_without_leaks(unit):
    rng = np.random.default_rng(0)
    columns = {"label": rng.integers(100, size=2000), "easting": rng.random(2000), "northing": rng.random(2000)}
    manifest = Manifest.checked("table", pd.DataFrame(columns).astype(str))
    settings = DataSettings(holdout=unit, positive_within=0.01)
    alike = np.arange(2000) // 2
    made = splits.with_splits(manifest, settings, alike)
    splits.refuse_leaks(made, settings)
    split = made.column("split")
    shares = made.table["split"].value_counts(normalize=True)
    assert shares["val"] == pytest.approx(0.1, abs=0.02) and shares["test"] == pytest.approx(0.1, abs=0.02)
    assert ("unused" in shares) == (unit == "place") and (unit != "none" or (split[::2] == split[1::2]).all())
    assert (split == splits.with_splits(manifest, settings, alike).column("split")).all()
    reseeded = splits.with_splits(manifest, settings.model_copy(update={"split_seed": 1}), alike)
    assert (split != reseeded.column("split")).any()
