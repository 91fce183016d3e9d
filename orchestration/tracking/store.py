"""Where MLflow keeps its runs: at `MLFLOW_TRACKING_URI`, or else in `mlflow.db` in the current folder."""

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

SQLITE_PREFIX = "sqlite:///"
DEFAULT_FILE = "mlflow.db"
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class TrackingStore:
    """An MLflow tracking store: a server, a SQLite file or another database. Its `str` is safe to print.

    Attributes:
        uri: The tracking URI, which may hold secrets.
    """

    uri: str

    @classmethod
    def from_environment(cls) -> TrackingStore:
        """Return the user's store. A SQLite file's path is made absolute, since the current folder may change."""
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE_PREFIX}{DEFAULT_FILE}"
        if uri.startswith(SQLITE_PREFIX):
            path = Path(uri.removeprefix(SQLITE_PREFIX)).absolute()
            uri = f"{SQLITE_PREFIX}{path}"
        return cls(uri)

    def __str__(self) -> str:
        return redacted(self.uri)

    @property
    def file(self) -> Path | None:
        """The SQLite file, or None for another kind of store."""
        if not self.uri.startswith(SQLITE_PREFIX):
            return None
        path, _, _ = self.uri.removeprefix(SQLITE_PREFIX).partition("?")
        return Path(path)

    @property
    def is_server(self) -> bool:
        """Whether the store is reached through an MLflow server, and not opened directly."""
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifacts(self) -> Path | None:
        """The folder for a new experiment's files, or None if a server decides that."""
        if self.is_server:
            return None
        parent = self.file.parent if self.file else Path.cwd()
        return parent / "mlruns"

    def refuse_if_temporary(self) -> None:
        """Raise an `InputError` if the store's files would be deleted at the end of a Ray job."""
        if jobs.is_temporary(self.artifacts):
            raise InputError(
                "MLflow's records would land in the job's temporary folder, and be lost. Pass the job a server, "
                "or a file that lasts: ray job submit --runtime-env-json "
                """'{"env_vars": {"MLFLOW_TRACKING_URI": "http://HOST:5000"}}' ..., """
                "or sqlite:////absolute/path/mlflow.db in its place."
            )

    def opening(self) -> AbstractContextManager[Any]:
        """Return the lock to hold while opening the store. Processes that create one SQLite file at once corrupt it."""
        if self.file is None:
            return nullcontext()
        return FileLock(self.file.with_name(f".{self.file.name}.lock"))

    def cause(self, error: Exception) -> str:
        """Return the first line of an error from this store, without the secrets of its URI or of any other."""
        message = str(error).strip() or repr(error)
        line = message.splitlines()[0]
        for secret in self._secrets():
            line = line.replace(secret, "***")
        return " ".join(redacted(word) for word in line.split(" "))

    def _secrets(self) -> list[str]:
        """Return those of the URI's query and password that it has. A user without a password may be a token."""
        query = self.uri.partition("?")[2]
        secrets = [query]
        credentials = re.search(CREDENTIALS, self.uri)
        if credentials:
            user_and_password = credentials[0].removeprefix("://").removesuffix("@")
            secrets.append(user_and_password.rpartition(":")[2])
        return [secret for secret in secrets if secret]

    def how_to_open(self) -> str:
        """Return the address to visit, or the command to type, in order to see the runs."""
        if self.is_server:
            return str(self)
        command = f"{_program()} ui"
        is_default = self.file == Path(DEFAULT_FILE).absolute() and "MLFLOW_TRACKING_URI" not in os.environ
        if is_default:
            return command
        return f"MLFLOW_TRACKING_URI={shlex.quote(str(self))} {command}"

    def serve(self, port: int) -> NoReturn:
        """Replace this process by MLflow's server on this port: on loopback, with no job runners and no telemetry.

        Raises:
            InputError: If the store is itself a server, its file does not exist, or the port is taken.
        """
        if self.is_server:
            raise InputError(f"MLFLOW_TRACKING_URI names a server. Open {self} in a browser.")
        if self.file and not self.file.exists():
            raise InputError(f"There is no {self.file}. Run this where you trained, or set MLFLOW_TRACKING_URI.")
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError as error:
            raise InputError(f"Port {port} is not free. Choose another with --port.") from error

        privacy.silence_mlflow()
        os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_BACKEND_STORE_URI=self.uri)
        print(f"MLflow is starting at http://{LOOPBACK}:{port}. Ctrl-C stops it.", flush=True)
        command = [sys.executable, "-m", "mlflow", "server"]
        command += ["--host", LOOPBACK]
        command += ["--port", str(port)]
        command += ["--workers", "1"]
        command += ["--uvicorn-opts", "--log-level warning"]
        os.execv(sys.executable, command)


def _program() -> str:
    """Return what starts hardneg in a shell: its name or, if that is not on the PATH, the path that started it."""
    started_as = sys.argv[0]
    if not shutil.which("hardneg") and Path(started_as).name == "hardneg":
        return shlex.quote(started_as)
    return "hardneg"
