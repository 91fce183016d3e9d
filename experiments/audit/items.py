"""The items under review, as a page shows them and as a judge gets them."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from hardneg.experiments.data.clouds import Clouds
from hardneg.experiments.data.images import picture
from hardneg.experiments.data.inputs import Preview
from hardneg.experiments.data.pixels import open_rgb
from hardneg.experiments.data.views import View
from hardneg.experiments.mining.rows import MiningRows
from hardneg.models.extras import require

SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aif", ".aiff")
CLOUD_SUFFIXES = (".bin", ".npy")
TEXT_SUFFIXES = (".txt", ".md")

# The most that a page holds of a sound, of a picture's side, and of a text file.
MOST_SECONDS = 20
MOST_PIXELS = 512
MOST_CHARACTERS = 5000


@dataclass(frozen=True)
class Item:
    """An anchor or a candidate, as a judge gets it.

    Attributes:
        id: Its row's id.
        content: A text, or a file's absolute path.
        row: Its row's cells, by the columns' names.
    """

    id: str
    content: str
    row: dict[str, str]


def describe(rows: MiningRows, view: View, row: int, has_model: bool) -> dict[str, Any]:
    """Return an item as an audit's record stores it.

    Args:
        rows: The rows that were mined.
        view: Their queries or their references.
        row: The item's row.
        has_model: Whether a model read the column. If not, it is only a guess that its cells are paths.

    Returns:
        The fields of an `Item`, `is_file`, and what a page shows: a `text`, or a `uri` that holds the data.

    Raises:
        InputError: If its file cannot be read.
    """
    manifest = rows.data.manifest
    cells = manifest.table.iloc[row].to_dict()
    cell = cells.get(view.side, "")
    is_file = bool(cell) and view.holds_paths
    content = view.paths[view.index[row]] if is_file else cell
    preview = None
    if view.decoded and view.side not in manifest:  # built-in data, which is made in memory
        preview = rows.inputs.preview(view.items([row], rows.inputs)[0], view.side)
    elif is_file:
        try:
            preview = _preview_file(Path(content), has_model)
        except Exception as error:  # decoders raise every kind
            raise manifest.error(row, f"cannot read {content}: {error}") from error

    item = {"id": cells["id"], "content": content, "row": cells, "is_file": is_file}
    if preview is None:
        return item | {"text": cell}
    if isinstance(preview.content, str):
        return item | {"text": preview.content}
    return item | {"uri": f"data:{preview.media_type};base64,{base64.b64encode(preview.content).decode()}"}


def _preview_file(path: Path, has_model: bool) -> Preview | None:
    suffix = path.suffix.lower()
    if suffix in SOUND_SUFFIXES:
        return _preview_sound(path)
    if suffix in CLOUD_SUFFIXES:
        clouds = Clouds()
        return clouds.preview(clouds.read(str(path), "query"), "query")
    if suffix in Image.registered_extensions():
        return picture(open_rgb(path), (MOST_PIXELS, MOST_PIXELS))
    # A text answer such as `requirements.txt` may happen to name a local file, whose content must not reach reviewers.
    if suffix in TEXT_SUFFIXES and has_model:
        return Preview(path.read_text("utf-8-sig")[:MOST_CHARACTERS])
    return None


def _preview_sound(path: Path) -> Preview:
    soundfile = require("soundfile", "audio")
    encoded = io.BytesIO()
    with soundfile.SoundFile(path) as file:
        mono = file.read(MOST_SECONDS * file.samplerate, always_2d=True).mean(axis=1)
        soundfile.write(encoded, mono, file.samplerate, format="FLAC")
    return Preview(encoded.getvalue(), "audio/flac")
