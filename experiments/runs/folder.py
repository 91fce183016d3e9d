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
RESULT_FORMAT = 1  # of result.json

RECORD = "run.json"
RECIPE = "recipe.yaml"
SPLITS = "splits.parquet"
VERDICTS = "verdicts.parquet"
CHECKPOINTS = "checkpoints"
WEIGHTS = "weights.safetensors"
REPORT = "report.html"
RESULT = "result.json"
STOP = "stopped"  # an empty file, by which a sweep ends a trial early


@dataclass(frozen=True)
class Run:
    """Reads and writes the files that describe a run. `runs.checkpoints` does so for its weights.

    A method that reads a file raises `InputError` if the file is missing, damaged or of a newer format.

    Attributes:
        storage: The folder, on a disk or at a URI. It need not exist yet.
    """

    storage: Storage

    @classmethod
    def open(cls, location: str) -> Run:
        """Return the run at a path or URI, or raise `InputError` if none has been started there."""
        run = cls(Storage(location))
        if not run.started:
            raise InputError(f"{run} is not a run's folder: it has no {RECORD}.")
        return run

    def __str__(self) -> str:
        return str(self.storage)

    @property
    def started(self) -> bool:
        """Whether a run has claimed the folder, by writing `run.json`."""
        return RECORD in self.storage.names()

    @property
    def finished(self) -> bool:
        """Whether the run has its `result.json`, which is written last."""
        return RESULT in self.storage.names()

    @property
    def stopped(self) -> bool:
        """Whether a sweep has asked this run to end early."""
        return STOP in self.storage.names()

    def refuse_to_overwrite(self) -> None:
        """Raise `InputError` if the folder is not a run's, but holds files that a run would replace."""
        taken = {RECIPE, SPLITS, VERDICTS, CHECKPOINTS, WEIGHTS, REPORT, RESULT} & set(self.storage.names())
        if taken and not self.started:
            raise InputError(f"{self} is no run, but holds {', '.join(sorted(taken))}. Choose another --out.")
        if self.started:
            read_json(self.storage, RECORD, FORMAT)  # refuses another program's run.json

    def start(self, data: Dataset, digest: str, verdicts: pd.DataFrame | None) -> None:
        """Write the files against which a resume is checked. `run.json` goes first, to claim the folder.

        Args:
            data: The run's rows, with their `split` column.
            digest: The hash of the data, from `Dataset.digest`.
            verdicts: The settled verdicts, if the recipe has any.
        """
        rows = data.manifest.table.filter(["id", "label", "split"]).assign(content=data.queries.content)
        record = {"format": FORMAT, "id": uuid4().hex, "hardneg": __version__, "data_hash": digest}
        self.storage.write(RECORD, to_json(record))
        self.storage.write(SPLITS, rows.to_parquet(index=False))
        if verdicts is not None:
            self.storage.write(VERDICTS, verdicts.to_parquet(index=False))

    def write_recipe(self, recipe: Recipe) -> None:
        """Store every setting of the `recipe`, in place of any stored before."""
        self.storage.write(RECIPE, to_yaml(recipe).encode())

    @property
    def resumable(self) -> bool:
        """Whether the run has started, and has stored its recipe."""
        return {RECORD, RECIPE} <= set(self.storage.names())

    @property
    def record(self) -> dict[str, Any]:
        """The content of `run.json`: the `format`, the run's `id`, the version of `hardneg` and the `data_hash`."""
        return read_json(self.storage, RECORD, FORMAT)

    def result(self) -> dict[str, Any]:
        """Return the content of `result.json`: the metrics of a finished run."""
        return read_json(self.storage, RESULT, RESULT_FORMAT)

    def recipe(self) -> Recipe:
        """Return the stored recipe. One of an older format gets the settings that keep its behaviour."""
        stored_format = self.record["format"]
        settings = parse_yaml(self.storage.read(RECIPE), f"{self}/{RECIPE}")
        if not isinstance(settings, dict):
            raise InputError(f"{self}/{RECIPE} is damaged.")
        return Recipe.resolve(migrations.recipe(settings, stored_format))

    def splits(self) -> pd.DataFrame:
        """Return each row's `id`, `split` and any `label`, and a hash of its query under `content`."""
        return self._read_table(SPLITS)

    def verdicts(self) -> pd.DataFrame | None:
        """Return the settled verdicts as they stood when the run began, or None if it had none."""
        if VERDICTS not in self.storage.names():
            return None
        return self._read_table(VERDICTS)

    def _read_table(self, name: str) -> pd.DataFrame:
        try:
            return pd.read_parquet(io.BytesIO(self.storage.read(name)))
        except (ArrowException, OSError) as error:
            raise InputError(f"{self}/{name} is damaged.") from error
