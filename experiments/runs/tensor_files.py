"""Stores tensors as safetensors, with a JSON header and a checksum. Loading such a file runs no code."""

import json
import zlib
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from hardneg.experiments import migrations
from hardneg.experiments.io.json_files import refuse_newer
from hardneg.experiments.io.storage import Storage
from hardneg.miners import InputError

FORMAT = 2  # of a checkpoint
WEIGHTS_FORMAT = 1  # of a file of weights alone
SIZE_BYTES = 8  # a file begins with the size of its header
LONGEST_HEADER = 100_000_000  # safetensors' own limit

Tensors = dict[str, Tensor]


class DamagedCheckpoint(InputError):
    """A file that is cut short, or whose bytes have changed."""


def write_tensors(storage: Storage, path: str, tensors: Tensors, header: dict[str, Any], file_format: int) -> None:
    """Write a file of tensors, whole or not at all.

    Args:
        storage: The folder.
        path: The file's path in it.
        tensors: On any device.
        header: Anything that JSON can hold.
        file_format: The version that the file declares.
    """
    copies = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
    header = header | {"format": file_format, "crc32": _checksum(copies)}
    storage.write(path, safetensors.torch.save(copies, {"hardneg": json.dumps(header)}))


def read_tensors(storage: Storage, path: str) -> tuple[Tensors, dict[str, Any]]:
    """Return a file's tensors, on the CPU, and its header.

    Raises:
        DamagedCheckpoint: If the file is not as it was written.
        InputError: If it cannot be read, or has a newer format.
    """
    data = storage.read(path)
    header, checksum = _parse_header(data, f"{storage}/{path}")
    with suppress(SafetensorError):
        tensors = safetensors.torch.load(data)
        if checksum in (None, _checksum(tensors)):
            return tensors, header
    raise DamagedCheckpoint(f"{storage}/{path} is damaged.")


def read_header(storage: Storage, path: str) -> dict[str, Any]:
    """Return a file's header, without reading its tensors."""
    size = int.from_bytes(storage.read(path, SIZE_BYTES), "little")
    start = storage.read(path, SIZE_BYTES + min(size, LONGEST_HEADER))
    return _parse_header(start, f"{storage}/{path}")[0]


def _checksum(tensors: Tensors) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def _parse_header(data: bytes, name: str) -> tuple[dict[str, Any], int | None]:
    """The header's content, and the tensors' checksum, which is optional."""
    size = int.from_bytes(data[:SIZE_BYTES], "little")
    try:
        header = json.loads(json.loads(data[SIZE_BYTES : SIZE_BYTES + size])["__metadata__"]["hardneg"])
        stored_format = header.pop("format")
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{name} is damaged.") from error
    refuse_newer(stored_format, FORMAT, name)
    checksum = header.pop("crc32", None)
    return migrations.checkpoint_header(header, stored_format), checksum
