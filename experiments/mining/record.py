"""The record beside a mined file: how it was made, what was filtered out, and who fell short."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hardneg.experiments import migrations
from hardneg.experiments.data.verdicts import SETTLED
from hardneg.experiments.data.views import Progress
from hardneg.experiments.io.json_files import read_json
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.mining.inputs import MiningInputs
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.miners import InputError

FORMAT = 2
SUFFIX, PAIRS = ".record.json", ".pairs.parquet"


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class MiningRecord:
    path: Path
    content: dict[str, Any]
    order: MiningSettings

    @classmethod
    def read(cls, name: str | Path) -> MiningRecord:
        """`name` is the record, or the file that it describes."""
        path = Path(str(name).removesuffix(SUFFIX) + SUFFIX).expanduser()
        if not path.is_file():
            raise InputError(f"There is no {path}. hardneg mine writes it beside its output.")
        content = read_json(Storage(path.parent), path.name, FORMAT)
        try:
            order = migrations.mining_order(content["order"], content["format"])
            return cls(path, content, MiningSettings.restored(order, path.parent))
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, or is not a record of hardneg mine.") from error

    def problem(self, progress: Progress, **options: Any) -> MiningInputs:
        """The inputs, which must be as they were. Verdicts that were added since do not count.

        `options` are those of `Problem.load`.
        """
        verdicts = pd.DataFrame(self.content["verdicts"], columns=SETTLED, dtype=str)
        problem = MiningInputs.load(self.order, self.path.parent, progress, verdicts=verdicts, **options)
        hashes = problem.hashes
        if (embedder := problem.embedder) and self.content["format"] == 1:
            old = migrations.model_hash_of_format_1(embedder.recipe.encoder, embedder.inputs, embedder.model.towers)
            hashes = hashes | {"model": old}
        for name, then in self.content["hashes"].items():
            if hashes.get(name) != then:
                raise InputError(f"The {name} that {self.path} names changed after the mining. Mine again.")
        return problem

    def pairs_file(self) -> Path:
        """The mined pairs, by id."""
        name = self.path.name.removesuffix(SUFFIX) + PAIRS * (self.order.format != "pairs")
        if not (path := self.path.with_name(name)).is_file() or file_hash(path) != self.content["pairs_sha256"]:
            raise InputError(
                f"{path} is missing, or changed after the mining. Rebuild it with: hardneg mine {self.path} "
                f"--out {str(self.path).removesuffix(SUFFIX)} --overwrite"
            )
        return path
