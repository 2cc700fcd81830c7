"""Seconds to the first token for a picture, over HTTP, from any OpenAI-compatible servers.

    python -m benchmarks.images moeray="moeray serve MODEL" \\
        llama.cpp="llama-server -m MODEL --mmproj TOWER -np 1 -c 4096"

Each picture shows another word on another background, so no cache helps. The first is timed apart,
since a server may load its tower then. A run fails if a reply lacks the word, which takes a trained
model. The machine should be otherwise idle.
"""

import argparse
import base64
import io
import random
import sys
from collections.abc import Iterator

from PIL import Image, ImageDraw, ImageFont

from benchmarks.chat import chat
from benchmarks.compare import SECONDS, Figure, compare, parser_for
from benchmarks.launch import launched
from tests.e2e.server import Service

WORDS = "GARDEN", "WINTER", "COFFEE", "PLANET", "BRIDGE", "SILVER"


def data_url(word: str, size: tuple[int, int]) -> str:
    picture = Image.new("RGB", size, tuple(random.choices(range(225, 256), k=3)))
    font, middle = ImageFont.load_default(size[0] // 8), (size[0] / 2, size[1] / 2)
    ImageDraw.Draw(picture).text(middle, word, "black", font, anchor="mm")
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def first_token(server: Service, word: str, size: tuple[int, int]) -> float:
    content = [
        {"type": "image_url", "image_url": {"url": data_url(word, size)}},
        {"type": "text", "text": "What word is written in the image?"},
    ]
    reply = chat(server, content, 16)
    if word not in reply.text.upper():
        sys.exit(f"The picture says {word}, but the reply is {reply.text!r}.")
    return reply.arrivals[0]


def measure(command: list[str], args: argparse.Namespace) -> Iterator[Figure]:
    size = tuple(map(int, args.size.split("x")))
    with launched(command, "Hello") as server:  # with a tower, llama-server takes no token ids
        first, *later = (first_token(server, word, size) for word in WORDS[: args.repeats + 1])
    yield "the first picture", SECONDS, first
    yield "a later one", SECONDS, min(later)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--size", default="1024x256")
    parser.add_argument("--repeats", type=int, default=2, choices=range(1, len(WORDS)))
    compare(measure, parser.parse_args())


if __name__ == "__main__":
    main()
