"""Pictures' files, and the parts that each API sends them in."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def noise(width=16, height=8, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def chunk(kind, body=b""):
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, rows=b"", depth=8, colour=2, before=b"", after=b""):
    """Written without Pillow. With no `rows`, it has a sound header and cannot be decoded."""
    header = chunk(b"IHDR", struct.pack(">2I5B", width, height, depth, colour, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND")


def part(path, data):
    if path == "/v1/messages":
        source = {"type": "base64", "media_type": "image/png", "data": url(data).split(",")[1]}
        return {"type": "image", "source": source}
    if path == "/v1/responses":
        return {"type": "input_image", "image_url": url(data), "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url(data)}}
