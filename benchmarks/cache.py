"""Measure the prefix cache in a new subfolder of FOLDER, which is then removed.

restore   a server saves a prefix of DeepSeek-V3's size; the next restores it from a cold page
          cache, beside a plain read of the same files
saving    two servers, with and without a cache, take turns to prefill with --model. Beside
          the time, it compares the CPU time of all their processes per second of the expert
          worker's, which saves nothing and so takes the machine's changing speed out
index     fills the store with tiny blocks, then times its start, a look-up and the scan
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.overhead import cpu_seconds
from moeray.cluster.cache.store import DiskStore
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.store.blocks import Block
from tests.cluster.scripted import eventually
from tests.e2e.server import Server
from tests.support.families import random_model
from tests.support.text import save_tokenizer

UNLIMITED = 1 << 60
CHAIN = 1563  # blocks in 100,000 tokens
SAVED_TOKENS = 3072
LAST_SAVE_SECONDS = 1.0


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def hollow_v3(folder: Path) -> Path:
    """Random weights, DeepSeek-V3's KV cache, and as little else as can be."""
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 32)
    sizes |= dict.fromkeys(["q_lora_rank", "qk_nope_head_dim", "v_head_dim"], 32)
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 61}
    random_model("v3", max_position_embeddings=163_840, **sizes).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def prefill(server: Server, prompt: list[int], cached: int = 0) -> None:
    if (found := server.complete(prompt).usage.prompt_tokens_details.cached_tokens) != cached:
        raise SystemExit(f"{found} tokens were cached, not {cached}. Is the disk full?")


def wait_until_saved(server: Server) -> None:
    eventually(lambda: server.metric("cache_unsaved_blocks") == 0)


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restore(folder: Path, tokens: int, rounds: int) -> None:
    """The first restore also makes the kernel give the pool its memory."""
    tokens -= tokens % PAGE_TOKENS
    flags = "--max-context", tokens + PAGE_TOKENS, "--kv-tokens", tokens + PAGE_TOKENS
    serve = partial(Server, hollow_v3(folder / "model"), folder, *flags)
    prompts = [np.random.default_rng(n).integers(0, 256, tokens + 1).tolist() for n in range(2)]
    chains: list[list[Path]] = []
    with serve() as server:
        for prompt in prompts:
            prefill(server.ready(), prompt)
            wait_until_saved(server)
            new = set(folder.glob("cache/blocks-*/*/*")).difference(*chains)
            chains.append(sorted(new, key=lambda path: path.stat().st_mtime_ns))
    size = sum(path.stat().st_size for path in chains[0])

    def report(name: str, work: Callable[[], object]) -> None:
        taken = seconds(work)
        print(f"{name:<34}{tokens / taken:>9,.0f} tokens/s{size / taken / 1e9:>7.2f} GB/s")

    def read(files: list[Path]) -> None:
        for path in files:
            path.read_bytes()

    with serve() as server:
        prefill(server.ready(), [0])
        for turn in range(rounds + 3):  # each prompt pushes the other out of the pool
            name, files = "restore, from the page cache", chains[turn % 2]
            if turn <= rounds:
                drop_from_page_cache(files)
                report("plain read, cold", partial(read, files))
                drop_from_page_cache(files)
                name = "restore, cold" if turn else "restore, cold, into a new pool"
            report(name, partial(prefill, server, prompts[turn % 2], cached=tokens))
        report("from the pool", partial(prefill, server, prompts[turn % 2], cached=tokens))


def prefill_costs(server: Server, prompt: list[int]) -> tuple[float, float]:
    """Seconds, and the whole server's CPU time until all is saved as a multiple of the experts'."""
    experts = [worker["pid"] for worker in server.workers().values() if worker["role"] == "expert"]
    groups = [process.pid for process in server.processes()], experts

    def used() -> np.ndarray:
        return np.array([sum(map(cpu_seconds, pids)) for pids in groups])

    before, taken = used(), seconds(partial(prefill, server, prompt))
    time.sleep(LAST_SAVE_SECONDS)
    whole, yardstick = used() - before
    if server.metric("cache_unsaved_blocks"):
        raise SystemExit("The last blocks were not saved in time. Is the machine busy?")
    return taken, whole / yardstick


def saving(folder: Path, model: str, rounds: int) -> None:
    """The last chunk is saved after the reply, so a prompt has several."""
    (other := folder / "other").mkdir()
    with Server(model, folder) as saver, Server(model, other, "--cache-size", 0) as plain:
        turns: dict[Server, list[tuple[float, float]]] = {saver.ready(): [], plain.ready(): []}
        for turn in range(1 + rounds):
            prompt = np.random.default_rng(turn).integers(0, 256, SAVED_TOKENS).tolist()
            for server in (saver, plain) if turn % 2 else (plain, saver):
                turns[server].append(prefill_costs(server, prompt))
        blocks = saver.metric("cache_blocks")
    saving, without = np.array(turns[saver][1:]), np.array(turns[plain][1:])
    rate = SAVED_TOKENS / np.median(without[:, 0])
    print(f"{rate:.0f} tokens/s without a cache. Saving {blocks:.0f} blocks cost:")
    for name, costs in zip(("time", "CPU time"), 100 * (saving / without - 1).T, strict=True):
        print(f"{name}: {costs.mean():.1f}% ± {costs.std(ddof=1) / rounds**0.5:.1f}")


def index(folder: Path, blocks: int) -> None:
    store = DiskStore(folder, UNLIMITED)
    for _ in range(-(-blocks // CHAIN)):
        keys = [os.urandom(32) for _ in range(CHAIN)]
        store.save([Block(key, up, {}) for key, up in zip(keys, [None, *keys], strict=False)])
    blocks, started = store.stats().blocks, time.perf_counter()
    store = DiskStore(folder, UNLIMITED)
    print(f"start with {blocks:,} blocks: {time.perf_counter() - started:.1f} s")
    look_up = partial(store.match, keys)
    print(f"look-up of 100,000 tokens, during the scan: {seconds(look_up) * 1e3:.0f} ms")
    while store.stats().blocks < blocks:
        time.sleep(0.1)
    print(f"scan, in the background: {time.perf_counter() - started:.0f} s")
    print(f"look-up of 100,000 tokens, after it: {seconds(look_up) * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=["restore", "saving", "index"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="for saving")
    parser.add_argument("--rounds", type=int, default=3, help="for restore and saving")
    parser.add_argument("--tokens", type=int, default=8192, help="for restore")
    parser.add_argument("--blocks", type=int, default=1_000_000, help="for index")
    args = parser.parse_args()
    if args.work == "saving" and not (args.model and args.rounds > 1):
        parser.error("saving needs --model, and at least 2 rounds")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if args.work == "restore":
            restore(Path(folder), args.tokens, args.rounds)
        elif args.work == "saving":
            saving(Path(folder), args.model, args.rounds)
        else:
            index(Path(folder), args.blocks)


if __name__ == "__main__":
    main()
