"""The built-in data set `glyphs`: letters and digits in the 16 text faces that matplotlib ships."""

import logging
import unicodedata
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from hardneg.experiments.data.images import Images
from hardneg.experiments.data.splits import deal

logger = logging.getLogger(__name__)

FACES = [
    *(f"DejaVuSans{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSansMono{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSerif{style}" for style in ("", "-Bold", "-Italic", "-BoldItalic")),
    *(f"STIXGeneral{style}" for style in ("", "Bol", "Italic", "BolIta")),
]
FEWEST_FACES = 8  # a character that fewer faces have is left out
LETTERS_AND_DIGITS = ("Lu", "Ll", "Lt", "Lo", "Lm", "Nd")  # Unicode's categories
SCRIPTS = ("latin", "greek", "cyrillic", "armenian", "georgian")
SPLIT_SHARES = {"test": 0.2, "val": 0.1}

SIDE = 32  # of a picture, in pixels
FONT_SIZE = 22
BASELINE = 24  # pixels from the top
LEFT_BASELINE = "ls"  # Pillow's name for the point by which text is placed


def glyphs(inputs: Images) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Draw each character in each face that has it. A picture's label is its character's code point.

    Some characters are twins: they have identical pixels in some face, as Latin A and Greek Alpha do. Twins keep their
    own labels, so they are real false negatives. They share a value in the column `twins`, and a split.

    Args:
        inputs: Their size and `shift` decide the white margin around each picture.

    Returns:
        A manifest's table of N rows, with the columns `id`, `label`, `face`, `script`, `twins`, `has_twin` and `split`.
        Then a list with the one view's pictures, black on white, as [N, side, side, 3] bytes that include the margin.
    """
    logger.info("Drawing the built-in glyphs in %d faces", len(FACES))
    table, inks = _draw_all()
    label_of_row, labels = table["label"].factorize(sort=True)
    group_of_label = _twin_groups(table["face"], inks, label_of_row, len(labels))
    group_of_row = group_of_label[label_of_row]
    table["twins"] = group_of_row.astype(str)
    table["has_twin"] = np.where(np.bincount(group_of_label)[group_of_row] > 1, "yes", "no")
    table["split"] = deal(group_of_row, SPLIT_SHARES, np.random.default_rng(0))

    margin = inputs.shift * SIDE // max(inputs.shape("query"))
    grey = 255 - np.pad(inks, [(0, 0), (margin, margin), (margin, margin)])
    return table, [np.repeat(grey[..., None], 3, axis=3)]


def _draw_all() -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table of the glyphs that are not blank, and their [N, SIDE, SIDE] pictures, white on black."""
    folder = Path(str(find_spec("matplotlib").origin)).parent / "mpl-data/fonts/ttf"  # type: ignore[union-attr]
    paths = {face: folder / f"{face}.ttf" for face in FACES}
    code_points = {face: _code_points(path) for face, path in paths.items()}
    face_counts = Counter(code_point for face in FACES for code_point in code_points[face])
    rows = []
    inks = []
    for face in FACES:
        font = ImageFont.truetype(paths[face], FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
        for code_point in code_points[face]:
            if face_counts[code_point] < FEWEST_FACES:
                continue
            character = chr(code_point)
            ink = _draw(character, font)
            if ink.any():
                label = f"U+{code_point:04X}"
                rows.append((f"{label} {face}", label, face, _script(character)))
                inks.append(ink)
    return pd.DataFrame(rows, columns=["id", "label", "face", "script"]), np.stack(inks)


def _twin_groups(faces: pd.Series, inks: np.ndarray, label_of_row: np.ndarray, label_count: int) -> np.ndarray:
    """Return a group's number for each label. Twins, and twins of twins, are in one group."""
    from scipy.sparse import coo_array, csgraph

    pixels = [ink.tobytes() for ink in inks]
    first_identical_label = pd.Series(label_of_row).groupby([faces, pixels]).transform("first")
    edges = (label_of_row, first_identical_label)
    graph = coo_array((np.ones(len(label_of_row)), edges), shape=(label_count, label_count))
    _, groups = csgraph.connected_components(graph, directed=False)
    return groups


def _code_points(font_path: Path) -> list[int]:
    """Return the letters and digits that a font has, in order."""
    from fontTools.ttLib import TTFont

    available = TTFont(font_path, lazy=True).getBestCmap()
    return sorted(point for point in available if unicodedata.category(chr(point)) in LETTERS_AND_DIGITS)


def _script(character: str) -> str:
    first_word = unicodedata.name(character, "other").split()[0].lower()
    return first_word if first_word in SCRIPTS else "other"


def _draw(character: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    """Draw a character on the common baseline, with its ink centred from left to right."""
    image = Image.new("L", (SIDE, SIDE))
    left, _, right, _ = font.getbbox(character, anchor=LEFT_BASELINE)
    origin = ((SIDE - left - right) // 2, BASELINE)
    ImageDraw.Draw(image).text(origin, character, fill=255, font=font, anchor=LEFT_BASELINE)
    return np.asarray(image)
