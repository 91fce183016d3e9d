"""Decodes a picture file to upright 8-bit RGB, whatever its depth and however damaged its metadata."""

import io
import struct
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

Bits = Literal["auto", 8, 10, 12, 14, 16]  # how many of a 16-bit picture's bits hold data

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
JPEG_SIGNATURE = b"\xff\xd8"
JPEG_SCAN = 0xDA
JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE} - {0xEE}  # Adobe's segment says how the colours are coded


def open_rgb(path: str | Path, bits: Bits = "auto", at_least: int | None = None) -> Image.Image:
    """Return a picture in 8-bit RGB, turned upright, on white where it is transparent.

    Args:
        path: The file.
        bits: For a picture of 16 bits, how many hold data. `auto` takes the fewest of 8, 10, 12 and 16 that fit.
        at_least: If given, a JPEG may be decoded smaller, which is faster, down to this many pixels a side.
    """
    data = Path(path).read_bytes()
    try:
        return _decoded(data, bits, at_least)
    except Image.DecompressionBombError:
        raise
    except Exception:  # Pillow raises every kind for metadata that it cannot parse
        bare = _without_metadata(data)
        if bare == data:
            raise
        return _decoded(bare, bits, at_least)


def _decoded(data: bytes, bits: Bits, at_least: int | None) -> Image.Image:
    try:
        file = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise ValueError("it is no picture in a known format") from None
    with file:
        if at_least:
            file.draft("RGB", (at_least, at_least))
        deep_colour = file.format == "PNG" and file.mode in ("RGB", "RGBA") and data[24] == 16 and bits != 16
        file.load()
        image: Image.Image = _deep_colours(file, data, bits) if deep_colour else file
        with suppress(Exception):  # a damaged orientation is none
            image = ImageOps.exif_transpose(image)
        return _as_rgb(image, bits)


def _as_rgb(image: Image.Image, bits: Bits) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray(_to_bytes(np.asarray(image).clip(0, 65_535), bits))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _deep_colours(high: Image.Image, data: bytes, bits: Bits) -> Image.Image:
    """Pillow keeps only the high byte of a 16-bit colour. Told that it is little-endian, it gives the low one."""
    with Image.open(io.BytesIO(data)) as low:
        if low.tile[0].args not in ("RGB;16B", "RGBA;16B"):
            return high
        low.tile = [tile._replace(args=f"{high.mode};16L") for tile in low.tile]
        levels = np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)
    channels = [_to_bytes(levels[..., :3], bits)]
    if high.mode == "RGBA":
        channels.append(_to_bytes(levels[..., 3:], "auto"))
    image = Image.fromarray(np.concatenate(channels, axis=2))
    image.info = {key: value for key, value in high.info.items() if key != "transparency"}
    return image


def _to_bytes(levels: np.ndarray, bits: Bits) -> np.ndarray:
    depth = _depth(levels) if bits == "auto" else bits
    return (levels >> (depth - 8)).clip(0, 255).astype(np.uint8)


def _depth(levels: np.ndarray) -> int:
    widened_bytes = not (levels % 257).any()  # as editors turn 8 bits into 16
    needed = 16 if widened_bytes else int(levels.max()).bit_length()
    return next(depth for depth in (8, 10, 12, 16) if depth >= needed)


def _without_metadata(data: bytes) -> bytes:
    """A PNG or a JPEG with only the parts that make its pixels. Any other file stays as it is."""
    kept = []
    if data.startswith(PNG_SIGNATURE):
        at = len(PNG_SIGNATURE)
        while at + 8 <= len(data):
            size, kind = struct.unpack_from(">I4s", data, at)
            if kind in PNG_PIXEL_CHUNKS:
                kept.append(data[at : at + size + 12])
            at += size + 12
        return PNG_SIGNATURE + b"".join(kept)
    if data.startswith(JPEG_SIGNATURE):
        at = len(JPEG_SIGNATURE)
        while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != JPEG_SCAN:
            end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
            if data[at + 1] not in JPEG_METADATA:
                kept.append(data[at:end])
            at = end
        return JPEG_SIGNATURE + b"".join(kept) + data[at:]
    return data


# Pillow warns of each damaged tag that it passes over.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg|Png)ImagePlugin")
