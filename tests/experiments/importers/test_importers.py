"""Small trees in the benchmarks' layouts."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from hardneg.experiments.config.request import RecipeRequest
from hardneg.experiments.data import splits
from hardneg.experiments.data.ambiguity import as_recipe_key
from hardneg.experiments.data.manifest_file import read_manifest
from hardneg.experiments.evaluation.retrieval import Retrieval
from hardneg.experiments.importers.point_clouds import TEST_CENTRES
from hardneg.miners import Embeddings
from tests.experiments.evaluation.test_retrieval import dataset
from tests.samples import refuses, result_of, succeeds


def touch(folder, *names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def imported(layout, folder):
    """The recipe and the table. Its files exist, and it does not leak."""
    out = folder / f".{layout}"
    succeeds("import", layout, folder, "--out", out)
    recipe = RecipeRequest.parse(str(out / "recipe.yaml")).recipe()
    manifest = read_manifest(recipe.data, as_recipe_key)
    splits.refuse_leaks(manifest, recipe.data)
    if recipe.inputs["use"] != "text":
        assert all((out / name).is_file() for name in manifest.table.filter(["query", "reference"]).stack() if name)
    return recipe, manifest.table.set_index("id")


def test_cvusa(tmp_path):
    for name, numbers in (("train", (3, 1)), ("val", (2,))):
        lines = [f"bingmap/19/{n:07d}.jpg,streetview/panos/{n:07d}.jpg,annotations/{n:07d}.png" for n in numbers]
        touch(tmp_path, *(path for line in lines for path in line.split(",")[:2]))
        touch(tmp_path, f"splits/{name}-19zl.csv", text="\n".join(lines))
    assert imported("cvusa", tmp_path)[0].planner["warmup"] == "random"
    touch(tmp_path, "split_locations/all.csv", text="".join(f"0,0,4{n},-10{n},x\n" for n in (1, 2, 3)))
    assert "--overwrite" in refuses("import", "cvusa", tmp_path, "--out", tmp_path / ".cvusa")
    (tmp_path / ".cvusa").rename(tmp_path / ".before")
    recipe, table = imported("cvusa", tmp_path)
    assert table.loc["0000003", ["query", "lat", "lon"]].tolist() == ["../streetview/panos/0000003.jpg", "43", "-103"]
    assert recipe.planner["warmup"] == "gps" and table["split"].tolist() == ["train", "train", "test"]


def test_cvact(tmp_path):
    sets = {name: {"ind": [[0]], "rows": rows} for name, rows in (("trainSet", [[1], [3], [4]]), ("valSet", [[2]]))}
    savemat(
        tmp_path / "ACT_data.mat", {"panoIds": ["aa", "bb", "cc", "dd"], "utm": np.arange(8.0).reshape(4, 2)} | sets
    )
    for root, name in (("small", "aa"), ("small", "bb"), ("small", "cc"), ("test", "zz")):
        views = f"streetview/{name}_grdView.jpg", f"satview_polish/{name}_satView_polish.jpg"
        touch(tmp_path / f"ANU_data_{root}", *views)
    table = imported("cvact", tmp_path)[1]
    assert table["split"].to_dict() == {"aa": "train", "cc": "train", "bb": "test"} and table["easting"]["cc"] == "4.0"
    assert imported("cvact-test", tmp_path)[1]["split"].tolist() == ["train", "train", "val", "test"]


def test_university_keeps_its_distractors_and_trains(tmp_path):
    rng, names = np.random.default_rng(0), []
    for building in range(12):
        names += [f"train/satellite/{building:04d}/s.jpg", *(f"train/drone/{building:04d}/{n}.jpeg" for n in range(3))]
    for view in ("drone", "satellite"):
        names += [f"test/query_{view}/01{b}/q.jpg" for b in range(2)] + [
            f"test/gallery_{view}/01{b}/g.jpg" for b in range(3)
        ]
    for name in names:
        touch(tmp_path, name)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(tmp_path / name)
    for layout in ("university-1652-reverse", "university-1652"):
        recipe, table = imported(layout, tmp_path)
        assert table["role"].value_counts().to_dict() == {"both": 36, "gallery": 3, "query": 2} and recipe.epochs == 1
    small = "encoder=small", "inputs.size=8", "batch_size=4", "--workers", 0
    succeeds("train", tmp_path / ".university-1652/recipe.yaml", *small, "--out", tmp_path / "run")
    assert 1 / 6 <= result_of(tmp_path / "run")["test"]["ap"] <= 1


@pytest.mark.parametrize(("labels", "expected"), [("ba", 0.25), ("ab", 1), ("aba", (1 + (2 / 3 + 1 / 2) / 2) / 2)])
def test_average_precision_is_trapezoidal(labels, expected):
    points, roles = np.arange(len(labels) + 1.0)[:, None], ["query"] + ["gallery"] * len(labels)
    data = dataset(query=range(len(points)), label=["a", *labels], role=roles)
    scores = Retrieval(average_precision=True).score(data, "test", lambda _: Embeddings(points, points, "euclidean"))
    assert scores.mean()["ap"] == pytest.approx(expected)


def test_oxford_and_the_in_house_sets(tmp_path):
    def run(folder, centre, *listings):
        lines = [f"140000000000000{at},{centre[0] + away},{centre[1]}" for at, away in enumerate((149, 151))]
        for listing, clouds in listings:
            touch(folder, listing, text="\n".join(["timestamp,northing,easting", *lines]))
            touch(folder / clouds, "1400000000000000.bin", "1400000000000001.bin")

    oxford = [(f"pointcloud_locations_20m{end}.csv", f"pointcloud_20m{end}") for end in ("", "_10overlap")]
    for number in range(45):
        run(tmp_path / f"oxford/2015-01-01-00-00-{number:02d}", TEST_CENTRES["oxford"][0], *oxford)
    for site in ("business", "university"):
        in_house = [(f"pointcloud_centroids_{n}.csv", f"pointcloud_25m_{n}") for n in (10, 25)]
        run(tmp_path / f"inhouse_datasets/{site}_run1", TEST_CENTRES["university"][0], *in_house)
    touch(tmp_path / "oxford", ".DS_Store", "0-notes/a.txt")

    counts = imported("oxford", tmp_path)[1].value_counts(["site", "split", "role"]).to_dict()
    assert counts == {
        ("oxford", "train", "both"): 44,
        **{("oxford", "test", role): 23 for role in ("both", "gallery")},
        **{("university", "test", role): 1 for role in ("both", "gallery")},
        ("business", "test", "both"): 2,
    }
    recipe, table = imported("oxford-refined", tmp_path)
    assert recipe.data.positive_within == 12.5 and (table["split"] == "train").sum() == 45
    assert "2015-01-01-00-00-05/pointcloud_20m/1400000000000001" in table.index
    (tmp_path / "oxford/2015-01-01-00-00-07").rename(tmp_path / "gone")
    assert "has 44 runs" in refuses("import", "oxford", tmp_path)


def test_vggss_trains_on_no_clip_of_a_test_video(tmp_path):
    names = ["-a_b_000010", "-a_b_000020", "c_000010"]
    touch(tmp_path, *(f"frames/{name}.jpg" for name in names), *(f"audio/{name}.wav" for name in names))
    touch(
        tmp_path, "vggss.json", text=json.dumps([{"file": names[0], "class": "elk, bugling", "bbox": [[0, 0, 1, 1]]}])
    )
    recipe, table = imported("vggss", tmp_path)
    assert table["split"].to_dict() == {"c_000010": "train", "-a_b_000010": "test"}
    assert recipe.data.manifest.endswith(".jsonl")  # a spreadsheet would take the id for a formula


def test_flickr(tmp_path):
    touch(tmp_path, *(f"{kind}/{n}.{end}" for n in (1, 2, 3, 4) for kind, end in (("frames", "jpg"), ("audio", "wav"))))
    box = (
        "<person><bbox><type>object</type><xmin>0</xmin><ymin>64</ymin><xmax>128</xmax><ymax>256</ymax></bbox></person>"
    )
    touch(tmp_path, "Annotations/1.xml", "Annotations/2.xml", text=f"<annotation>{box}{box}</annotation>")
    touch(tmp_path, "flickr_test.csv", text="1,0\n4,0\n")
    recipe, table = imported("flickr-soundnet", tmp_path)
    assert table["split"].to_dict() == {"3": "train", "1": "test"} and recipe.evaluator["consensus"] == 2
    assert json.loads(table["boxes"]["1"]) == [[0, 0.25, 0.5, 1]] * 2


def test_avsd(tmp_path):
    rounds = [{"question": "=SUM(A1)?", "answer": 'a "b",\nc'}, {"question": "and?", "answer": "007"}]
    for split in ("train", "val"):
        touch(tmp_path, f"avsd_{split}.json", text=json.dumps({split: {"script": "A man sits.", "data": rounds}}))
    table = imported("avsd", tmp_path)[1]
    assert table.loc["val/1", ["query", "reference", "dialog"]].tolist() == ["=SUM(A1)?", 'a "b",\nc', "val"]
    touch(tmp_path, "test.json", text='{"video": {}}')
    assert "test.json is not as this layout has it" in refuses("import", "avsd", tmp_path)


def test_folders_with_splits(tmp_path):
    touch(
        tmp_path,
        "Train/cat/a.JPG",
        "Train/cat/more/b.png",
        "Train/cat/._a.JPG",
        "Train/cat/x.txt",
        "val/cat/c.jpg",
        "notes/a.jpg",
    )
    recipe, table = imported("folders", tmp_path)
    assert table["split"].tolist() == ["train", "train", "val"] and recipe.data.holdout == "none"


@pytest.mark.parametrize(
    "layout", ["cvusa", "cvact", "university-1652", "oxford", "vggss", "flickr-soundnet", "avsd", "folders", "cvsa"]
)
def test_an_empty_folder_gets_one_message(layout, tmp_path):
    assert ("Did you mean 'cvusa'" if layout == "cvsa" else str(tmp_path)) in refuses("import", layout, tmp_path)
    assert not list(tmp_path.iterdir())
