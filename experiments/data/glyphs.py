"""`glyphs`: letters and digits in the 16 text faces that matplotlib ships. The identity is the code point."""

import unicodedata
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from hardneg.experiments.data.images import Images
from hardneg.experiments.data.splits import deal

FACES = [
    *(
        f"DejaVu{family}{style}"
        for family in ("Sans", "SansMono")
        for style in ("", "-Bold", "-Oblique", "-BoldOblique")
    ),
    *(f"DejaVuSerif{style}" for style in ("", "-Bold", "-Italic", "-BoldItalic")),
    *(f"STIXGeneral{style}" for style in ("", "Bol", "Italic", "BolIta")),
]
FEWEST_FACES = 8
SIDE, POINTS = 32, 22
SCRIPTS = ("latin", "greek", "cyrillic", "armenian", "georgian")
SHARES = {"test": 0.2, "val": 0.1}


def glyphs(inputs: Images) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Some characters are twins: they have identical pixels in some face, as Latin A and Greek Alpha do.

    Twins keep their own labels, so they are real false negatives. They share a `twins` value, and a split.
    """
    from fontTools.ttLib import TTFont
    from scipy.sparse import coo_array, csgraph

    folder = Path(str(find_spec("matplotlib").origin)).parent / "mpl-data/fonts/ttf"  # type: ignore[union-attr]
    paths = {face: folder / f"{face}.ttf" for face in FACES}
    drawable = {face: sorted(filter(_is_letter, TTFont(path, lazy=True).getBestCmap())) for face, path in paths.items()}
    faces = Counter(code for codes in drawable.values() for code in codes)
    rows, pictures = [], []
    for face, codes in drawable.items():
        font = ImageFont.truetype(paths[face], POINTS, layout_engine=ImageFont.Layout.BASIC)
        for code in (code for code in codes if faces[code] >= FEWEST_FACES):
            if (ink := _drawn(chr(code), font)).any():
                script = unicodedata.name(chr(code), "other").split()[0].lower()
                rows.append((f"U+{code:04X} {face}", f"U+{code:04X}", face, script if script in SCRIPTS else "other"))
                pictures.append(ink)

    table, inks = pd.DataFrame(rows, columns=["id", "label", "face", "script"]), np.stack(pictures)
    label, labels = table["label"].factorize(sort=True)
    same = pd.Series(label).groupby([table["face"], [ink.tobytes() for ink in inks]]).transform("first")
    links = coo_array((np.ones(len(label)), (label, same)), shape=(len(labels),) * 2)
    groups = csgraph.connected_components(links, directed=False)[1]
    table["twins"] = groups[label].astype(str)
    table["has_twin"] = np.where(np.bincount(groups)[groups[label]] > 1, "yes", "no")
    table["split"] = deal(groups[label], SHARES, np.random.default_rng(0))
    margin = inputs.shift * SIDE // max(inputs.shape("query"))
    return table, [np.repeat(255 - np.pad(inks, [(0, 0), *[(margin, margin)] * 2])[..., None], 3, axis=3)]


def _is_letter(code: int) -> bool:
    return unicodedata.category(chr(code)) in ("Lu", "Ll", "Lt", "Lo", "Lm", "Nd")


def _drawn(character: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    """On a common baseline, with its ink centred from left to right."""
    image, (left, _, right, _) = Image.new("L", (SIDE, SIDE)), font.getbbox(character, anchor="ls")
    ImageDraw.Draw(image).text(((SIDE - left - right) // 2, 24), character, 255, font, "ls")
    return np.asarray(image)
