"""Finding the pictures in a request's JSON, whichever API it came by."""

from collections.abc import Iterator
from typing import Any

from moeray.cluster.api.requests.content import is_image
from moeray.cluster.fields import Json
from moeray.cluster.offload import checkpoint
from moeray.cluster.text.pictures import BadPicture, Picture, mark

MOST_PICTURES = 1024

_HISTORIES = ("messages", "input")
_HOLDERS = ("content", "output", "source")  # and not a call's arguments, which stay as they are
_TEXT_ONLY = ("system", "developer", "assistant")  # templates refuse a picture there, or drop it


def take_pictures(body: Any) -> list[Picture]:
    """Turns each into a part of text that holds its mark. Copies of a picture have one mark.

    A link stays, and is then a part like any other that the model cannot read.
    """
    pictures: list[Picture] = []
    indices: dict[str, int] = {}
    for where, part in _images_in(body, _HISTORIES, ""):
        if not (url := _data_url(part)):
            continue
        if len(pictures) == MOST_PICTURES:
            why = f"A request may hold {MOST_PICTURES:,} images. Leave out older ones."
            raise BadPicture(where, why)
        pictures.append(Picture(where, url))
        part.clear()
        part |= {"type": "text", "text": mark(indices.setdefault(url, len(pictures) - 1))}
    return pictures


def _images_in(node: Any, keys: tuple[str, ...], path: str) -> Iterator[tuple[str, Json]]:
    for key in keys if isinstance(node, dict) else ():
        held = node.get(key)
        for at, item in enumerate(held if isinstance(held, list) else [held]):
            checkpoint()
            if isinstance(item, dict) and item.get("role") not in _TEXT_ONLY:
                where = f"{path}{key}.{at}" if isinstance(held, list) else f"{path}{key}"
                if keys is _HOLDERS and is_image(item):
                    yield where, item
                else:
                    yield from _images_in(item, _HOLDERS, f"{where}.")


def _data_url(part: Json) -> str:
    match part:
        case {"source": {"data": str(data)}} | {"data": str(data)}:  # the second is MCP's
            return data if data.startswith("data:") else f"data:;base64,{data}"
        case {"image_url": {"url": str(url)} | str(url)} | {"source": {"url": str(url)}}:
            return url if url[:5].lower() == "data:" else ""
    return ""
