"""All that one `hardneg mine` was asked for. Its record holds this, and so can rebuild the output."""

import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from hardneg.experiments.config.recipe import BUILT_IN_DATA, DataSettings, Precision
from hardneg.experiments.mining import formats
from hardneg.miners import Metric, Selection
from hardneg.miners.errors import InputError, refuse_unknown
from hardneg.miners.search import IndexKind

INPUTS = ("manifest", "pairs", "triplet", "n-tuple", "labeled-pair", "labeled-list", "flag-embedding")
PATHS = ("manifest", "queries", "references", "corpus", "corpus_vectors", "verdicts", "model")


@dataclass(frozen=True)
class MiningSettings:
    """None leaves a setting to the run that made the vectors, if there is one. docs/mine.md explains each.

    The last three settings have no option. They are off in records of format 1, which then rebuild as they were.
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
    held_out: Literal["leave-out", "mine", "mine-if-split"] = "leave-out"  # the rows that the run held out
    precision: Precision | None = None
    trust_remote_code: bool = False
    checks_input: bool = True  # whether tables and vectors that could be misread are refused
    corpus_titles: bool = True
    as_published: bool = True

    def __post_init__(self) -> None:
        named = {"metric": get_args(Metric), "index": get_args(IndexKind), "format": formats.WRITERS}
        named |= {name: get_args(DataSettings.model_fields[name].annotation) for name in ("labels", "na_labels")}
        named |= {"precision": get_args(Precision)}
        for name, known in (named | {"input_format": INPUTS}).items():
            if (value := getattr(self, name)) is not None:
                refuse_unknown(f"--{name.replace('_', '-')}", value, known)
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
            if not 0 <= (getattr(self, name) or 0) < float("inf"):
                raise InputError(f"--{name.replace('_', '-')} must be a distance of 0 metres or more.")

    @classmethod
    def parse(cls, manifest: str, columns: dict[str, str], given: dict[str, Any]) -> MiningSettings:
        """From the options that were given on the command line."""
        chosen: dict[str, Any] = {"negatives": 5} | {
            f.name: given[f.name] for f in fields(Selection) if f.name in given
        }
        if "margin" in chosen:
            try:
                chosen["margin"] = None if given["margin"].lower() == "none" else float(given["margin"])
            except ValueError as error:
                raise InputError(f"--margin must be a number or none, not {given['margin']!r}.") from error
        selection = Selection(**chosen)
        for name, method in (("band", "semi-hard"), ("pool", "dss")):
            if name in chosen and selection.method != method:
                raise InputError(f"--{name} is a setting of --method {method}.")
        if selection.method == "semi-hard" and chosen.get("margin") is not None:
            raise InputError("--method semi-hard takes --band, and no --margin.")
        rest = {name: value for name, value in given.items() if name not in chosen}
        if rest.pop("include_held_out", False):
            rest["held_out"] = "mine"
        rest |= {"manifest": manifest, "selection": selection, "columns": columns}
        rest |= {name: str(Path(rest[name]).expanduser()) for name in PATHS if rest.get(name, "")[:2] == "~/"}
        return cls(**rest)

    def saved(self, beside: Path) -> dict[str, Any]:
        """Paths are relative to the record, so that a folder can move as a whole."""
        paths = {name: getattr(self, name) for name in PATHS}
        found = {name: Path(path) for name, path in paths.items() if path and Path(path).exists()}
        return asdict(self) | {
            name: {"path": os.path.relpath(p.absolute(), beside.resolve())} for name, p in found.items()
        }

    @classmethod
    def restored(cls, saved: dict[str, Any], beside: Path) -> MiningSettings:
        paths = {name: saved[name]["path"] for name in PATHS if isinstance(saved[name], dict)}
        paths = {name: os.path.normpath(beside.resolve() / path) for name, path in paths.items()}
        settings: dict[str, Any] = saved | paths | {"selection": Selection(**saved["selection"])}
        return cls(**settings)

    @property
    def built_in(self) -> bool:
        return self.manifest.startswith(BUILT_IN_DATA)
