"""How fast a server restores a prefix of DeepSeek-V3's size, beside a plain read of its files.

One server saves the prefix in a new subfolder of FOLDER, and the next restores it.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.launch import serve
from benchmarks.system import drop_from_page_cache, read
from benchmarks.turns import timed
from moeray.kernels.ops import PAGE_TOKENS
from tests.cluster.scripted import eventually
from tests.e2e.server import Service
from tests.support.families import random_model
from tests.support.text import save_tokenizer


def hollow_v3(folder: Path) -> Path:
    """Random weights, DeepSeek-V3's KV cache, and as little else as can be."""
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 32)
    sizes |= dict.fromkeys(["q_lora_rank", "qk_nope_head_dim", "v_head_dim"], 32)
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 61}
    random_model("v3", max_position_embeddings=163_840, **sizes).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def prefill(server: Service, prompt: list[int], cached: int = 0) -> None:
    if (found := server.complete(prompt).usage.prompt_tokens_details.cached_tokens) != cached:
        raise SystemExit(f"{found} tokens were cached, not {cached}. Is the disk full?")


def restore(folder: Path, tokens: int, rounds: int) -> None:
    """The first restore also makes the kernel give the pool its memory."""
    tokens -= tokens % PAGE_TOKENS
    flags = "--max-context", tokens + PAGE_TOKENS, "--kv-tokens", tokens + PAGE_TOKENS
    start = partial(serve, hollow_v3(folder / "model"), "--cache-dir", folder / "cache", *flags)
    prompts = [np.random.default_rng(n).integers(0, 256, tokens + 1).tolist() for n in range(2)]
    chains: list[list[Path]] = []
    with start() as server:
        for prompt in prompts:
            prefill(server, prompt)
            eventually(lambda: server.metric("cache_unsaved_blocks") == 0)
            new = set(folder.glob("cache/blocks-*/*/*")).difference(*chains)
            chains.append(sorted(new, key=lambda path: path.stat().st_mtime_ns))
    size = sum(path.stat().st_size for path in chains[0])

    def report(name: str, work: Callable[[], object]) -> None:
        taken = timed(work)
        print(f"{name:<34}{tokens / taken:>9,.0f} tokens/s{size / taken / 1e9:>7.2f} GB/s")

    with start() as server:
        for turn in range(rounds + 3):  # each prompt pushes the other out of the pool
            name, files = "restore, from the page cache", chains[turn % 2]
            if turn <= rounds:
                drop_from_page_cache(files)
                report("plain read, cold", partial(read, files))
                drop_from_page_cache(files)
                name = "restore, cold" if turn else "restore, cold, into a new pool"
            report(name, partial(prefill, server, prompts[turn % 2], cached=tokens))
        report("from the pool", partial(prefill, server, prompts[turn % 2], cached=tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        restore(Path(folder), args.tokens, args.rounds)


if __name__ == "__main__":
    main()
