"""The settings of one `hardneg mine`. Its record holds them, and so can rebuild the output."""

import math
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from hardneg.experiments.config.recipe import BUILT_IN_DATA, DataSettings, Precision
from hardneg.experiments.mining import formats
from hardneg.miners import Metric, Selection
from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.search import IndexKind

INPUT_FORMATS = ("manifest", "pairs", "triplet", "n-tuple", "labeled-pair", "labeled-list", "flag-embedding")
PATH_SETTINGS = ("manifest", "queries", "references", "corpus", "corpus_vectors", "verdicts", "model")
DEFAULT_NEGATIVES = 5


@dataclass(frozen=True)
class MiningSettings:
    """All that the user asked for. docs/mine.md explains each option.

    None leaves a setting to the model, or to the run that made the vectors, if there is one. The last three settings
    have no option. They are off in records of format 1, which then rebuild as they were.

    Attributes:
        manifest: The table's path, or the name of built-in data.
        selection: How many negatives an anchor gets, and how they are filtered and chosen.
        columns: From our name of a column to the table's.
        input_format: One of `INPUT_FORMATS`. With None, the table's columns tell.
        queries: A .npy file with the queries' vectors.
        references: A .npy file with the references' vectors.
        model: A run's folder or a pretrained model, which makes all the vectors.
        query_prompt: Goes before each query that the model embeds.
        document_prompt: Goes before each reference that the model embeds.
        corpus: A table of further candidates.
        corpus_vectors: A .npy file with their vectors.
        verdicts: A file of reviewed pairs, or `none` to ignore the run's.
        holdout: What the table's splits must not share.
        positive_within: Rows within this many metres are positives.
        negative_beyond: Only rows beyond this many metres are negatives.
        metric: How two vectors are scored.
        index: Exact search, or an approximate index.
        format: The output's, one of `formats.WRITERS`.
        scores: Whether a trainer's format gets the scores.
        labels: Whether labels are identities or grades.
        na_labels: Whether labels such as `NA` are missing or real.
        held_out: What becomes of the rows that the run held out. `mine-if-split` mines them if the table has its own
            splits, as records of format 1 did.
        precision: That of the model.
        trust_remote_code: Whether a pretrained model may run its own code.
        checks_input: Whether tables and vectors that could be misread are refused.
        corpus_titles: Whether a corpus's titles go before its texts.
        as_published: Whether a pretrained model runs with its own prompts, pooling and preprocessing.

    Raises:
        InputError: If a value is unknown, or two settings do not go together.
    """

    manifest: str
    selection: Selection
    columns: dict[str, str] = field(default_factory=dict)
    input_format: str | None = None
    queries: str | None = None
    references: str | None = None
    model: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    corpus: str | None = None
    corpus_vectors: str | None = None
    verdicts: str | None = None
    holdout: str | None = None
    positive_within: float | None = None
    negative_beyond: float | None = None
    metric: Metric | None = None
    index: IndexKind = "exact"
    format: str = "pairs"
    scores: bool = False
    labels: str | None = None
    na_labels: str | None = None
    held_out: Literal["leave-out", "mine", "mine-if-split"] = "leave-out"
    precision: Precision | None = None
    trust_remote_code: bool = False
    checks_input: bool = True
    corpus_titles: bool = True
    as_published: bool = True

    def __post_init__(self) -> None:
        self._refuse_unknown_values()
        if bool(self.model) == bool(self.queries):
            raise InputError("Give either --queries with a .npy file, or --model with a run's folder or a hub name.")
        if self.model and (self.references or self.corpus_vectors):
            raise InputError("--model makes all the vectors, so leave out --references and --corpus-vectors.")
        if self.queries and (self.query_prompt or self.document_prompt):
            raise InputError("Prompts need --model: the vectors in --queries are already made.")
        if self.queries and (self.precision or self.trust_remote_code):
            raise InputError("--precision and --trust-remote-code need --model.")
        if self.queries and bool(self.corpus) != bool(self.corpus_vectors):
            raise InputError("With --queries, --corpus and --corpus-vectors go together.")
        for name in ("positive_within", "negative_beyond"):
            radius = getattr(self, name) or 0
            if not 0 <= radius < math.inf:
                raise InputError(f"{_option(name)} must be a distance of 0 metres or more.")

    @classmethod
    def parse(cls, manifest: str, columns: dict[str, str], given: dict[str, Any]) -> MiningSettings:
        """Return the settings of a command line.

        Args:
            manifest: The table.
            columns: From our name of a column to the table's.
            given: The other options that were given, by their names in Python.

        Raises:
            InputError: If a value is bad, or two options do not go together.
        """
        selection_names = {selection_field.name for selection_field in fields(Selection)}
        selection = _parse_selection({name: value for name, value in given.items() if name in selection_names})
        arguments = {name: value for name, value in given.items() if name not in selection_names}
        if arguments.pop("include_held_out", False):
            arguments["held_out"] = "mine"
        arguments |= {"manifest": manifest, "selection": selection, "columns": columns}
        for name in PATH_SETTINGS:
            if arguments.get(name, "").startswith("~/"):
                arguments[name] = str(Path(arguments[name]).expanduser())
        return cls(**arguments)

    def to_record(self, folder: Path) -> dict[str, Any]:
        """Return the settings for a record in `folder`. Paths are relative to it, so that all can move together."""
        stored = asdict(self)
        for name in PATH_SETTINGS:
            value = getattr(self, name)
            if value and Path(value).exists():
                stored[name] = {"path": os.path.relpath(Path(value).absolute(), folder.resolve())}
        return stored

    @classmethod
    def from_record(cls, stored: dict[str, Any], folder: Path) -> MiningSettings:
        """Return the settings that `to_record` gave, for a record that is now in `folder`."""
        arguments = dict(stored)
        for name in PATH_SETTINGS:
            if isinstance(stored[name], dict):
                arguments[name] = os.path.normpath(folder.resolve() / stored[name]["path"])
        arguments["selection"] = Selection(**stored["selection"])
        return cls(**arguments)

    @property
    def built_in(self) -> bool:
        """Whether the manifest names built-in data, and not a file."""
        return self.manifest.startswith(BUILT_IN_DATA)

    def _refuse_unknown_values(self) -> None:
        choices: dict[str, Collection[str]] = {
            "metric": get_args(Metric),
            "index": get_args(IndexKind),
            "format": formats.WRITERS,
            "labels": get_args(DataSettings.model_fields["labels"].annotation),
            "na_labels": get_args(DataSettings.model_fields["na_labels"].annotation),
            "precision": get_args(Precision),
            "input_format": INPUT_FORMATS,
        }
        for name, known in choices.items():
            value = getattr(self, name)
            if value is not None:
                refuse_unknown(_option(name), value, known)


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parse_selection(given: dict[str, Any]) -> Selection:
    arguments: dict[str, Any] = {"negatives": DEFAULT_NEGATIVES} | given
    if "margin" in given:
        try:
            arguments["margin"] = None if given["margin"].lower() == "none" else float(given["margin"])
        except ValueError as error:
            raise InputError(f"--margin must be a number or none, not {given['margin']!r}.") from error
    selection = Selection(**arguments)
    for name, method in (("band", "semi-hard"), ("pool", "dss")):
        if name in given and selection.method != method:
            raise InputError(f"--{name} is a setting of --method {method}.")
    if selection.method == "semi-hard" and arguments.get("margin") is not None:
        raise InputError("--method semi-hard takes --band, and no --margin.")
    return selection
