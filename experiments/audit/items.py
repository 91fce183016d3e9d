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

SOUNDS = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aif", ".aiff")
CLOUDS = (".bin", ".npy")
SECONDS, SIDE = 20, 512  # the most that a page holds of a sound, and of a picture


@dataclass(frozen=True)
class Item:
    """What a judge gets. `content` is a text or a file's absolute path, and `row` is the manifest's."""

    id: str
    content: str
    row: dict[str, str]


def described(source: MiningRows, view: View, row: int, has_model: bool) -> dict[str, Any]:
    """An `Item`'s fields, with what a page shows: `text`, or a `uri` that holds the data."""
    manifest = source.data.manifest
    cells = manifest.table.iloc[row].to_dict()
    content, preview = cells.get(view.side, ""), None
    if view.decoded and view.side not in manifest:
        preview = source.inputs.preview(view.items([row], source.inputs)[0], view.side)
    elif content and view.holds_paths:
        content = view.paths[view.index[row]]
        try:
            preview = _file(Path(content), has_model)
        except Exception as error:  # decoders raise every kind
            raise manifest.error(row, f"cannot read {content}: {error}") from error
    item = {"id": cells["id"], "content": content, "row": cells, "is_file": bool(content) and view.holds_paths}
    if preview is None or isinstance(preview.content, str):
        return item | {"text": preview.content if preview else cells.get(view.side, "")}
    return item | {"uri": f"data:{preview.media_type};base64,{base64.b64encode(preview.content).decode()}"}


def _file(path: Path, has_model: bool) -> Preview | None:
    suffix = path.suffix.lower()
    if suffix in SOUNDS:
        soundfile, out = require("soundfile", "audio"), io.BytesIO()
        with soundfile.SoundFile(path) as file:
            samples = file.read(SECONDS * file.samplerate, always_2d=True).mean(axis=1)
            soundfile.write(out, samples, file.samplerate, format="FLAC")
        return Preview(out.getvalue(), "audio/flac")
    if suffix in CLOUDS:
        return Clouds().preview(Clouds().read(str(path), "query"), "query")
    if suffix in Image.registered_extensions():
        return picture(open_rgb(path), (SIDE, SIDE))
    return Preview(path.read_text("utf-8-sig")[:5000]) if has_model and suffix in (".txt", ".md") else None
