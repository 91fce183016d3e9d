"""VGG-SS and Flickr SoundNet. Clips with boxes are the test set, and any others in the folder are for training."""

import json
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from hardneg.experiments.importers.imported import ImportedData, Row, headerless, pictures, reading
from hardneg.miners import InputError


def vggss(folder: Path) -> ImportedData:
    with reading(folder / "vggss.json") as path:
        clips = json.loads(path.read_bytes())
        tested = {clip["file"]: {"boxes": json.dumps(clip["bbox"]), "class": clip["class"]} for clip in clips}
    return _clips(folder, tested, {}, video_of=lambda name: name.rpartition("_")[0] or name)


def flickr(folder: Path) -> ImportedData:
    """If there is a list such as `flickr_test.csv`, only its clips are tested, and none with boxes is trained on."""
    annotated = {}
    for path in sorted(folder.rglob("[!.]*.xml")):
        with reading(path):
            boxes = [
                [float(edge.text or "") / 256 for edge in box[1:5]] for box in ElementTree.parse(path).iter("bbox")
            ]
        annotated[path.stem] = {"boxes": json.dumps(boxes)}
    if not annotated:
        raise InputError(f"{folder} has no .xml files of boxes.")
    listed = set()
    for path in folder.glob("*test*.csv"):
        with reading(path):
            listed |= {Path(row[0]).stem for row in headerless(path)}
    imported = _clips(folder, annotated, {"evaluator.consensus": 2}, video_of=lambda name: name)
    imported.rows = [row for row in imported.rows if not listed or (row["id"] in listed) == (row["split"] == "test")]
    imported.missing += [folder / f"Annotations/{name}.xml" for name in sorted(listed - set(annotated))]
    return imported


def _clips(folder: Path, tested: dict[str, Row], settings: Row, video_of: Callable[[str], str]) -> ImportedData:
    """A clip from a test clip's video is not trained on."""
    imported, held_out = ImportedData("lvs", {"data.holdout": "video"} | settings), set(map(video_of, tested))
    others = [frame.stem for frame in pictures(folder / "frames") if video_of(frame.stem) not in held_out]
    for name in (*others, *tested):
        views = {"query": folder / f"frames/{name}.jpg", "reference": folder / f"audio/{name}.wav"}
        split = "test" if name in tested else "train"
        imported.add(id=name, **views, video=video_of(name), split=split, **tested.get(name, {}))
    return imported
