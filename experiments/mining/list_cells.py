"""Reads the cells that hold a list: of documents, or of their labels or scores."""

import ast
import json
import re
from typing import Any

import numpy as np
import pandas as pd

from hardneg.experiments.data import ambiguity
from hardneg.miners import InputError

QUOTED_CHARACTERS = 60  # of a bad cell, in a message
PYTHON_TEXT = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|None"""
PYTHON_LIST = re.compile(rf"\[\s*+(?:(?:{PYTHON_TEXT})\s*+,?\s*+)*+\]")  # numpy writes it without commas
LIST_ENTRY = re.compile(r"""[^\[\],"\s]+""")


def read_texts(cell: str, table_name: str, checks_input: bool) -> list[str]:
    """Return the texts in a cell. It is a list as JSON, Python or numpy writes it, or else it is one text.

    Args:
        cell: The cell.
        table_name: For messages.
        checks_input: Without it, only JSON's lists are read and only lists of objects are refused, as records of
            format 1 need.

    Raises:
        InputError: If the cell is an object, or a list of anything but texts.
    """
    parsed = _parse(cell, checks_input)
    if isinstance(parsed, dict) and checks_input:
        raise InputError(f"{table_name}: a document must be a text, not the object {cell[:QUOTED_CHARACTERS]}.")
    if isinstance(parsed, list):
        if all(isinstance(item, str | None) for item in parsed):
            return [(item or "").strip() for item in parsed]
        if checks_input or any(isinstance(item, dict | list) for item in parsed):
            raise InputError(f"{table_name}: a list of documents must hold texts, not {cell[:QUOTED_CHARACTERS]}.")
    return [cell] if cell else []


def matches_by_label(cell: str, count: int, column: str, table_name: str) -> list[bool]:
    """Return which documents match, from a 1 or a 0 for each.

    Args:
        cell: One label, or a list of them.
        count: The number of documents.
        column: The cell's column, for messages.
        table_name: For messages.

    Raises:
        InputError: If the cell holds anything else.
    """
    labels = [label.removesuffix(".0") for label in LIST_ENTRY.findall(cell)]
    if len(labels) != count or set(labels) - {"0", "1"}:
        raise InputError(
            f"{table_name}: {column} must hold a 1 or a 0 for each document, not {cell[:QUOTED_CHARACTERS]!r}."
        )
    return [label == "1" for label in labels]


def matches_by_score(cells: pd.Series, counts: list[int], labels: str, table_name: str) -> list[list[bool]]:
    """Return which documents of each row match, in a table that has `scores` for its lists of documents.

    sentence-transformers puts the positive first, and its scores are similarities. Whole numbers could be grades
    instead, and then every document above 0 is a match.

    Args:
        cells: Each row's list of scores.
        counts: Each row's number of documents.
        labels: `grades`; `identities`, for the positive first; or `auto`.
        table_name: For messages.

    Raises:
        InputError: If `labels` is `auto` and the scores could be grades, or it is `grades` and they cannot.
    """
    if labels == "grades":
        return _matches_by_grade(cells, counts, table_name)
    if labels == "auto" and _could_be_grades(cells):
        raise InputError(
            f"{table_name}: the column 'scores' ({cells.iloc[0][:QUOTED_CHARACTERS]}) holds whole numbers, which may "
            "be grades of the documents. If each one above 0 is a match, add --labels grades. If the first document "
            "is the positive, add --labels identities."
        )
    return [[position == 0 for position in range(count)] for count in counts]


def _parse(cell: str, reads_python: bool) -> Any:
    """Return the list or the object that the cell spells, or None."""
    if not cell.startswith(("[", "{")):
        return None
    try:
        return json.loads(cell)
    except ValueError:
        if not reads_python:
            return None
    try:
        if PYTHON_LIST.fullmatch(cell):  # as a whole, Python would join the texts that no comma separates
            return [ast.literal_eval(text) for text in re.findall(PYTHON_TEXT, cell)]
        return ast.literal_eval(cell)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None


def _grades(cells: pd.Series) -> np.ndarray:
    """Return the entries of all the lists, end to end, as numbers. What is no number is NaN."""
    entries = [entry for cell in cells for entry in LIST_ENTRY.findall(cell)]
    return ambiguity.grades(pd.Series(entries, dtype=str)).to_numpy()


def _could_be_grades(cells: pd.Series) -> bool:
    numbers = _grades(cells)
    numbers = numbers[~np.isnan(numbers)]
    return len(numbers) > 0 and bool((numbers == numbers.round()).all())


def _matches_by_grade(cells: pd.Series, counts: list[int], table_name: str) -> list[list[bool]]:
    grades = _grades(cells)
    matches = []
    start = 0
    for cell, count in zip(cells, counts, strict=True):
        row_grades = grades[start : start + count]
        if len(LIST_ENTRY.findall(cell)) != count or (row_grades != row_grades.round()).any():
            raise InputError(
                f"{table_name}: scores must hold a whole number for each document, above 0 for a match, "
                f"not {cell[:QUOTED_CHARACTERS]!r}."
            )
        matches.append((row_grades > 0).tolist())
        start += count
    return matches
