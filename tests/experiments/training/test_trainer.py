"""`hardneg train` without Ray, with a real MLflow store."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from hardneg.experiments.data import views
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.runs import checkpoints
from hardneg.miners import Approximate, Embeddings, Epoch, Graph, Relations
from tests.samples import WORDS, assert_same_run, command, edited, invoke, refuses, result_of, succeeds, tracked

ALONE = ("--workers", 0)


def test_a_run_learns_and_leaves_its_files(finished):
    result = result_of(finished)
    assert result["test"]["recall_at_1"] >= 0.2 and set(result["slices"]["test"]["kind"]) == {"a", "b"}
    assert "objective.log_scale" in load_file(finished / "weights.safetensors")
    assert [path.name for path in sorted(finished.glob("checkpoints/epoch*"))] == [
        "epoch-0003.safetensors",
        "epoch-0004.safetensors",
    ]
    report = (finished / "report.html").read_text()
    assert "Epoch 1: gps" in report and "Epoch 4: dss" in report and report.count("data:image/png") > 100
    assert "http" not in report.replace("http-equiv", "") and "<script" not in report


def test_mlflow_has_the_parameters_curves_and_files(finished):
    client, run = tracked(finished)
    result, params = result_of(finished), run.data.params
    assert (run.info.status, params["planner.warmup"], params["data.hash"]) == ("FINISHED", "gps", result["data_hash"])
    curves = ["train/loss", "train/hardness", "val/recall_at_1", "seconds/training", "seconds/packing"]
    for name in curves:
        assert [point.step for point in client.get_metric_history(run.info.run_id, name)] == [1, 2, 3, 4]
    for name in ("seconds/embedding", "seconds/search"):
        assert [point.value > 0 for point in client.get_metric_history(run.info.run_id, name)] == [0, 1, 0, 1]
    assert run.data.metrics["test/recall_at_1"] == result["test"]["recall_at_1"]
    assert {file.path for file in client.list_artifacts(run.info.run_id)} >= {"report.html", "weights.safetensors"}


@pytest.mark.parametrize("after", [0, 2, 4])
def test_a_stopped_run_resumes_to_the_same_end(after, pictures, finished, tmp_path, monkeypatch):
    """After epoch 2, the resume needs the lists that older weights found."""
    save, arguments = checkpoints.save, ("train", pictures, "--out", tmp_path, *ALONE)

    def save_and_stop(run, checkpoint):
        if after:
            save(run, checkpoint)
        if checkpoint.state.epoch >= after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", save_and_stop)
        assert invoke(*arguments).exit_code == 130
    assert tracked(tmp_path)[1].info.status == "KILLED"
    assert ("R@1" in succeeds("evaluate", tmp_path)) if after else ("not finished" in refuses("evaluate", tmp_path))
    assert (f"Resuming after epoch {after}" in succeeds(*arguments)) == bool(after)
    assert_same_run(tmp_path, finished)
    client, run = tracked(tmp_path)
    assert [point.step for point in client.get_metric_history(run.info.run_id, "train/loss")] == [1, 2, 3, 4]


def test_a_finished_run_says_so_and_refuses_another_recipe_or_data(pictures, finished, tmp_path):
    def again(*overrides):
        return "train", pictures, *overrides, "--out", finished, *ALONE

    before = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    moved = edited(pictures, tmp_path, lambda table: None)
    assert "already finished" in succeeds(*again(moved, "hardware.loader_workers=1"))
    assert "already finished" in succeeds("train", finished / "recipe.yaml", "--out", finished)
    assert "seed=0, but this asks for seed=1" in refuses(*again("seed=1"))
    assert "planner.use=dss, but" in refuses(*again("planner=random"))
    assert "name=pictures" in refuses("train", "earth", "--out", finished)
    assert "other data" in refuses(*again(edited(pictures, tmp_path, lambda table: table[1:])))
    assert before == {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}


def test_loader_workers_files_on_disk_and_a_uri_change_nothing(pictures, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "KEEP_BYTES", 0)
    succeeds("train", pictures, "hardware.loader_workers=1", "--out", tmp_path.as_uri(), *ALONE)
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(precision, pictures, tmp_path):
    overrides = f"hardware.precision={precision}", "optimizer.clip_value=100", "epochs=6"
    succeeds("train", pictures, *overrides, "--out", tmp_path, *ALONE)
    assert result_of(tmp_path)["test"]["recall_at_1"] >= 0.2


def test_sample4geo_runs_on_a_timm_model(pictures, tmp_path):
    small = "encoder.name=test_convnext", "encoder.pretrained=false", "inputs.size=32", "inputs.query_size=[32, 64]"
    data = f"data.manifest={pictures.parent / 'pairs.csv'}", "epochs=2", "batch_size=16", "planner.switch_epoch=2"
    output = succeeds("train", "sample4geo", *small, *data, "--out", tmp_path, *ALONE)
    assert "1/2  gps" in output and "2/2  dss" in output


def test_text_pairs_train_and_stay_text_in_the_report(text_model, tmp_path):
    rng = np.random.default_rng(0)
    questions = ["<script> " + " ".join(rng.choice(WORDS, 3)) for _ in range(200)]
    table = pd.DataFrame({"Question": questions, "answer": [f"{text} w0" for text in questions]})
    table.to_csv(tmp_path / "text.csv", index=False)
    columns = "--column", "query=Question", "--column", "reference=answer"
    settings = f"data.manifest={tmp_path / 'text.csv'}", f"encoder.name={text_model}", "batch_size=16"
    succeeds("train", "text", *settings, *columns, "--out", tmp_path / "run", *ALONE)
    report = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;" in report and "<script>" not in report
    # The manifest has no split column, and naming it again must not score the training rows.
    again = json.loads(succeeds("evaluate", tmp_path / "run", tmp_path / "text.csv", "--json"))
    assert again["test"] == result_of(tmp_path / "run")["test"] and again["queries"]["test"]["scored"] == 20


def test_labelled_pictures_train_with_one_view(pictures, tmp_path):
    def one_view(table):
        both = [table.assign(query=table[side], id=table["id"] + side) for side in ("query", "reference")]
        return pd.concat(both).assign(label=lambda t: t["id"].str[:3]).filter(["id", "query", "label"])

    settings = edited(pictures, tmp_path, one_view), "shared_encoder=true", "planner.warmup=random", "epochs=10"
    succeeds("train", pictures, *settings, "--out", tmp_path / "run", *ALONE)
    assert result_of(tmp_path / "run")["test"]["recall_at_5"] > 0.5


def test_evaluate_and_embed_agree_with_the_run(pictures, finished, tmp_path):
    result, manifest = result_of(finished), pictures.parent / "pairs.csv"
    assert json.loads(succeeds("evaluate", finished, "--json"))["slices"] == result["slices"]
    succeeds("embed", finished, manifest, "--out", tmp_path)
    queries, references = (np.load(tmp_path / name)[100:] for name in ("queries.npy", "references.npy"))
    assert ((queries @ references.T).argmax(1) == np.arange(20)).mean() == result["test"]["recall_at_1"]
    assert json.loads((tmp_path / "embeddings.json").read_text())["ids"][7] == "007"
    assert "--overwrite" in refuses("embed", finished, manifest, "--out", tmp_path)
    succeeds("embed", finished, manifest, "--out", tmp_path, "--overwrite")

    other = edited(pictures, tmp_path, lambda table: table[70:].drop(columns="split")).partition("=")[2]
    output = succeeds("evaluate", finished, other)
    assert "10 rows were trained on, and are not scored" in output and "(40 queries)" in output


def test_embed_takes_a_gallery_alone_and_a_home_relative_folder(pictures, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    gallery = edited(pictures, tmp_path, lambda table: table[["reference"]]).partition("=")[2]
    succeeds("embed", finished, gallery, "--out=~/vectors")
    assert [path.name for path in tmp_path.glob("vectors/*.npy")] == ["references.npy"]


def test_few_labels_never_leave_a_split_with_one_identity(pictures, tmp_path):
    labelled = edited(pictures, tmp_path, lambda table: table.assign(label=np.arange(120) % 10).drop(columns="split"))
    succeeds("train", pictures, labelled, "epochs=1", "--out", tmp_path / "run", *ALONE)
    held_out = pd.read_parquet(tmp_path / "run/splits.parquet").groupby("split")["label"].nunique()
    assert held_out.to_dict() == {"test": 2, "train": 6, "val": 2}


def test_embed_takes_a_hub_models_folder(text_model, tmp_path):
    (tmp_path / "texts.csv").write_text("query,reference,role\nw1,w2,\n,w1,gallery\n")
    succeeds("embed", text_model, tmp_path / "texts.csv", "--out", tmp_path)
    queries, references = np.load(tmp_path / "queries.npy"), np.load(tmp_path / "references.npy")
    np.testing.assert_allclose(queries, [references[1], np.zeros(16)], atol=1e-6)


def set_cell(column, value):
    return lambda table: table.assign(**{column: table[column].mask(table["id"] == "110", value)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["planner.k=16"], "k (16) cannot exceed pool, which is the batch size (15)"),
        (["data.manifest=nowhere.csv"], "nowhere.csv: No such file"),
        (["data.slices=[knid]"], "Did you mean 'kind'"),
        ([set_cell("query", "gone.png")], "row '110': the query file"),
        ([set_cell("reference", __file__)], "row '110': cannot read"),
        ([lambda table: table.assign(label=table["kind"]), "data.labels=identities"], "share the label 'a'"),
        (
            [lambda table: table.assign(label=table["split"]), "data.labels=identities"],
            "none has both a match and a rival",
        ),
        ([lambda table: table.drop(columns=["lat", "lon"])], "GPS batches need positions"),
        ([lambda table: table.drop(columns="reference")], "none has both a match and a rival"),
        (["encoder={use: 'own_encoder:Flat', fail: always}"], "row '000': the embedding of its query holds NaN"),
        (["encoder.use=own_encoder:Flat", "inputs.size=9"], "fails on query inputs of (2, 3, 9, 9)"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(settings, message, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(pictures.parent)
    settings = [edited(pictures, tmp_path, item) if callable(item) else item for item in settings]
    assert message in refuses("train", pictures, *settings, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_nan_in_training_names_the_step_and_the_row(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(pictures.parent)
    message = refuses("train", pictures, "encoder={use: 'own_encoder:Flat', fail: later}", "--out", tmp_path, *ALONE)
    assert "NaN or infinity in step 3 of epoch 1" in message and "row '0" in message
    assert tracked(tmp_path)[1].info.status == "FAILED"


def test_folders_are_not_overwritten_shared_or_misread(pictures, finished, tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    assert "holds recipe.yaml" in refuses("train", pictures, "--out", tmp_path, *ALONE)
    assert "not a run's folder" in refuses("evaluate", tmp_path)
    with Storage(tmp_path / "busy").locked():
        assert "Another command" in refuses("train", pictures, "--out", tmp_path / "busy", *ALONE)
    copy = shutil.copytree(finished, tmp_path / "copy")
    (copy / "weights.safetensors").write_bytes(b"cut")
    assert "is damaged" in refuses("evaluate", copy)
    (copy / "run.json").write_text('{"format": 99}')
    assert "has format 99" in refuses("evaluate", copy)


def test_help_imports_nothing_heavy():
    code = "import sys, hardneg.orchestration.cli; assert not {'torch', 'numpy', 'ray', 'mlflow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_verbose_logs_the_work_to_standard_error(pictures, tmp_path):
    done = command("train", pictures, "epochs=2", "--out", tmp_path, *ALONE, "--verbose")
    assert "Mined new lists for epoch 2" in done.stderr and "Mined new" not in done.stdout


def test_an_approximate_index_reports_the_recall_that_it_has(pictures, tmp_path, monkeypatch):
    """The index is made to miss every other reference."""
    search = Approximate.search

    def half_blind(index, queries, k, *limits):
        found = search(index, queries, 2 * k, *limits)
        return found._replace(scores=found.scores[:, ::2], indices=found.indices[:, ::2])

    rng = np.random.default_rng(0)
    points = rng.normal(size=(2500, 4))
    epoch, table, rows = Epoch(2, 8, Relations(2500, two_views=True)), Embeddings(points, points), np.arange(2500)
    planner = Graph(index="ivf")
    assert planner.measure(epoch, table, rows, planner.search(epoch, table, rows))["recall"] > 0.95
    monkeypatch.setattr(Approximate, "search", half_blind)
    assert planner.measure(epoch, table, rows, planner.search(epoch, table, rows))["recall"] == pytest.approx(0.5, 0.1)
    output = succeeds("train", pictures, "planner={use: graph, index: ivf}", "epochs=2", "--out", tmp_path, *ALONE)
    assert "index recall" in output
