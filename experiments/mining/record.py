"""Reads the record beside a mined file: how it was made, what was filtered out, and which anchors fell short."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hardneg.experiments import migrations
from hardneg.experiments.data.verdicts import SETTLED
from hardneg.experiments.data.views import Progress
from hardneg.experiments.io.json_files import read_json
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.mining.executor import Executor
from hardneg.experiments.mining.inputs import MiningInputs
from hardneg.experiments.mining.rows import MiningRows
from hardneg.experiments.mining.settings import MiningSettings
from hardneg.miners import InputError

FORMAT = 2
SUFFIX = ".record.json"
PAIRS_SUFFIX = ".pairs.parquet"


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class MiningRecord:
    """The record of one `hardneg mine`.

    Attributes:
        path: The record's file.
        content: As it is stored. Its key `order` holds the settings.
        settings: Those that rebuild the mined file.
    """

    path: Path
    content: dict[str, Any]
    settings: MiningSettings

    @classmethod
    def read(cls, name: str | Path) -> MiningRecord:
        """Read a record. `name` is its own file, or the mined file that it describes.

        Raises:
            InputError: If it is missing or damaged, or has a newer format.
        """
        path = Path(str(name).removesuffix(SUFFIX) + SUFFIX).expanduser()
        if not path.is_file():
            raise InputError(f"There is no {path}. hardneg mine writes it beside its output.")
        content = read_json(Storage(path.parent), path.name, FORMAT)
        try:
            stored_settings = migrations.mining_settings(content["order"], content["format"])
            return cls(path, content, MiningSettings.from_record(stored_settings, path.parent))
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, or is not a record of hardneg mine.") from error

    def load_inputs(
        self,
        progress: Progress,
        executor: Executor | None = None,
        check: Callable[[MiningRows], None] = lambda _: None,
    ) -> MiningInputs:
        """Return the inputs as they were at the mining. Verdicts that were added since do not count.

        The arguments are those of `MiningInputs.load`.

        Raises:
            InputError: If the data, the model or the vectors have changed.
        """
        verdicts = pd.DataFrame(self.content["verdicts"], columns=SETTLED, dtype=str)
        mining_inputs = MiningInputs.load(self.settings, self.path.parent, progress, executor, verdicts, check)
        hashes = dict(mining_inputs.hashes)
        embedder = mining_inputs.embedder
        if embedder and self.content["format"] == 1:
            towers = embedder.model.towers
            hashes["model"] = migrations.model_hash_of_format_1(embedder.recipe.encoder, embedder.inputs, towers)
        for name, recorded in self.content["hashes"].items():
            if hashes.get(name) != recorded:
                raise InputError(f"The {name} that {self.path} names changed after the mining. Mine again.")
        return mining_inputs

    def pairs_file(self) -> Path:
        """Return the file that has the mined pairs by id.

        Raises:
            InputError: If it is missing or has changed.
        """
        name = self.path.name.removesuffix(SUFFIX)
        if self.settings.format != "pairs":
            name += PAIRS_SUFFIX
        path = self.path.with_name(name)
        if not path.is_file() or file_hash(path) != self.content["pairs_sha256"]:
            raise InputError(
                f"{path} is missing, or changed after the mining. Rebuild it with: hardneg mine {self.path} "
                f"--out {str(self.path).removesuffix(SUFFIX)} --overwrite"
            )
        return path
