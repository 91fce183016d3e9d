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

AUTO_DEPTHS = (8, 10, 12, 14, 16)
MAX_16_BIT = 65_535
WIDENING_FACTOR = 257  # editors turn 8 bits into 16 by multiplying by this, which takes 255 to 65,535

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
PNG_DEPTH_POSITION = 24  # the byte of the file that gives the bits of a channel
PNG_CHUNK_HEADER = struct.Struct(">I4s")  # the length of the chunk's data, and its kind
PNG_CHECKSUM_BYTES = 4

JPEG_SIGNATURE = b"\xff\xd8"
JPEG_SEGMENT_HEADER = struct.Struct(">BBH")  # a prefix, a marker, and the length of what follows those two bytes
JPEG_PREFIX = 0xFF
JPEG_SCAN = 0xDA  # the marker after which the pixels begin
# The markers of the application segments and of comments. Adobe's segment is kept, as it says how colours are coded.
JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE} - {0xEE}


def open_rgb(path: str | Path, bits: Bits = "auto", at_least: int | None = None) -> Image.Image:
    """Return a picture in 8-bit RGB, turned upright, on white where it is transparent.

    Args:
        path: The file.
        bits: For a picture of 16 bits, how many hold data. `auto` takes the fewest of 8, 10, 12, 14 and 16 that fit.
        at_least: If given, a JPEG may be decoded smaller, which is faster, down to this many pixels a side.

    Raises:
        OSError: If the file cannot be read, or its pixels are damaged.
        ValueError: If it is no picture, or has floating-point pixels.
        PIL.Image.DecompressionBombError: If it has too many pixels to decode safely.
    """
    data = Path(path).read_bytes()
    try:
        return _decode(data, bits, at_least)
    except Image.DecompressionBombError:
        raise
    except Exception:  # Pillow raises errors of every kind for metadata that it cannot parse
        stripped = _without_metadata(data)
        if stripped == data:
            raise
        return _decode(stripped, bits, at_least)


def _decode(data: bytes, bits: Bits, at_least: int | None) -> Image.Image:
    try:
        file = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise ValueError("it is no picture in a known format") from None
    with file:
        if at_least:
            file.draft("RGB", (at_least, at_least))
        is_colour_png = file.format == "PNG" and file.mode in ("RGB", "RGBA")
        needs_low_bytes = is_colour_png and data[PNG_DEPTH_POSITION] == 16 and bits != 16
        file.load()
        image: Image.Image = _rescale_16_bit_colours(file, data, bits) if needs_low_bytes else file
        with suppress(Exception):  # a damaged orientation tag is ignored
            image = ImageOps.exif_transpose(image)
        return _as_rgb(image, bits)


def _as_rgb(image: Image.Image, bits: Bits) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray(_to_bytes(np.asarray(image).clip(0, MAX_16_BIT), bits))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _rescale_16_bit_colours(high_bytes: Image.Image, data: bytes, bits: Bits) -> Image.Image:
    """Return a 16-bit colour PNG in 8 bits, scaled by the range that its data uses.

    Pillow keeps only the high byte of each colour. Told that the file is little-endian, it gives the low byte instead.
    """
    with Image.open(io.BytesIO(data)) as low_bytes:
        if low_bytes.tile[0].args not in ("RGB;16B", "RGBA;16B"):
            return high_bytes
        low_bytes.tile = [tile._replace(args=f"{high_bytes.mode};16L") for tile in low_bytes.tile]
        levels = (np.asarray(high_bytes).astype(np.uint16) << 8) | np.asarray(low_bytes)
    channels = [_to_bytes(levels[..., :3], bits)]
    if high_bytes.mode == "RGBA":
        channels.append(_to_bytes(levels[..., 3:], "auto"))
    image = Image.fromarray(np.concatenate(channels, axis=2))
    image.info = {key: value for key, value in high_bytes.info.items() if key != "transparency"}
    return image


def _to_bytes(levels: np.ndarray, bits: Bits) -> np.ndarray:
    """Return the highest 8 of the bits that hold data."""
    depth = _depth(levels) if bits == "auto" else bits
    return (levels >> (depth - 8)).clip(0, 255).astype(np.uint8)


def _depth(levels: np.ndarray) -> int:
    """Return how many bits of these 16-bit levels seem to hold data."""
    was_widened_from_8_bits = not (levels % WIDENING_FACTOR).any()
    needed = 16 if was_widened_from_8_bits else int(levels.max()).bit_length()
    return next(depth for depth in AUTO_DEPTHS if depth >= needed)


def _without_metadata(data: bytes) -> bytes:
    """Return a PNG or a JPEG with only the parts that make its pixels. Any other file stays as it is."""
    if data.startswith(PNG_SIGNATURE):
        return _png_without_metadata(data)
    if data.startswith(JPEG_SIGNATURE):
        return _jpeg_without_metadata(data)
    return data


def _png_without_metadata(data: bytes) -> bytes:
    kept = [PNG_SIGNATURE]
    start = len(PNG_SIGNATURE)
    while start + PNG_CHUNK_HEADER.size <= len(data):
        length, kind = PNG_CHUNK_HEADER.unpack_from(data, start)
        end = start + PNG_CHUNK_HEADER.size + length + PNG_CHECKSUM_BYTES
        if kind in PNG_PIXEL_CHUNKS:
            kept.append(data[start:end])
        start = end
    return b"".join(kept)


def _jpeg_without_metadata(data: bytes) -> bytes:
    kept = [JPEG_SIGNATURE]
    start = len(JPEG_SIGNATURE)
    while start + JPEG_SEGMENT_HEADER.size <= len(data):
        prefix, marker, length = JPEG_SEGMENT_HEADER.unpack_from(data, start)
        if prefix != JPEG_PREFIX or marker == JPEG_SCAN:
            break
        end = start + 2 + length
        if marker not in JPEG_METADATA:
            kept.append(data[start:end])
        start = end
    kept.append(data[start:])
    return b"".join(kept)


# Pillow warns of each damaged tag that it passes over.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg|Png)ImagePlugin")
