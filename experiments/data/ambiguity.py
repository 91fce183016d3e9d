"""Refuses a table whose columns would be misread: grades as labels, lists as text, or content left out.

Each message names the setting that decides. A recipe writes it `data.labels=grades`, and the other commands write it
`--labels grades`, so the checks take a function that spells it.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

import pandas as pd

from hardneg.experiments.io.table_files import NESTED
from hardneg.experiments.io.tables import SPELLED, UNUSED
from hardneg.miners.errors import InputError

Spelling = Callable[[str, str], str]  # from a setting's name and value to what the user types

MISSING_WORDS = {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "(null)", "none", "nil", "\\n"}
MISSING_WORDS |= {"-", "--", "?"}
GRADE_NAME = re.compile(  # one word of a column's name
    r"(is)?(labels?|scores?|grades?|ratings?|stars|q?rels?|relevan(ce|t|cy)|match(es|ed|ing)?|duplicate|sim"
    r"|similar(ity)?|correct|gold|judge?ments?|verdict|click(s|ed)?|same|paraphrase|selected|accepted|helpful"
    r"|entailment|annotations?|quality)|is(positive|negative)"
)
IDENTITY_NAMES = ("label", "labels", "target", "y")  # these hold identities or tags as often as grades
# A name that ends in one of these tells what its column holds, as `match_date` does.
OTHER_QUANTITIES = {"id", "date", "time", "year", "length", "turn", "latitude", "longitude", "long", "lng"}
MATCH_WORDS = {"true", "t", "yes", "y", "positive", "pos", "relevant", "match", "duplicate", "similar", "same"}
MATCH_WORDS |= {"correct", "good", "entailment", "exact", "e"}
NON_MATCH_WORDS = {"false", "f", "no", "n", "negative", "neg", "irrelevant", "not relevant", "non relevant", "bad", "i"}
NON_MATCH_WORDS |= {"no match", "non match", "mismatch", "not duplicate", "dissimilar", "different", "incorrect"}
NON_MATCH_WORDS |= {"wrong", "contradiction", "not entailment"}
MIDDLE_WORDS = {"neutral", "partial", "substitute", "complement", "s", "c", "maybe", "unsure", "unknown"}
YES_OR_NO = {"yes", "y", "no", "n"}  # ordinary slices hold these too
SMALL_NUMBERS = (-2, 5)  # the range of TREC's grades and of star ratings
FEW_VALUES = 6  # a column with more distinct values than this is no scale of grades, though it may hold scores
FEW_LABELS = 3  # a `label` with so few distinct values is more likely a grade than an identity
STRAY_SHARE = 0.1  # of a column's cells, which may be something else than the rest, such as `tbd` among numbers
SAMPLED_VALUES = 100  # a column's first distinct values, which rule out most columns of text cheaply

TITLED = ("text", "passage", "document", "body", "content", "contents", "abstract")  # what a `title` belongs to
LISTED_ITEMS = re.compile(  # the name of a column of positives or negatives, such as `hard_negative_2`
    r"(hard[-_ ]?)?(neg(ative)?|pos(itive)?)s?"
    r"([-_ ]?(passage|ctx|context|text|doc|document|answer|sentence|reference|response|example|sample|image)s?)?"
    r"([-_ ]?\d+)?"
)
MOST_TAGS = 60  # distinct parts of speech. The Penn Treebank has 48
TAG = r"[^\s\[{/]{1,12}"
WRITTEN_LIST = r"""\[\s*(['"{][\s\S]*(['"}]|null|None),?\s*)?\]"""  # of texts or objects, by JSON, Python or NumPy
WRITTEN_OBJECT = r"""\{\s*('[^']*'|"[^"]*")\s*:[\s\S]*\}"""


def as_recipe_key(name: str, value: str) -> str:
    """Return a setting as the override of a recipe that gives it, such as `data.labels=grades`."""
    return f"data.{name}={value}"


def as_option(name: str, value: str) -> str:
    """Return a setting as the option of a command that gives it, such as `--labels grades`."""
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

    Of several, the likeliest is returned: first one whose name and values both fit, and `label` before any other.

    Args:
        table: Its rows are pairs.
        query: The name of the column of the queries.
        exempt: Columns that are known to mean something else.
    """
    if "x" in table and "y" in table:  # coordinates
        exempt = {*exempt, "x", "y"}
    names = [name for name in table.columns if name not in exempt and not name.endswith(UNUSED)]
    names = [name for name in names if _words_of_name(table, name)[-1] not in OTHER_QUANTITIES]
    names.sort(key=lambda name: name != "label")
    counts = {name: table[name].value_counts(sort=False) for name in names}

    for name in names:
        if _is_named_like_grades(table, name) and _holds_grades(name, counts[name]):
            return name
    few_valued = [name for name in names if 1 < len(counts[name]) <= FEW_VALUES]
    for name in few_valued:
        if name == "label" and len(counts[name]) <= FEW_LABELS:
            return name
        if name not in ("label", "labels") and _is_named_like_grades(table, name):
            return name
    for name in names:
        if _words_of_name(table, name)[-1] != "count" and _is_small_scale(counts[name]):
            return name
    for name in few_valued:
        values_repeat = len(counts[name]) < len(table)  # in a tiny table, even a column of notes has few values
        if values_repeat and _differs_within_queries(table[name], table[query]):
            return name
    return None


def doubt_about_grades(source: str, table: pd.DataFrame, column: str) -> str:
    """Return the first sentence of the error for a `column` of the file `source` that may hold grades."""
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

    Args:
        table: A table, with or without a `label` column.
        source: The table's name, for messages.
        na_labels: `missing` makes such labels empty, `real` keeps them, and `auto` refuses them.
        spell: How the command at hand spells a setting.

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
    """Refuse a table that holds lists or objects where one item belongs.

    Args:
        table: As `read_table` returns it.
        columns: The columns whose cells must each be one item. The table may lack some.
        source: The table's name, for messages.
        spell: How the command at hand spells a setting, or None if no setting lets such cells through.

    Raises:
        InputError: If one of `columns` holds lists or objects, typed or written out as text.
    """
    for name in columns:
        if name in table and (name in table.attrs.get(NESTED, ()) or _holds_written_lists(table[name])):
            remedy = f" If these cells are plain text, add {spell('input_format', 'manifest')}." if spell else ""
            raise InputError(
                f"{source}: the column {name!r} holds lists or objects, where one item belongs. "
                f"Give each item a row of its own.{remedy}"
            )


def refuse_unread(table: pd.DataFrame, read: Collection[str], source: str, spell: Spelling) -> None:
    """Refuse a table with positives or negatives that the command would leave out.

    Args:
        table: As `read_table` returns it.
        read: The columns that the command reads.
        source: The table's name, for messages.
        spell: How the command at hand spells a setting.

    Raises:
        InputError: If another column lists items.
    """
    for name in table.columns:
        if name not in read and _lists_items(name, table[name]):
            mapping = f"--column reference={name} makes it the reference. " if name == "positive" else ""
            raise InputError(
                f"{source}: the column {name!r} lists items that this command cannot read, and they would be left out. "
                f"{mapping}To go on without them, add {spell('input_format', 'manifest')}."
            )


def refuse_unread_titles(table: pd.DataFrame, documents: str, source: str, spell: Spelling) -> None:
    """Refuse a table of pairs whose documents have titles, which would be left out.

    Args:
        table: As `read_table` returns it.
        documents: The file's own name for the column of the references.
        source: The table's name, for messages.
        spell: How the command at hand spells a setting.

    Raises:
        InputError: If that name is among `TITLED`, and some row has a `title`.
    """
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


def _words_of_name(table: pd.DataFrame, name: str) -> list[str]:
    """The words of a column's name, in lower case. The file's own spelling shows where `matchScore` divides."""
    spelled = table.attrs.get(SPELLED, {}).get(name, name)
    if spelled.lower() != name:  # the column was mapped from another name
        spelled = name
    divided = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spelled)
    return re.findall(r"[^\W_]+", divided.lower()) or [name]


def _is_named_like_grades(table: pd.DataFrame, name: str) -> bool:
    words = _words_of_name(table, name)
    return name in IDENTITY_NAMES or any(GRADE_NAME.fullmatch(word) for word in [*words, "".join(words)])


def _grade_values(counts: pd.Series) -> pd.Series:
    """A column's distinct grades as numbers, indexed by their text. Empty unless nearly all its cells are grades.

    `counts` has the number of cells for each distinct value.
    """
    counts = counts[~counts.index.str.lower().isin({"", *MISSING_WORDS, *MIDDLE_WORDS})]
    values = pd.Series(counts.index, counts.index, dtype=str)
    nothing = pd.Series([], dtype=float)
    if values.empty or _grades_or_percentages(values.head(SAMPLED_VALUES)).isna().all():
        return nothing
    numbers = _grades_or_percentages(values)
    cells = counts.sum()
    strays = counts[numbers.isna()].sum()
    if strays > max(1, STRAY_SHARE * cells) or 2 * strays >= cells:
        return nothing
    return numbers.dropna()


def _grades_or_percentages(values: pd.Series) -> pd.Series:
    numbers = grades(values.str.removesuffix("%").str.strip())
    return numbers.mask(values.str.endswith("%"), numbers / 100)


def _holds_grades(name: str, counts: pd.Series) -> bool:
    """Whether a column that is named like grades holds them. Whole numbers in a `label` may be identities instead."""
    numbers = _grade_values(counts)
    if numbers.empty:
        return False
    if not re.search("label|^target$|^y$", name):
        return True
    has_fractions = (numbers != numbers.round()).any()
    has_non_match = len(numbers) <= FEW_VALUES and (numbers <= 0).any()
    return bool(has_fractions or has_non_match or numbers.between(*SMALL_NUMBERS).all())


def _is_small_scale(counts: pd.Series) -> bool:
    """Whether a column holds a few grade words or small numbers, whatever its name."""
    if len(counts) > 2 * FEW_VALUES:  # this leaves room for empty and stray cells
        return False
    numbers = _grade_values(counts)
    if not 1 < numbers.nunique() <= FEW_VALUES or numbers.index.str.lower().isin(YES_OR_NO).all():
        return False
    numbers_the_rows = len(numbers) == counts.sum() > 2
    return bool(numbers.between(*SMALL_NUMBERS).all()) and not numbers_the_rows


def _differs_within_queries(cells: pd.Series, queries: pd.Series) -> bool:
    """Whether most of the queries that have several rows have different values in them."""
    repeated = queries.duplicated(keep=False) & (queries != "")
    if not repeated.any():
        return False
    values_per_query = cells[repeated].groupby(queries[repeated]).nunique()
    return bool((values_per_query > 1).mean() > 0.5)


def _lists_items(name: str, cells: pd.Series) -> bool:
    """Whether a column holds positives or negatives, and not numbers or parts of speech under such a name."""
    if not LISTED_ITEMS.fullmatch(name):
        return False
    cells = cells[cells != ""]
    values = pd.Series(cells.unique(), dtype=str)
    if pd.to_numeric(values.str.replace(",", "."), errors="coerce").notna().all():
        return False
    if name == "pos" and len(values) <= MOST_TAGS and values.str.fullmatch(TAG).all():
        are_tags = 2 * len(values) <= len(cells) or values.str.isupper().all()
        return not are_tags
    return True


def _holds_written_lists(cells: pd.Series) -> bool:
    """Whether more than a few stray cells are lists or objects written as text, as when pandas saves them to CSV."""
    bracketed = cells[cells.str.startswith(("[", "{"))]
    if bracketed.empty:
        return False
    written = bracketed.str.fullmatch(WRITTEN_LIST) | bracketed.str.fullmatch(WRITTEN_OBJECT)
    return bool(written.sum() > STRAY_SHARE * (cells != "").sum())
