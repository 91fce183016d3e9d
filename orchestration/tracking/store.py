"""Where MLflow keeps its runs: `MLFLOW_TRACKING_URI`, else `mlflow.db` in the current folder."""

import os
import re
import shlex
import shutil
import socket
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock

from hardneg.experiments.io.storage import CREDENTIALS, redacted
from hardneg.miners.errors import InputError
from hardneg.orchestration import privacy
from hardneg.orchestration.ray import jobs

SQLITE = "sqlite:///"
DEFAULT = f"{SQLITE}mlflow.db"


@dataclass(frozen=True)
class TrackingStore:
    uri: str

    @classmethod
    def from_environment(cls) -> TrackingStore:
        uri = os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT
        if uri.startswith(SQLITE):
            uri = f"{SQLITE}{Path(uri.removeprefix(SQLITE)).absolute()}"
        return cls(uri)

    def __str__(self) -> str:
        return redacted(self.uri)

    @property
    def file(self) -> Path | None:
        return Path(self.uri.removeprefix(SQLITE).partition("?")[0]) if self.uri.startswith(SQLITE) else None

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifacts(self) -> Path | None:
        """Where a new experiment's files go, unless a server decides that."""
        return None if self.is_server else (self.file.parent if self.file else Path.cwd()) / "mlruns"

    def refuse_if_temporary(self) -> None:
        if jobs.is_temporary(self.artifacts):
            raise InputError(
                "MLflow's records would land in the job's temporary folder, and be lost. Pass the job a server, "
                "or a file that lasts: ray job submit --runtime-env-json "
                """'{"env_vars": {"MLFLOW_TRACKING_URI": "http://HOST:5000"}}' ..., """
                "or sqlite:////absolute/path/mlflow.db in its place."
            )

    def opening(self) -> AbstractContextManager[Any]:
        """Processes that create one SQLite file together corrupt it, so they take turns."""
        return FileLock(self.file.with_name(f".{self.file.name}.lock")) if self.file else nullcontext()

    def cause(self, error: Exception) -> str:
        """An error's first line, without the URI's secrets."""
        text, query = (str(error).strip() or repr(error)).splitlines()[0], self.uri.partition("?")[2]
        credentials = re.search(CREDENTIALS, self.uri)
        for secret in filter(None, [query, credentials and credentials[0][3:-1].rpartition(":")[2]]):
            text = text.replace(secret, "***")
        return " ".join(map(redacted, text.split(" ")))

    def how_to_open(self) -> str:
        """What a user types, or visits, to see the runs."""
        if self.is_server:
            return str(self)
        program = Path(sys.argv[0])
        command = "hardneg" if shutil.which("hardneg") or program.name != "hardneg" else shlex.quote(sys.argv[0])
        if self.file == Path("mlflow.db").absolute() and "MLFLOW_TRACKING_URI" not in os.environ:
            return f"{command} ui"
        return f"MLFLOW_TRACKING_URI={shlex.quote(str(self))} {command} ui"

    def serve(self, port: int) -> NoReturn:
        """Become MLflow's server: on loopback, with one worker, no job runners and no telemetry."""
        if self.is_server:
            raise InputError(f"MLFLOW_TRACKING_URI names a server. Open {self} in a browser.")
        if self.file and not self.file.exists():
            raise InputError(f"There is no {self.file}. Run this where you trained, or set MLFLOW_TRACKING_URI.")
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            raise InputError(f"Port {port} is not free. Choose another with --port.") from error
        privacy.silence_mlflow()
        os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_BACKEND_STORE_URI=self.uri)
        print(f"MLflow is starting at http://127.0.0.1:{port}. Ctrl-C stops it.", flush=True)
        options = [
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "--workers",
            "1",
            "--uvicorn-opts",
            "--log-level warning",
        ]
        os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *options])
