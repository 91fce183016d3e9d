"""A folder on a disk or in an object store, whose files appear whole or not at all."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout
from pyarrow import ArrowException, fs

from hardneg.experiments.io.lease import leased
from hardneg.miners import InputError

# A password may hold any character. What follows a colon is none if it is a port.
CREDENTIALS = r"://(?:[^/?:@]*:(?!\d+[/?])(?:[^?]*@|.*?@)|[^/?]*@)"


def redacted(uri: str) -> str:
    """A URI without the user, the password or the query, any of which may be a secret."""
    return re.sub(CREDENTIALS, "://", uri).partition("?")[0] if "://" in uri else uri


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once it is complete and on the disk."""
    with replacing_together([path]) as (scratch,):
        yield scratch


@contextmanager
def replacing_together(
    paths: Sequence[Path], before_renaming: Callable[[], None] = lambda: None
) -> Iterator[list[Path]]:
    """Scratch files that take the places of `paths`, in order, once all are complete and on the disk.

    Raises:
        InputError: If one cannot be written. The old files are then as they were.
    """
    scratches = [path.with_name(f".{path.name}.partial") for path in paths]
    try:
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        yield scratches
        for scratch in scratches:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        before_renaming()
        for scratch, path in zip(scratches, paths, strict=True):
            scratch.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {paths[0]}: {error.strerror or error}.") from error
    finally:
        for scratch in scratches:
            with suppress(OSError):
                scratch.unlink()


class Storage:
    """A path, or a URI that Arrow knows, such as `s3://bucket/run`."""

    def __init__(self, location: str | Path) -> None:
        location = str(location)
        self.location = location if "://" in location else str(Path(location).expanduser().absolute())

    def __str__(self) -> str:
        return redacted(self.location).rstrip("/")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.location,)

    @cached_property
    def root(self) -> tuple[fs.FileSystem, str]:
        """Arrow's file system, and the folder's path in it."""
        if "://" not in self.location:
            return fs.LocalFileSystem(), self.location
        try:
            return fs.FileSystem.from_uri(self.location)
        except (ArrowException, OSError, ValueError) as error:
            raise InputError(f"Cannot use {self}: {str(error).replace(self.location, str(self))}") from None

    @property
    def local(self) -> Path | None:
        system, root = self.root
        return Path(root) if isinstance(system, fs.LocalFileSystem) else None

    def inside(self, name: str) -> Storage:
        place, mark, options = self.location.partition("?") if "://" in self.location else (self.location, "", "")
        return Storage(f"{place.rstrip('/')}/{name}{mark}{options}")

    def on_disk(self) -> Path:
        if self.local is None:
            raise InputError(f"This command needs a folder on a disk, not {self}.")
        return self.local

    def names(self, folder: str = "") -> list[str]:
        with self._at(folder, "list") as (system, path):
            return sorted(info.base_name for info in system.get_file_info(fs.FileSelector(path, allow_not_found=True)))

    def refuse_to_replace(self, names: list[str], overwrite: bool) -> list[str]:
        """Those of `names` that exist, if they may be replaced."""
        taken = [name for name in names if name in self.names()]
        if taken and not overwrite:
            raise InputError(f"{self}/{taken[0]} exists. Choose another --out, or add --overwrite.")
        return taken

    def read(self, name: str, most: int | None = None) -> bytes:
        with self._at(name, "read") as (system, path), system.open_input_stream(path, None) as file:
            return file.read(most)

    def write(self, name: str, data: bytes) -> None:
        if self.local:
            with replacing(self.local / name) as scratch:
                scratch.write_bytes(data)
        else:  # an object store shows a file only once its upload is complete
            with self._at(name, "write") as (system, path), system.open_output_stream(path) as file:
                file.write(data)

    def delete(self, name: str) -> None:
        with self._at(name, "delete") as (system, path):
            if system.get_file_info(path).type == fs.FileType.Directory:
                system.delete_dir(path)
            else:
                system.delete_file(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out of the folder. The lock is freed if its holder dies."""
        busy = InputError(f"Another command is writing {self}. Wait for it, or choose another --out.")
        if not self.local:
            with leased(self, busy):
                yield
            return
        try:
            held = FileLock(self.local / ".lock").acquire(timeout=0)
        except Timeout:
            raise busy from None
        except OSError as error:
            raise InputError(f"Cannot write {self}: {error.strerror}.") from error
        with held:
            yield

    @contextmanager
    def _at(self, name: str, verb: str) -> Iterator[tuple[fs.FileSystem, str]]:
        system, root = self.root
        try:
            yield system, f"{root}/{name}".rstrip("/")
        except (OSError, ArrowException) as error:
            raise InputError(f"Cannot {verb} {self}/{name}: {error}") from error
