"""A picture's file as the upright sRGB pixels that a viewer shows. Only this imports Pillow."""

import base64
import io
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, product
from typing import Any

import numpy as np
from PIL import (
    ExifTags,
    GifImagePlugin,
    Image,
    ImageChops,
    ImageCms,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from moeray.cluster.saved_text import PICTURE_BYTES
from moeray.workers.errors import UserError

MOST_PIXELS = 64 << 20
MOST_SIDE = 65_535  # as in a JPEG. Resizing a longer strip takes gigabytes.
MOST_READS = 500_000  # Pillow goes through a file's chunks in Python, however small they are
MOST_SCANS = 1000  # each is a pass over a progressive JPEG's pixels, and ten are usual

# By a file's first bytes, since clients often declare the wrong type.
_READERS: dict[re.Pattern[bytes], Any] = {
    re.compile(rb"\x89PNG\r\n\x1a\n"): PngImagePlugin.PngImageFile,
    re.compile(rb"\xff\xd8\xff"): JpegImagePlugin.JpegImageFile,
    re.compile(rb"(?s)RIFF....WEBP"): WebPImagePlugin.WebPImageFile,
    re.compile(rb"GIF8[79]a"): GifImagePlugin.GifImageFile,
}
_DATA_URL = re.compile(r"(?i)data:[^,]{0,999};base64,")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TURNS = {  # that undo each EXIF orientation; from 5 on, they swap the sides
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # editors save more metadata than Pillow's default allows
warnings.filterwarnings("ignore", module=r"PIL\.")  # about a client's metadata


def size_of(url: str) -> tuple[int, int]:
    """Its width and height when upright. No pixel is decoded."""
    with _opened(url) as picture:
        return picture.size[::-1] if _orientation(picture) >= 5 else picture.size


def decoded(url: str) -> Image.Image:
    """Its first frame, with white behind whatever is transparent."""
    with _opened(url) as picture:
        turn, profile = _TURNS.get(_orientation(picture)), picture.info.get("icc_profile")
        colours, alpha = _colours_and_alpha(picture)
    del picture  # each step from here on frees the one before
    colours = _in_srgb(colours, profile)
    if alpha is not None:
        colours = Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha)
    return colours if turn is None else colours.transpose(turn)


class _File(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        if self.reads > MOST_READS:
            raise ValueError("too many chunks")
        return super().read(size)


@contextmanager
def _opened(url: str) -> Iterator[Image.Image]:
    data = _file_in(url)
    reader = next((reader for start, reader in _READERS.items() if start.match(data)), None)
    if reader is None:
        raise UserError("This image is not a PNG, JPEG, WebP or GIF. Save it as one of those.")
    too_large = f"over the limit of {MOST_PIXELS:,} pixels, or {MOST_SIDE:,} a side. Scale it down."
    try:
        picture = reader(_File(data))
        if picture.width * picture.height > MOST_PIXELS or max(picture.size) > MOST_SIDE:
            raise UserError(f"This image is {picture.width} x {picture.height}, {too_large}")
        if picture.info.get("progressive") and data.count(b"\xff\xda") > MOST_SCANS:
            raise ValueError("too many scans")
        if reader is PngImagePlugin.PngImageFile:
            _go_through_chunks(_File(data), picture)
        yield picture
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"This image is {too_large}") from None
    except Exception:  # Pillow has no one type for a bad file, and its messages may quote the file
        raise UserError(
            f"This {reader.format} image is damaged or cut short. Save it again."
        ) from None


def _file_in(url: str) -> bytes:
    if not (head := _DATA_URL.match(url)):
        raise UserError("This image is not in base64. Send it as data:image/png;base64,iVBOR...")
    text = url[head.end() :].encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if (size := len(text) * 3 // 4) > PICTURE_BYTES:
        raise UserError(
            f"This image has {size:,} bytes, over the limit of {PICTURE_BYTES >> 20} MiB. "
            "Scale it down, or save it as a JPEG."
        )
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise UserError("This image's data is not valid base64. Encode it again.") from None


def _go_through_chunks(png: _File, picture: Image.Image) -> None:
    """Pillow skips the pixels' checksums, and finds EXIF that follows them only by decoding."""
    png.seek(8)
    while len(head := png.read(8)) == 8 and head[4:] != b"IEND":
        length, kind = struct.unpack(">I4s", head)
        body, checksum = png.read(length), int.from_bytes(png.read(4))
        if kind == b"IDAT" and zlib.crc32(body, zlib.crc32(kind)) != checksum:
            raise ValueError("wrong checksum")
        if kind == b"eXIf":
            picture.info["exif"] = body


def _orientation(picture: Image.Image) -> int:
    with suppress(Exception):  # viewers ignore broken metadata too
        # A PNG's own method would decode it.
        if (orientation := Image.Image.getexif(picture)[ExifTags.Base.Orientation]) in _TURNS:
            return orientation
    return 1


def _colours_and_alpha(picture: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours are grey, RGB or CMYK, in 8 bits."""
    picture.load()
    if picture.mode == "I;16":  # Pillow would clip it, and not scale it
        levels, clear = np.asarray(picture), picture.info.get("transparency")
        opaque = None if clear is None else Image.fromarray(levels != clear)
        return Image.fromarray((levels >> 8).astype(np.uint8)), opaque
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(picture.mode, "RGB")
    return picture.convert(mode), alpha


def _in_srgb(colours: Image.Image, profile: bytes | None) -> Image.Image:
    with suppress(OSError, ImageCms.PyCMSError):  # as viewers ignore a profile that is broken
        if profile:
            own, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(own, srgb, colours.mode, "RGB")
            if not _only_rounds(transform, colours.mode):
                return transform.apply(colours)
    return colours if colours.mode == "RGB" else colours.convert("RGB")


def _only_rounds(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """As from another maker's sRGB. Names do not tell: linear profiles are called sRGB too."""
    lattice = bytes(chain.from_iterable(product(range(0, 256, 17), repeat=3)))
    probe = Image.frombytes("RGB", (len(lattice) // 3, 1), lattice).convert(mode)
    change = ImageChops.difference(transform.apply(probe), probe.convert("RGB"))
    return np.asarray(change).max() <= 1
