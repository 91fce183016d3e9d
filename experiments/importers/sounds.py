"""Importers of the sound-localisation benchmarks VGG-SS and Flickr SoundNet.

Clips that are annotated with boxes are the test set, and any others in the folder are for training.
"""

import json
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from hardneg.experiments.importers.imported import ImportedData, Row, pictures, read_headerless_csv, reading
from hardneg.miners import InputError

FLICKR_FRAME_SIDE = 256  # the size in pixels at which its boxes were drawn


def vggss(folder: Path) -> ImportedData:
    """Import VGG-SS from `folder`, with frames as queries and their sounds as references.

    Raises:
        InputError: If `vggss.json` or the folder of frames is missing or malformed.
    """
    with reading(folder / "vggss.json") as path:
        clips = json.loads(path.read_bytes())
        annotations = {clip["file"]: {"boxes": json.dumps(clip["bbox"]), "class": clip["class"]} for clip in clips}
    return _import_clips(folder, annotations, video_of=_vggss_video)


def flickr(folder: Path) -> ImportedData:
    """Import Flickr SoundNet from `folder`, with frames as queries and their sounds as references.

    If there is a list such as `flickr_test.csv`, only its clips are tested. No clip with boxes is trained on.

    Raises:
        InputError: If there are no files of boxes, one is malformed, or the folder of frames is missing.
    """
    annotations = {}
    for path in sorted(folder.rglob("[!.]*.xml")):
        annotations[path.stem] = {"boxes": json.dumps(_read_flickr_boxes(path))}
    if not annotations:
        raise InputError(f"{folder} has no .xml files of boxes.")
    listed = set()
    for path in folder.glob("*test*.csv"):
        with reading(path):
            listed |= {Path(row[0]).stem for row in read_headerless_csv(path)}

    imported = _import_clips(folder, annotations, video_of=lambda name: name)
    imported.settings["evaluator.consensus"] = 2
    if listed:
        # This drops annotated clips that are not listed, and listed clips that have no annotation.
        imported.rows = [row for row in imported.rows if (row["id"] in listed) == (row["split"] == "test")]
        imported.missing += [folder / f"Annotations/{name}.xml" for name in sorted(listed - set(annotations))]
    return imported


def _vggss_video(clip: str) -> str:
    """Return the video of a clip, whose name is `VIDEO_START`."""
    video, _, _ = clip.rpartition("_")
    return video or clip


def _read_flickr_boxes(path: Path) -> list[list[float]]:
    """Return the four edges of each box in an XML file, as shares of the frame's side."""
    boxes = []
    with reading(path):
        for box in ElementTree.parse(path).iter("bbox"):
            edges = box[1:5]
            boxes.append([float(edge.text or "") / FLICKR_FRAME_SIDE for edge in edges])
    return boxes


def _import_clips(folder: Path, annotations: dict[str, Row], video_of: Callable[[str], str]) -> ImportedData:
    """Test on the annotated clips, and train on the others, except those from a test clip's video."""
    imported = ImportedData("lvs", {"data.holdout": "video"})
    test_videos = {video_of(name) for name in annotations}
    training = [frame.stem for frame in pictures(folder / "frames") if video_of(frame.stem) not in test_videos]
    for name in (*training, *annotations):
        imported.add(
            id=name,
            query=folder / f"frames/{name}.jpg",
            reference=folder / f"audio/{name}.wav",
            video=video_of(name),
            split="test" if name in annotations else "train",
            **annotations.get(name, {}),
        )
    return imported
