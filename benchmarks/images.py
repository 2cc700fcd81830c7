"""Seconds to the first token for a picture, over HTTP, from any OpenAI-compatible server.

    python -m benchmarks.images [--size 1024x768] [--repeats 3] -- moeray serve MODEL

Each picture shows another word on another background, so no cache helps. The first is timed apart,
since a server may load its tower then. A run fails if a reply lacks the word, which takes a trained
model. The machine should be otherwise idle.
"""

import argparse
import base64
import io
import json
import random
import sys
import time

import httpx
from PIL import Image, ImageDraw, ImageFont

from benchmarks.launch import launched

WORDS = "GARDEN", "WINTER", "COFFEE", "PLANET", "BRIDGE", "SILVER"


def data_url(word: str, size: tuple[int, int]) -> str:
    picture = Image.new("RGB", size, tuple(random.choices(range(225, 256), k=3)))
    font, middle = ImageFont.load_default(size[0] // 8), (size[0] / 2, size[1] / 2)
    ImageDraw.Draw(picture).text(middle, word, "black", font, anchor="mm")
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(client: httpx.Client, word: str, size: tuple[int, int]) -> tuple[float, int]:
    """The seconds, and the prompt's tokens."""
    content = [
        {"type": "image_url", "image_url": {"url": data_url(word, size)}},
        {"type": "text", "text": "What word is written in the image?"},
    ]
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 16,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start, seconds, text, tokens = time.perf_counter(), 0.0, "", 0
    with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        if reply.is_error:
            sys.exit(reply.read().decode())
        for line in reply.iter_lines():
            chunk = json.loads(line[5:]) if line.startswith("data: {") else {}
            for choice in chunk.get("choices", ()):
                text += choice["delta"].get("content") or ""
            if text and not seconds:
                seconds = time.perf_counter() - start
            tokens = (chunk.get("usage") or {}).get("prompt_tokens", tokens)
    if word not in text.upper():
        sys.exit(f"The picture says {word}, but the reply is {text!r}.")
    return seconds, tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", default="1024x768")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, len(WORDS)))
    parser.add_argument("command", nargs="+", help="it gets --host and --port")
    args = parser.parse_args()
    width, height = map(int, args.size.split("x"))
    with (
        launched(args.command, "Hello") as url,  # with a tower, llama-server takes no token ids
        httpx.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        runs = [ask(client, word, (width, height)) for word in WORDS[: args.repeats + 1]]
    (first, tokens), later = runs[0], [seconds for seconds, _ in runs[1:]]
    print(
        f"{tokens} prompt tokens; the first picture {first:.2f} s; then {min(later):.2f} s", end=""
    )
    print(f" (the best of {', '.join(f'{seconds:.2f}' for seconds in later)})")


if __name__ == "__main__":
    main()
