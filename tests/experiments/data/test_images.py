import numpy as np
import pytest
from PIL import Image

from hardneg.experiments.config.recipe import DataSettings
from hardneg.experiments.data.augment import turn_pair
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.images import Images
from hardneg.experiments.data.inputs import Seeds


def test_grey_deep_transparent_and_turned_pictures_look_as_in_a_viewer(tmp_path):
    grey = np.arange(0, 240, 15, np.uint8).reshape(4, 4)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey])).save(tmp_path / "transparent.png")
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(Images(size=4).read(str(path), "query"), np.dstack([grey] * 3), path.name)


def test_a_turned_satellite_view_and_its_rolled_panorama_agree():
    """The panorama looks north in its middle and runs clockwise. Values mark north, east, south and west."""
    satellite = np.array([[0, 1, 0], [4, 0, 2], [0, 3, 0]])
    panorama, seen = np.array([[3, 4, 4, 1, 1, 2, 2, 3]]), set()
    for seed in range(60):
        rolled, turned = turn_pair([panorama, satellite], "panorama", np.random.default_rng(seed))
        assert rolled[0, [4, 6, 0, 2]].tolist() == turned[[0, 1, 2, 1], [1, 2, 1, 0]].tolist()
        seen.add(turned.tobytes())
    assert len(seen) == 8


@pytest.mark.parametrize("augmentation", ["none", "photo", "panorama", "drone"])
def test_augmentation_depends_on_a_rows_seed_alone(augmentation):
    inputs = Images(size=20, query_size=(12, 40), shift=2, augmentation=augmentation)
    rng = np.random.default_rng(0)
    queries, references = (rng.integers(256, size=(30, *shape, 3), dtype=np.uint8) for shape in ((16, 44), (24, 24)))
    before, seeds = queries.copy(), rng.integers(2**63, size=30)
    whole = inputs.augment(queries, references, Seeds(0, seeds))
    share = inputs.augment(queries[20:], references[20:], Seeds(0, seeds[20:]))
    for side in (0, 1):
        np.testing.assert_array_equal(whole[side][20:], share[side])
    np.testing.assert_array_equal(queries, before)
    assert inputs.collate(whole[0], "query").shape == inputs.collate(queries, "query").shape == (30, 3, 12, 40)
    assert (inputs.collate(whole[0], "query") != inputs.collate(queries, "query")).any()


def test_no_two_splits_of_earth_share_a_pixel():
    table = Dataset.load(DataSettings(manifest="builtin:earth"), Images(size=16, shift=4)).manifest.table
    owners = np.zeros((2700, 5400), np.uint8)
    for lat, lon, split in zip(table["lat"].astype(float), table["lon"].astype(float), table["split"], strict=True):
        y, x, reach = round((90 - lat) * 15), round((lon + 180) * 15), 12 if split == "train" else 8
        owners[y - reach : y + reach, x - reach : x + reach] |= {"train": 1, "val": 2, "test": 4}[split]
    assert set(np.unique(owners)) == {0, 1, 2, 4}
    assert (table["split"] == "test").sum() > 3500
