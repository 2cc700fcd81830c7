"""Resizing, padding and cutting a picture, as the model's own processor does."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from moeray.workers.errors import UserError
from moeray.workers.spec import Cut, Padded, Rounded, VisionSpec

if TYPE_CHECKING:  # a server that gets no picture never imports Pillow
    from PIL.Image import Image

Size: TypeAlias = tuple[int, int]  # width and height, in pixels
PIXEL_BYTES = 1 << 30
_LANCZOS, _BICUBIC = 1, 3  # as Pillow numbers its filters
_MOST_ASPECT = 200
_EDGE = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tile:
    rows: int  # of tokens
    columns: int
    width: int
    height: int
    pixels: bytes  # RGB, row by row


@dataclass(frozen=True)
class Tiled:
    """In a prompt, the template's one placeholder becomes the first text, a placeholder for each
    token of the first tile, the next text, and so on. Special tokens in the texts are meant."""

    tiles: tuple[Tile, ...]
    texts: tuple[str, ...]  # one more


def tiles(spec: VisionSpec, picture: "Image") -> Tiled:
    """`picture` is RGB."""
    texts, _ = layout(spec, *picture.size)
    scaled, whole = _sizes(spec, picture.size)
    if isinstance(spec.sizing, Cut):
        picture, side = picture.resize(scaled, _LANCZOS), spec.sizing.tile_side
        picture = picture.resize(whole, _LANCZOS)
        parts = [picture.crop((x, y, x + side, y + side)) for x, y in _corners(whole, side)]
        parts.append(picture.resize((side, side), _LANCZOS))
    else:
        parts = [picture.resize(scaled, _BICUBIC).crop((0, 0, *whole))]
    side = spec.token_side
    found = (Tile(p.height // side, p.width // side, *p.size, p.tobytes()) for p in parts)
    return Tiled(tuple(found), texts)


def layout(spec: VisionSpec, width: int, height: int) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The texts of such a picture, and the number of tokens in each of its tiles."""
    _, whole = _sizes(spec, (width, height))
    if not isinstance(spec.sizing, Cut):
        return ("", ""), (math.prod(whole) // spec.token_side**2,)
    side = spec.sizing.tile_side
    texts = [
        "\n" * (y > 0 and x == 0) + f"{_EDGE}<row_{y // side + 1}_col_{x // side + 1}>"
        for x, y in _corners(whole, side)
    ]
    texts.append("\n\n" * bool(texts) + f"{_EDGE}<global-img>")
    return (*texts, _EDGE), (most_tile_tokens(spec),) * len(texts)


def capped(spec: VisionSpec, tokens: int) -> VisionSpec:
    """Its pictures have at most that many placeholders, or are one tile if they are cut."""
    if not isinstance(cut := spec.sizing, Cut):
        return replace(spec, most_tokens=tokens)
    along = math.isqrt(max(tokens // most_tile_tokens(spec) - 1, 1))
    longest = min(cut.longest_side, along * cut.tile_side)
    return replace(spec, sizing=replace(cut, longest_side=longest))


def most_tile_tokens(spec: VisionSpec) -> int:
    match spec.sizing:
        case Rounded(_, pixels):
            most = max(pixels // spec.token_side**2, _MOST_ASPECT)
        case Padded(patches, along):  # each side may gain a token, and a part of a patch
            spare = spec.merge + 1
            most = (along + spare) * (patches // along + 1 + spare) // spec.merge**2
        case Cut(_, side):
            most = (side // spec.token_side) ** 2
    return min(most, spec.most_tokens or most)


def pixel_bytes(spec: VisionSpec, context: int) -> int:
    """The router's room for tiles. Those that fill one context always fit."""
    return max(PIXEL_BYTES, context * 3 * spec.token_side**2)


def _sizes(spec: VisionSpec, size: Size) -> tuple[Size, Size]:
    """What a picture is scaled to, and then its size in whole tokens or tiles."""
    scaled, whole = _own_sizes(spec, size)
    most, side = most_tile_tokens(spec), spec.token_side
    if not isinstance(spec.sizing, Cut) and math.prod(whole) > most * side**2:
        columns = min(max(math.isqrt(most * size[0] // size[1]), 1), most)
        rows = min(max(round(columns * size[1] / size[0]), 1), most // columns)
        scaled = whole = columns * side, rows * side
    return scaled, whole


def _own_sizes(spec: VisionSpec, size: Size) -> tuple[Size, Size]:
    match spec.sizing:
        case Rounded() as bounds:
            rounded = _rounded(size, spec.token_side, bounds)
            return rounded, rounded
        case Padded(most, along):
            patches = math.prod(max(length // spec.patch, 1) for length in size)
            scale = min(1.0, math.sqrt(most / patches), along * spec.patch / max(size))
            width, height = (max(int(length * scale), 1) for length in size)
            return (width, height), (_up(width, spec.token_side), _up(height, spec.token_side))
        case Cut(longest, side):
            short = max(_up(_shorter_side(size, longest), 2), 1)
            scaled = (longest, short) if size[0] >= size[1] else (short, longest)
            long = _up(longest, side)
            short = _up(max(_shorter_side(scaled, long), 1), side)
            return scaled, (long, short) if scaled[0] >= scaled[1] else (short, long)


def _up(length: float, step: int) -> int:
    return math.ceil(length / step) * step


def _shorter_side(size: Size, longer: int) -> int:
    aspect = size[0] / size[1]
    return int(longer / aspect if aspect >= 1 else longer * aspect)


def _rounded(size: Size, step: int, bounds: Rounded) -> Size:
    if max(size) > _MOST_ASPECT * min(size):
        raise UserError(
            f"It is {size[0]} x {size[1]} pixels, and this model takes no picture with one side "
            f"over {_MOST_ASPECT} times the other. Crop it."
        )
    width, height = (round(length / step) * step for length in size)
    if width * height > bounds.most_pixels:
        excess = math.sqrt(math.prod(size) / bounds.most_pixels)
        width, height = (max(math.floor(length / excess / step), 1) * step for length in size)
    elif width * height < bounds.least_pixels:
        gain = math.sqrt(bounds.least_pixels / math.prod(size))
        width, height = (_up(length * gain, step) for length in size)
    return width, height


def _corners(whole: Size, side: int) -> list[tuple[int, int]]:
    """Of the tiles, row by row. A picture that fits in one has only its overview."""
    corners = [(x, y) for y in range(0, whole[1], side) for x in range(0, whole[0], side)]
    return corners if len(corners) > 1 else []
