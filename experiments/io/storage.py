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

# The user and password in a URI. A password may hold any character, but digits after a colon may be a port instead.
CREDENTIALS = r"://(?:[^/?:@]*:(?!\d+[/?])(?:[^?]*@|.*?@)|[^/?]*@)"


def redacted(uri: str) -> str:
    """Return a URI without the user, the password or the query, any of which may be a secret."""
    return re.sub(CREDENTIALS, "://", uri).partition("?")[0] if "://" in uri else uri


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file, which takes the place of `path` once the block has ended and it is on the disk.

    Raises:
        InputError: If it cannot be written. The old file is then as it was.
    """
    with replacing_together([path]) as (scratch,):
        yield scratch


@contextmanager
def replacing_together(
    paths: Sequence[Path], before_renaming: Callable[[], None] = lambda: None
) -> Iterator[list[Path]]:
    """Yield a scratch file for each path. They take the paths' places, in order, once all are complete and on the disk.

    Args:
        paths: The files to write, all in one folder, which is made if need be.
        before_renaming: Is called once all are on the disk, before the first is renamed.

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
    """A folder on a disk or in an object store. A failure to read or write it raises `InputError`.

    Args:
        location: A path, or a URI that Arrow knows, such as `s3://bucket/run`.

    Attributes:
        location: The absolute path or the URI. It may hold secrets, so messages show `str(storage)` instead.
    """

    def __init__(self, location: str | Path) -> None:
        location = str(location)
        self.location = location if "://" in location else str(Path(location).expanduser().absolute())

    def __str__(self) -> str:
        """Return the location without any secrets."""
        return redacted(self.location).rstrip("/")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle only the location, so that each process opens its own file system."""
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
        """The folder's path if it is on a disk, or None if it is in an object store."""
        system, root = self.root
        return Path(root) if isinstance(system, fs.LocalFileSystem) else None

    def inside(self, name: str) -> Storage:
        """Return the subfolder `name`, with the same URI options. It need not exist."""
        if "://" not in self.location:
            return Storage(f"{self.location.rstrip('/')}/{name}")
        address, question_mark, options = self.location.partition("?")
        return Storage(f"{address.rstrip('/')}/{name}{question_mark}{options}")

    def on_disk(self) -> Path:
        """Return the folder's path, or raise `InputError` if it is in an object store."""
        if self.local is None:
            raise InputError(f"This command needs a folder on a disk, not {self}.")
        return self.local

    def names(self, folder: str = "") -> list[str]:
        """Return the sorted names in this folder or in its subfolder `folder`. A missing folder has none."""
        with self._accessing(folder, "list") as (system, path):
            return sorted(info.base_name for info in system.get_file_info(fs.FileSelector(path, allow_not_found=True)))

    def refuse_to_replace(self, names: list[str], overwrite: bool) -> list[str]:
        """Return those of the files `names` that exist already.

        Raises:
            InputError: If there is one, and `overwrite` is False.
        """
        taken = [name for name in names if name in self.names()]
        if taken and not overwrite:
            raise InputError(f"{self}/{taken[0]} exists. Choose another --out, or add --overwrite.")
        return taken

    def read(self, name: str, most: int | None = None) -> bytes:
        """Return the bytes of the file `name`: all of them, or the first `most`."""
        with self._accessing(name, "read") as (system, path), system.open_input_stream(path, None) as file:
            return file.read(most)

    def write(self, name: str, data: bytes) -> None:
        """Write `data` as the file `name`, whole or not at all."""
        if self.local:
            with replacing(self.local / name) as scratch:
                scratch.write_bytes(data)
        else:  # an object store shows a file only once its upload is complete
            with self._accessing(name, "write") as (system, path), system.open_output_stream(path) as file:
                file.write(data)

    def delete(self, name: str) -> None:
        """Delete the file `name`, or the subfolder with all that it holds."""
        with self._accessing(name, "delete") as (system, path):
            if system.get_file_info(path).type == fs.FileType.Directory:
                system.delete_dir(path)
            else:
                system.delete_file(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out of the folder for the length of a `with` block. The lock is freed if its holder dies.

        Raises:
            InputError: If another command holds the lock.
        """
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
    def _accessing(self, name: str, verb: str) -> Iterator[tuple[fs.FileSystem, str]]:
        """Yield the file system and the path of `name`. Failures become `InputError`, worded with `verb`."""
        system, root = self.root
        try:
            yield system, f"{root}/{name}".rstrip("/")
        except (OSError, ArrowException) as error:
            raise InputError(f"Cannot {verb} {self}/{name}: {error}") from error
