"""`hardneg mine`. Most cases are faults that the users of other miners have met."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from hardneg.miners.negatives import miner
from tests.miners.search.test_exact import PATHS, take
from tests.samples import (
    HARDNEG,
    WORDS,
    at_cosines,
    command,
    edited,
    mined,
    negatives_of,
    refuses,
    succeeds,
    vector_project,
)


def one_query(folder, cosines, **columns):
    """Row 0 asks, and the other rows are only candidates."""
    table = {"role": ["both"] + ["gallery"] * (len(cosines) - 1)} | columns
    return vector_project(folder, table, at_cosines(*[1.0] * len(cosines)), at_cosines(*cosines))


@pytest.fixture
def pairs(tmp_path):
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(100, 8)).astype("f4")
    table = {"id": [f"{n:03d}" for n in range(100)], "split": ["train"] * 80 + ["val", "test"] * 10}
    table |= {"query": [f"q{n}" for n in range(100)], "reference": [f"r{n}" for n in range(100)]}
    return vector_project(tmp_path, table, queries, queries + rng.normal(size=(100, 8)).astype("f4"))


@pytest.fixture
def texts(tmp_path, text_model):
    rows = [{"Question": f"{a} {b}", "Answer": f"{b} w0 {a}"} for a, b in zip(WORDS[1:13], WORDS[20:], strict=False)]
    pd.DataFrame(rows).to_csv(tmp_path / "faq.csv", index=False)
    return ["mine", tmp_path / "faq.csv", "--model", text_model, "--margin", "none", "--negatives", 2]


def test_a_filter_sees_the_whole_corpus_and_not_a_shortlist(tmp_path):
    run = one_query(tmp_path, [0.8, *np.linspace(0.81, 0.85, 40), 0.7, 0.6, 0.5])
    assert negatives_of(mined(tmp_path / "out.csv", *run, "--negatives", 1)[0], "0") == ["40"]  # no margin by default
    table, record = mined(tmp_path / "out.csv", *run, "--negatives", 3, "--margin", 0.05)
    assert table.to_numpy().tolist() == [["0", str(41 + n), str(n + 1), f"0.{7 - n}", "0.8"] for n in range(3)]
    assert list(table) == ["anchor_id", "negative_id", "rank", "score", "positive_score"]
    assert record["removed"]["margin"] == 40 and record["median_unfiltered_rank"] == 43 and not record["shortfalls"]


@pytest.mark.parametrize("path", PATHS)
def test_positives_leave_room_for_the_negatives_on_every_backend(path, tmp_path, monkeypatch):
    take(path, monkeypatch)
    run = one_query(tmp_path, [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, *-np.linspace(0, 1, 60)], label=[0, 0, *range(64)])
    assert negatives_of(mined(tmp_path / "out.csv", *run, "--negatives", 3)[0], "0") == ["3", "4", "5"]


def test_too_few_candidates_are_a_shortfall_with_a_reason(tmp_path):
    run = one_query(tmp_path, [0.9, 0.5, 0.4])
    table, record = mined(tmp_path / "out.csv", *run, "--negatives", 10)
    assert negatives_of(table, "0") == ["1", "2"] and record["shortfalls"] == {"too_few_candidates": {"0": 8}}
    table, record = mined(tmp_path / "out.csv", *run, "--margin", 0.9)
    assert table.empty and record["shortfalls"] == {"margin": {"0": 5}}


def test_copies_of_the_positive_are_not_mined_nor_any_content_twice(tmp_path):
    texts = ["The Answer", "the answer", "The  Answer ", "other", "OTHER", "third"]
    run = one_query(tmp_path, [0.9, 0.7, 0.6, 0.5, 0.4, 0.3], query=["q"] + [""] * 5, reference=texts)
    assert negatives_of(mined(tmp_path / "out.csv", *run)[0], "0") == ["3", "5"]


def test_a_relation_between_texts_of_one_kind_is_symmetric(tmp_path):
    table = {"query": ["q", "p", "x", "y"], "reference": ["p", "a", "q", "z"]}
    run = vector_project(tmp_path, table, np.eye(4), np.eye(4))
    assert negatives_of(mined(tmp_path / "out.csv", *run)[0], "1") == ["3"]


def test_an_assignment_beats_greed_and_leaves_unmatched_what_it_must(tmp_path):
    table = {"role": ["query"] * 2 + ["gallery"] * 3}
    scores = [[0.9, 0.8, 0.1], [0.85, 0.2, 0.3]]
    options = ["--method", "assignment", "--metric", "dot", "--negatives", 1]
    run = vector_project(tmp_path, table, [*scores, *np.eye(3)])
    found = mined(tmp_path / "out.csv", *run, *options)[0]
    assert found["negative_id"].tolist() == ["3", "2"] and found["score"].astype(float).sum() == pytest.approx(1.65)
    found, record = mined(tmp_path / "out.csv", *run, *options, "--min-score", 0.84)
    assert len(found) == 1 and record["shortfalls"] == {"one_to_one": {"1": 1}}


def test_radii_and_verdicts_decide_what_is_a_negative(tmp_path):
    run = one_query(tmp_path, [0.9, 0.7, 0.6, 0.5, 0.4], id=list("abcde"), easting=[0, 8, 16, 70, 90], northing=0)
    run += ["--positive-within", 10, "--negative-beyond", 50]
    table, record = mined(tmp_path / "out.csv", *run)
    assert negatives_of(table, "a") == ["d", "e"] and record["removed"]["unknown"] == 1
    (tmp_path / "verdicts.csv").write_text("anchor_id,candidate_id,verdict\na,d,positive\na,c,negative\n")
    table = mined(tmp_path / "out.csv", *run, "--verdicts", tmp_path / "verdicts.csv")[0]
    assert negatives_of(table, "a") == ["c", "e"]


def test_held_out_rows_take_no_part_not_even_through_the_corpus(pairs, tmp_path):
    pd.DataFrame({"_id": ["x", "y"], "text": ["R99", "new"]}).to_csv(tmp_path / "corpus.csv", index=False)
    np.save(tmp_path / "corpus.npy", np.eye(8)[:2])
    corpus = ["--corpus", tmp_path / "corpus.csv", "--corpus-vectors", tmp_path / "corpus.npy"]
    table = mined(tmp_path / "out.csv", *pairs, *corpus, "--negatives", 100, "--margin", "none")[0]
    training = {f"{n:03d}" for n in range(80)}
    assert set(table["anchor_id"]) == training and set(table["negative_id"]) == {*training, "corpus:y"}


def test_a_leak_between_splits_is_refused(tmp_path):
    run = vector_project(
        tmp_path, {"id": list("abc"), "label": list("xyx"), "split": ["train"] * 2 + ["val"]}, np.eye(3)
    )
    assert "row 'a' in train and row 'c' in val" in refuses(*run, "--out", tmp_path / "out.csv")
    assert len(mined(tmp_path / "out.csv", *run, "--holdout", "none")[0]) == 2


def test_a_run_that_has_seen_the_held_out_rows_is_refused(finished, pictures, tmp_path):
    manifest = pictures.parent / "pairs.csv"
    table = mined(tmp_path / "out.csv", "mine", manifest, "--model", finished)[0]
    succeeds("embed", finished, manifest, "--out", tmp_path / "vectors")
    vectors = ["--queries", tmp_path / "vectors/queries.npy", "--references", tmp_path / "vectors/references.npy"]
    assert table.iloc[:, :3].equals(mined(tmp_path / "again.csv", "mine", manifest, *vectors)[0].iloc[:, :3])
    edited(pictures, tmp_path, lambda table: table.assign(split=table["split"].to_numpy()[::-1]))
    for way in (["--model", finished], vectors):
        assert "was trained on this row" in refuses("mine", tmp_path / "edited.csv", *way, "--out", tmp_path / "no.csv")
    edited(pictures, tmp_path, lambda table: table.sample(frac=1, random_state=0))
    assert "another row's vector" in refuses("mine", tmp_path / "edited.csv", *vectors, "--out", tmp_path / "no.csv")


@pytest.mark.parametrize("ids", [True, False])
def test_a_table_without_splits_takes_those_of_the_run(ids, finished, pictures, tmp_path):
    # Without ids the rows are also turned round, so that only their pictures tell which they are.
    dropped = ["split"] if ids else ["split", "id"]
    step = 1 if ids else -1
    edited(pictures, tmp_path, lambda table: table.drop(columns=dropped)[::step])
    manifest = tmp_path / "edited.csv"
    succeeds("embed", finished, manifest, "--out", tmp_path / "vectors")
    vectors = ["--queries", tmp_path / "vectors/queries.npy", "--references", tmp_path / "vectors/references.npy"]
    for number, way in enumerate((["--model", finished], vectors)):
        table, record = mined(tmp_path / f"{number}.csv", "mine", manifest, *way, "--margin", "none")
        used = set(table["anchor_id"].astype(int)) | set(table["negative_id"].astype(int))
        assert used == set(range(80) if ids else range(40, 120)) and record["counts"]["held_out"] == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--column", "query=anchr"], "no column 'anchr'. Choices: id, split, query, reference"),
        (["--method", "seminard"], "Did you mean 'semi-hard'"),
        (["--max-rank", 3, "--negatives", 10], "10 negatives cannot come from the rank window"),
        (["--method", "semi-hard", "--margin", 0.1], "no --margin"),
        (["--band", 0.1], "--method semi-hard"),
        (["--margin", "lots"], "a number or none"),
        (["--format", "labeled-list"], "Write .jsonl or .parquet"),
        (["--metric", "l2"], "Choices: cosine"),
        (["--positive-within", 5], "has no positions"),
        (["--model", "x"], "either --queries"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(options, message, pairs, tmp_path):
    assert message in refuses(*pairs, *options, "--out", tmp_path / "out.csv")
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.ones((99, 8)), "has 99 vectors"),
        (np.ones((100, 9)), "differ in width"),
        (np.ones(100), "one vector of numbers per row"),
        (np.where(np.arange(100)[:, None] == 7, np.nan, np.ones(8)), "row '007'"),
        (np.array([{}] * 100), "not a whole .npy file"),
    ],
)
def test_bad_vectors(vectors, message, pairs, tmp_path):
    np.save(tmp_path / "queries.npy", vectors)
    assert message in refuses(*pairs, "--out", tmp_path / "out.csv")


def test_nothing_is_replaced_unasked(pairs, tmp_path):
    (tmp_path / "out.csv").write_text("mine")
    assert "--overwrite" in refuses(*pairs, "--out", tmp_path / "out.csv")
    assert "one of the inputs" in refuses(*pairs, "--out", tmp_path / "items.csv", "--overwrite")
    assert (tmp_path / "out.csv").read_text() == "mine"


def test_the_record_rebuilds_the_output_after_a_move_and_further_verdicts(pairs, tmp_path, tmp_path_factory):
    verdicts = tmp_path / "verdicts.csv"
    verdicts.write_text("anchor_id,candidate_id,verdict\n000,001,positive\n")
    table, record = mined(tmp_path / "out.csv", *pairs, "--method", "dss", "--seed", 3, "--verdicts", verdicts)
    assert record["order"]["selection"]["seed"] == 3 and set(record["hashes"]) == {"data", "vectors"}
    assert not table.equals(mined(tmp_path / "other.csv", *pairs, "--method", "dss", "--verdicts", verdicts)[0])
    verdicts.write_text(f"anchor_id,candidate_id,verdict\n000,{table['negative_id'][0]},positive\n")
    moved = shutil.move(tmp_path, tmp_path_factory.mktemp("moved") / "here")
    assert "is identical" in succeeds("mine", moved / "out.csv.record.json", "--out", moved / "again.csv")
    assert (moved / "again.csv").read_bytes() == (moved / "out.csv").read_bytes()
    np.save(moved / "queries.npy", np.ones((100, 8)))
    assert "changed after the mining" in refuses("mine", moved / "out.csv.record.json", "--out", moved / "no.csv")


def test_a_job_that_dies_goes_on_from_its_last_block(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(miner, "BLOCK", 20)
    succeeds(*pairs, "--method", "dss", "--out", tmp_path / "unbroken.csv")
    search = miner.NegativeMiner.search
    searched = []

    def dying(miner, block):
        searched.append(block.rows[0])
        return search(miner, block) if len(searched) != 3 else 1 / 0

    monkeypatch.setattr(miner.NegativeMiner, "search", dying)
    with pytest.raises(ZeroDivisionError):
        succeeds(*pairs, "--method", "dss", "--out", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
    output = succeeds(*pairs, "--method", "dss", "--out", tmp_path / "out.csv")
    assert "Resuming after 2 of 4" in output and "searching: 3 of 4" in output and searched == [0, 20, 40, 40, 60]
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "unbroken.csv").read_bytes()
    assert not list(tmp_path.glob("*.unfinished"))


@pytest.mark.slow
def test_a_killed_job_resumes_on_ray_with_the_same_output(tmp_path, cluster):
    run = vector_project(
        tmp_path, {"label": np.arange(60_000) // 2}, np.random.default_rng(0).normal(size=(60_000, 64))
    )
    run += ["--method", "dss", "--out"]
    with subprocess.Popen([*HARDNEG, *run, tmp_path / "out.parquet"], stdout=subprocess.PIPE) as job:
        next(line for line in job.stdout if line.startswith(b"searching: 2 of"))
        job.send_signal(signal.SIGKILL)
    assert "Resuming after" in command(*run, tmp_path / "out.parquet", "--workers", 2, env=cluster).stdout
    succeeds(*run, tmp_path / "unbroken.parquet")
    assert (tmp_path / "out.parquet").read_bytes() == (tmp_path / "unbroken.parquet").read_bytes()


def test_workers_embed_and_search_to_the_same_effect(texts, tmp_path, cluster):
    done = command(*texts, "--out", tmp_path / "ray/out.csv", "--workers", 2, env=cluster)
    assert "2 workers" in done.stdout, done.stderr
    alone = mined(tmp_path / "out.csv", *texts)[0]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "ray/out.csv"), alone.apply(pd.to_numeric), atol=1e-5)


def test_the_cache_misses_when_the_weights_the_prompt_or_the_texts_change(tmp_path, text_model):
    model = shutil.copytree(text_model, tmp_path / "model")

    def chunks(first, second, *options):
        (tmp_path / "items.csv").write_text(f"query\n{first}\n{second}\n")
        mined(tmp_path / "out.csv", "mine", tmp_path / "items.csv", "--model", model, *options)
        return len(list((tmp_path / "hardneg-cache").iterdir()))

    assert chunks("ab", "c") == 1
    assert chunks("ab", "c") == 1
    assert chunks("a", "bc") == 2
    assert chunks("ab", "c", "--query-prompt", "w1 ") == 3
    weights = {name: value + 0.01 for name, value in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert chunks("ab", "c") == 4


FORMATS = {
    "triplet": (["negative"], ["negative", "scores"], 24),
    "n-tuple": (["negative_1", "negative_2"], ["negative_1", "negative_2", "scores"], 12),
    "labeled-pair": (["label"], ["score"], 36),
    "labeled-list": (["labels"], ["scores"], 12),
}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_of_sentence_transformers_is_written_and_read_back(name, suffix, texts, tmp_path):
    def read(path):
        return pd.read_json(path, lines=True) if suffix == ".jsonl" else pd.read_parquet(path)

    out = tmp_path / f"out{suffix}"
    scored = tmp_path / f"scored{suffix}"
    succeeds(*texts, "--format", name, "--out", out)
    succeeds(*texts, "--format", name, "--scores", "--out", scored)
    plain, with_scores, rows = FORMATS[name]
    assert [list(read(path)) for path in (out, scored)] == [["Question", "Answer", *c] for c in (plain, with_scores)]
    assert len(read(out)) == rows
    succeeds("mine", out, *texts[2:], "--format", name, "--out", tmp_path / f"again{suffix}")
    pd.testing.assert_frame_equal(read(tmp_path / f"again{suffix}"), read(out))
    if name == "labeled-pair":
        assert "cannot be told" in refuses("mine", scored, *texts[2:], "--out", tmp_path / "no.csv")


def test_flag_embedding_takes_text_for_a_list_and_rewrites_stale_scores(tmp_path, text_model):
    lines = [
        {"query": "w1", "pos": "abc", "neg": ["w9 w8"], "neg_scores": [7.0], "pos_scores": [9.0], "prompt": "find"},
        {"query": "w2", "pos": ["w2 w3", "w2 w4"], "neg": [], "neg_scores": [], "prompt": ""},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run = ["mine", tmp_path / "in.jsonl", "--model", text_model, "--format", "flag-embedding"]
    first, second = mined(tmp_path / "out.jsonl", *run, "--margin", "none")[0]
    assert (first["pos"], set(first["neg"]), first["prompt"]) == (["abc"], {"w9 w8", "w2 w3", "w2 w4"}, "find")
    assert (second["pos"], set(second["neg"])) == (["w2 w3", "w2 w4"], {"abc", "w9 w8"})
    for line in (first, second):
        assert [len(line[f"{key}_scores"]) for key in ("pos", "neg")] == [len(line["pos"]), len(line["neg"])]
        assert max(line["neg_scores"] + line["pos_scores"]) <= 1
    assert mined(tmp_path / "out.jsonl", *run, "--max-score", -1)[0] == []  # an empty neg breaks its trainer


def test_text_never_becomes_a_formula(tmp_path):
    table = {"id": ["=1+1", "007", "NA"], "query": ["=SUM(A1)", "b, c", "d"], "label": [1, 1, 2]}
    run = [*vector_project(tmp_path, table, np.eye(3)), "--margin", "none"]
    assert negatives_of(mined(tmp_path / "out.csv", *run)[0], "NA") == ["'=1+1", "007"]
    assert "as a formula" in refuses(*run, "--format", "triplet", "--out", tmp_path / "no.csv")
    lines = mined(tmp_path / "out.jsonl", *run, "--format", "triplet")[0]
    assert lines[0] == {"query": "=SUM(A1)", "reference": "b, c", "negative": "d"}


@pytest.mark.parametrize("index", ["ivf", "hnsw"])
def test_an_approximate_index_reports_its_recall(index, tmp_path):
    points = torch.randn(3000, 6, generator=torch.manual_seed(0))
    run = vector_project(tmp_path, {"id": range(3000)}, points)
    table, record = mined(tmp_path / "out.csv", *run, "--index", index)
    exact = mined(tmp_path / "exact.csv", *run)[0]
    recall = len(table.merge(exact, on=["anchor_id", "negative_id"])) / len(exact)
    assert recall > 0.9 and record["recall"] == pytest.approx(recall, abs=0.03)


@pytest.mark.parametrize(
    "text",
    [
        "id,question,answer\na,w1,w2\nb,w1,w3\nc,w4,w5",
        "qid,Question,source,Answer,negative\n1,w1,wiki,w2,w5\n2,w1,wiki,w3,w5\n3,w4,wiki,w5,w2",
        "query,reference,label,split\nw1,w2,1,train\nw1,w3,1,train\nw1,w5,0,train\nw4,w5,1,train",
        "query,positive,negative,split\nw1,w2,,train\nw1,w3,,train\nw4,w5,,train\nw6,w7,w8,test",
    ],
)
def test_other_columns_change_neither_the_positives_nor_the_negatives(text, text_model, tmp_path):
    (tmp_path / "in.csv").write_text(text)
    run = ["mine", tmp_path / "in.csv", "--model", text_model, "--margin", "none", "--format", "triplet"]
    triplets = {" ".join(line.values()) for line in mined(tmp_path / "out.jsonl", *run)[0]}
    assert triplets == {"w1 w2 w5", "w1 w3 w5", "w4 w5 w2", "w4 w5 w3"}


def test_a_verdict_follows_the_querys_copies_and_a_corpus_item_that_moves(text_model, tmp_path):
    (tmp_path / "in.csv").write_text("id,query,reference\na,w1,w2\nb,w1,w3\n")
    corpus = tmp_path / "corpus.csv"
    corpus.write_text("text\nw10\n")
    run = ["mine", tmp_path / "in.csv", "--model", text_model, "--margin", "none", "--corpus", corpus]
    (found,) = negatives_of(mined(tmp_path / "out.csv", *run)[0], "a")
    lines = f"anchor_id,candidate_id,verdict,audit\na,{found},positive,x\ndeleted,a,positive,x\n"
    (tmp_path / "verdicts.csv").write_text(lines)
    corpus.write_text("text\nw9\nw10\n")
    lines = mined(tmp_path / "out.jsonl", *run, "--verdicts", tmp_path / "verdicts.csv", "--format", "triplet")[0]
    assert [line["negative"] for line in lines] == ["w9", "w9"]
