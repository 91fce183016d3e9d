"""A run's folder. docs/runs.md describes its files."""

import io
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import pandas as pd
from pyarrow import ArrowException

from hardneg import __version__
from hardneg.experiments import migrations
from hardneg.experiments.config.recipe import Recipe
from hardneg.experiments.config.yaml_files import parse_yaml, to_yaml
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.io.json_files import read_json, to_json
from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError

FORMAT = 2  # of run.json, recipe.yaml and the Parquet tables
RESULT_FORMAT = 1
RECORD, RECIPE, SPLITS = "run.json", "recipe.yaml", "splits.parquet"
VERDICTS = "verdicts.parquet"
STOP = "stopped"  # an empty file, by which a sweep ends a trial early
CHECKPOINTS, WEIGHTS, REPORT, RESULT = "checkpoints", "weights.safetensors", "report.html", "result.json"


@dataclass(frozen=True)
class Run:
    storage: Storage

    @classmethod
    def open(cls, location: str) -> Run:
        """A run that must exist."""
        run = cls(Storage(location))
        if not run.started:
            raise InputError(f"{run} is not a run's folder: it has no {RECORD}.")
        return run

    def __str__(self) -> str:
        return str(self.storage)

    @property
    def started(self) -> bool:
        return RECORD in self.storage.names()

    @property
    def finished(self) -> bool:
        return RESULT in self.storage.names()

    @property
    def stopped(self) -> bool:
        return STOP in self.storage.names()

    def refuse_to_overwrite(self) -> None:
        taken = {RECIPE, SPLITS, VERDICTS, CHECKPOINTS, WEIGHTS, REPORT, RESULT} & set(self.storage.names())
        if taken and not self.started:
            raise InputError(f"{self} is no run, but holds {', '.join(sorted(taken))}. Choose another --out.")
        if self.started:
            read_json(self.storage, RECORD, FORMAT)  # refuses another program's run.json

    def start(self, data: Dataset, digest: str, verdicts: pd.DataFrame | None) -> None:
        """Write what a resume is checked against. The record goes first, to claim the folder."""
        rows = data.manifest.table.filter(["id", "label", "split"]).assign(content=data.queries.content)
        record = {"format": FORMAT, "id": uuid4().hex, "hardneg": __version__, "data_hash": digest}
        self.storage.write(RECORD, to_json(record))
        self.storage.write(SPLITS, rows.to_parquet(index=False))
        if verdicts is not None:
            self.storage.write(VERDICTS, verdicts.to_parquet(index=False))

    def write_recipe(self, recipe: Recipe) -> None:
        self.storage.write(RECIPE, to_yaml(recipe).encode())

    @property
    def resumable(self) -> bool:
        """Whether it has started, and has its recipe."""
        return {RECORD, RECIPE} <= set(self.storage.names())

    @property
    def record(self) -> dict[str, Any]:
        return read_json(self.storage, RECORD, FORMAT)

    def result(self) -> dict[str, Any]:
        return read_json(self.storage, RESULT, RESULT_FORMAT)

    def recipe(self) -> Recipe:
        stored_format = self.record["format"]
        settings = parse_yaml(self.storage.read(RECIPE), f"{self}/{RECIPE}")
        if not isinstance(settings, dict):
            raise InputError(f"{self}/{RECIPE} is damaged.")
        return Recipe.resolve(migrations.recipe(settings, stored_format))

    def splits(self) -> pd.DataFrame:
        """Each row's id, label and split, and a hash of its query."""
        return self._table(SPLITS)

    def verdicts(self) -> pd.DataFrame | None:
        """The settled verdicts as they stood when the run began."""
        return self._table(VERDICTS) if VERDICTS in self.storage.names() else None

    def _table(self, name: str) -> pd.DataFrame:
        try:
            return pd.read_parquet(io.BytesIO(self.storage.read(name)))
        except (ArrowException, OSError) as error:
            raise InputError(f"{self}/{name} is damaged.") from error
