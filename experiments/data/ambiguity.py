"""Refuses a table whose columns would be misread: grades as labels, lists as text, or content left out.

Each message names the setting that decides. A recipe writes it `data.labels=grades`, and the other commands write it
`--labels grades`, so the checks take a function that spells it.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterable, Mapping

import pandas as pd

from hardneg.experiments.io.table_files import NESTED
from hardneg.experiments.io.tables import UNUSED
from hardneg.miners.errors import InputError

Spelling = Callable[[str, str], str]  # from a setting's name and value to what the user types

MISSING_WORDS = {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "(null)", "none", "nil", "\\n"}
MISSING_WORDS |= {"-", "--", "?"}
GRADE_NAMES = re.compile(
    r"(^|[\W_])(labels?|scores?|grades?|ratings?|q?rels?|relevan(ce|t|cy)|match(es|ed|ing)?|duplicate|sim|similar(ity)?"
    r"|correct|gold|target|y|judge?ments?|verdict|click(s|ed)?|same|paraphrase|selected|accepted|helpful|entailment"
    r"|is_?positive|is_?negative)($|[\W_])"
)
MATCH_WORDS = {"true", "t", "yes", "y", "positive", "pos", "relevant", "match", "duplicate", "similar", "same"}
MATCH_WORDS |= {"correct", "good", "entailment", "exact", "e"}
NON_MATCH_WORDS = {"false", "f", "no", "n", "negative", "neg", "irrelevant", "not relevant", "non relevant", "bad", "i"}
NON_MATCH_WORDS |= {"no match", "non match", "mismatch", "not duplicate", "dissimilar", "different", "incorrect"}
NON_MATCH_WORDS |= {"wrong", "contradiction", "not entailment"}
MIDDLE_WORDS = {"neutral", "partial", "substitute", "complement", "s", "c", "maybe", "unsure", "unknown"}
FEW_GRADES = range(-2, 6)  # whole numbers in a label column that could be grades, as TREC's and star ratings are
TITLED = ("text", "passage", "document")  # the columns that a `title` belongs to
LISTED_NEGATIVES = re.compile(r"(hard[_ ]?)?neg(ative)?s?([_ ]?\d+|[_ ](passages?|ctxs|texts?|docs?|documents?))?")
LISTED_POSITIVES = re.compile(r"pos(itive)?s?([_ ]?\d+|[_ ](passages?|ctxs|texts?|docs?|documents?))?")


def as_recipe_key(name: str, value: str) -> str:
    """Spell a setting as an override of a recipe."""
    return f"data.{name}={value}"


def as_option(name: str, value: str) -> str:
    """Spell a setting as a command's option."""
    return f"--{name.replace('_', '-')} {value}"


def grades(cells: pd.Series) -> pd.Series:
    """Return each cell as a number that is above 0 for a match, or NaN if it is no grade."""
    codes, values = cells.factorize()
    words = pd.Series(values, dtype=str).str.lower().str.replace(r"(?<=[a-z])[_-]", " ", regex=True)
    numbers = pd.to_numeric(words.str.replace(",", "."), errors="coerce").astype(float)
    numbers = numbers.mask(words.isin(MATCH_WORDS), 1).mask(words.isin(NON_MATCH_WORDS), 0)
    return pd.Series(numbers.to_numpy()[codes], cells.index)


def grade_column(table: pd.DataFrame, query: str, exempt: Collection[str]) -> str | None:
    """Return the column of a table of pairs that could say how well each pair matches, if there is one.

    Args:
        table: Its rows are pairs.
        query: The column of the queries.
        exempt: Columns that are known to mean something else.
    """
    others = [name for name in table.columns if name not in exempt and not name.endswith(UNUSED)]
    for name in sorted(others, key=lambda name: name != "label"):
        cells = table[name][table[name] != ""]
        values = pd.Series(cells.unique(), dtype=str)
        values = values[~values.str.lower().isin(MISSING_WORDS | MIDDLE_WORDS)]
        if values.empty or grades(values.head(100)).isna().any():
            continue
        if GRADE_NAMES.search(name) and _could_be_grades(name, grades(values)):
            return name
        if _is_flag(values) and (len(others) == 1 or _differs_within_queries(cells, table[query])):
            return name
    return None


def doubt_about_grades(source: str, table: pd.DataFrame, column: str) -> str:
    """Return the first sentence of the error for a `column` that may hold grades."""
    examples = ", ".join(table[column][table[column] != ""].unique()[:3])
    return (
        f"{source}: the column {column!r} ({examples}) may hold grades of the pairs, and then its positives cannot be "
        "told from its negatives without it."
    )


def absent_columns(renames: Mapping[str, str]) -> set[str]:
    """Return our columns that the user has mapped to nothing, as in `--column label=`."""
    return {ours.strip().lower() for ours, theirs in renames.items() if not theirs.strip()}


def with_missing_labels(table: pd.DataFrame, source: str, na_labels: str, spell: Spelling) -> pd.DataFrame:
    """Return the table with labels such as `NA` made empty or left, as `na_labels` says.

    Raises:
        InputError: If it has such labels, and `na_labels` is `auto`.
    """
    if "label" not in table or na_labels == "real":
        return table
    doubtful = table["label"].str.lower().isin(MISSING_WORDS)
    if na_labels == "auto" and doubtful.any():
        raise InputError(
            f"{source}: {doubtful.sum():,} rows have a label such as {table['label'][doubtful].iloc[0]!r}. If that "
            f"stands for no label, add {spell('na_labels', 'missing')}. If it is a real one, add "
            f"{spell('na_labels', 'real')}."
        )
    return table.assign(label=table["label"].mask(doubtful, ""))


def refuse_lists(table: pd.DataFrame, columns: Iterable[str], source: str, spell: Spelling | None) -> None:
    """Raise `InputError` if one of `columns` holds lists or objects where one item belongs."""
    for name in columns:
        if name in table and (name in table.attrs.get(NESTED, ()) or _holds_written_lists(table[name])):
            remedy = f" If these cells are plain text, add {spell('input_format', 'manifest')}." if spell else ""
            raise InputError(
                f"{source}: the column {name!r} holds lists or objects, where one item belongs. "
                f"Give each item a row of its own.{remedy}"
            )


def refuse_unread(table: pd.DataFrame, read: Collection[str], source: str, spell: Spelling) -> None:
    """Raise `InputError` if a column that is not among those `read` lists positives or negatives."""
    for name in table.columns:
        listed = LISTED_NEGATIVES.fullmatch(name) or LISTED_POSITIVES.fullmatch(name)
        if listed and name not in read and (table[name] != "").any():
            mapping = f"--column reference={name} makes it the reference. " if name == "positive" else ""
            raise InputError(
                f"{source}: the column {name!r} lists items that this command cannot read, and they would be left out. "
                f"{mapping}To go on without them, add {spell('input_format', 'manifest')}."
            )


def refuse_unread_titles(table: pd.DataFrame, documents: str, source: str, spell: Spelling) -> None:
    """Raise `InputError` if a table of pairs has titles for the column that the file calls `documents`."""
    if documents.lower() in TITLED and "title" in table and (table["title"] != "").any():
        raise InputError(
            f"{source}: the column 'title' would be left out of the documents in {documents!r}. Put each title "
            f"before its text or, to go on without them, add {spell('input_format', 'manifest')}."
        )


def titled(table: pd.DataFrame, column: str) -> pd.Series:
    """Return a corpus's documents: each one's title, a space and its text, as BEIR has it."""
    if "title" not in table:
        return table[column]
    return (table["title"] + " " + table[column]).str.strip()


def _could_be_grades(name: str, numbers: pd.Series) -> bool:
    if numbers.isna().any():
        return False
    whole = (numbers == numbers.round()).all()
    if not re.search("label|target|^y$", name):
        return not name.endswith("id")
    return not whole or bool(numbers.isin(FEW_GRADES).all()) or (len(numbers) <= 5 and bool((numbers <= 0).any()))


def _is_flag(values: pd.Series) -> bool:
    """Whether these are 0 and 1, or true and false."""
    words = set(values.str.lower().str.removesuffix(".0"))
    return words in ({"0", "1"}, {"true", "false"})


def _differs_within_queries(cells: pd.Series, queries: pd.Series) -> bool:
    """Whether most queries have rows with both values."""
    return bool((cells.groupby(queries[cells.index]).nunique() > 1).mean() > 0.5)


def _holds_written_lists(cells: pd.Series) -> bool:
    """Whether every cell is a list of texts as JSON or Python writes it, as when pandas saves lists to CSV."""
    cells = cells[cells != ""]
    if cells.empty or not cells.str.startswith("[").all():
        return False
    try:
        lists = [ast.literal_eval(cell) for cell in cells.head(20)]
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return False
    return all(isinstance(found, list) and all(isinstance(item, str | dict) for item in found) for found in lists)
