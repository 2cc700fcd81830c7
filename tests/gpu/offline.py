"""What the kernels compile to, for GPUs that are not there. Each part prints JSON.

TRITON_INTERPRET=0 python -m tests.gpu.offline starts [MODEL ...]
TRITON_INTERPRET=0 python -m tests.gpu.offline formats [FORMAT ...]
TRITON_INTERPRET=0 python -m tests.gpu.offline q8 [ARCHITECTURE]
TRITON_INTERPRET=0 python -m tests.gpu.offline tower
"""

import gc
import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from moeray.kernels.gpu import ops as gpu_ops
from moeray.kernels.gpu.layout import layout_of
from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.gpu.own_attention import Heads, OwnAttention
from moeray.kernels.gpu.stack import Stack, multiply
from moeray.kernels.kv import row_bytes
from moeray.kernels.matrix import FORMATS
from moeray.kernels.ops import PAGE_TOKENS, Batch, CompressedRows, SlidingWindow
from tests.gpu.launches import SMALL, loops, recording, spilled_bytes

CPU = torch.device("cpu")
KV_DTYPES = "bf16", "q8"
# Each card also assembles the products of one more kind of layout.
CARDS = {80: "FP8", 86: "BF16", 89: "IQ2_XS", 90: "Q6_K", 120: "F32"}
FLUSHING = r"\b(fma|mul|add)[.\w]*\.ftz"


def start(checkpoint, **settings):
    """Some experts are hot, so that the card computes some. Weights are not even packed."""
    from tests.gpu.rig import load

    def route(logits, choice, router, ids, weights, launch=gpu_ops._route):
        launch(logits, choice, router, ids, weights)
        ids.fill_(2)[:, 0] = 0  # a cold expert and a hot one

    with (
        mock.patch("moeray.kernels.matrix._native.pack"),
        mock.patch("torch.mm"),
        mock.patch.object(gpu_ops, "_route", route),
    ):
        sizes = {"gpu_bytes": [24 << 30], "max_context": 1024, "kv_tokens": 1024}
        model, _ = load(checkpoint, CPU, hot_experts=2, **sizes, **settings)
        model.warm_up()


def launch_product(format, tokens, dtype):
    stack = Stack(layout_of(format), 2048, 7168, torch.empty((1, 128), dtype=torch.uint8))
    multiply(stack, torch.empty((tokens, 1, 7168), dtype=dtype), torch.empty((tokens, 1, 2048)))


def starts(*names):
    """The shared memory of every launch. Each kernel's largest is also assembled, as a check."""
    from tests.gpu.hollow import MODELS  # imports transformers, which the other parts spare

    with recording() as launches:
        for name in names or MODELS:
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = MODELS[name](Path(folder))
                for kv_dtype in KV_DTYPES:
                    start(checkpoint, kv_dtype=kv_dtype, deferred=int(name == "gpt-oss"))
                    gc.collect()  # each holds gigabytes
    shared = [(launch, launch.shared_bytes(CARDS)) for launch in launches.values()]
    for card, format in CARDS.items():
        with recording() as products:
            for tokens in (1, 256):
                launch_product(format, tokens, torch.float32)
        for launch in products.values():
            assemble(launch, card)
        ordered = sorted(shared, key=lambda each: each[1][card])
        for launch, sizes in {each[0].name: each for each in ordered}.values():
            size = assemble(launch, card).metadata.shared
            assert max(size, SMALL) == max(sizes[card], SMALL), f"{launch}: {size} on sm_{card}"
    return [(str(launch), sizes) for launch, sizes in shared]


def assemble(launch, card):
    kernel = launch.compiled(card)
    # The vector kernel reads weights as subnormal numbers.
    assert launch.name != "vector_product" or not re.search(FLUSHING, kernel.asm["ptx"])
    return kernel


def formats(*names):
    """The shared memory of each tile, for either operand, on the cards that have least."""
    with recording() as launches:
        for format in names or FORMATS:
            for dtype in (torch.float32, torch.bfloat16):
                for tokens in (32, 256):
                    launch_product(format, tokens, dtype)
    return [(str(launch), launch.shared_bytes([86])) for launch in launches.values()]


def tower():
    """The shared memory of a vision tower's own kernels, assembled at the published sizes."""
    ops = CudaOps(CPU, 8 << 20, graph_tokens=0, flashinfer=False)
    with recording() as launches:
        for heads, dims in (16, 96), (12, 64):
            x, cache = ops.zeros((1024, heads, dims)), ops.zeros((16, 64, 2 * heads * dims))
            ops.attend_all(x, cache.bfloat16(), 1024, 0.1, x)
        for exact in False, True:
            ops.gelu(ops.zeros((1024, 4320)), exact)
    return [
        (str(launch), {card: launch.compiled(card).metadata.shared for card in CARDS})
        for launch in launches.values()
    ]


def _step(kv_dtype, tokens, heads, dims, row, group=1):
    """Operations, queries, a cache, a batch and chosen positions."""
    ops = CudaOps(CPU, 8 << 20, graph_tokens=0, flashinfer=False)
    cache = torch.zeros((1, PAGE_TOKENS // group, row_bytes(row, kv_dtype)), dtype=torch.uint8)
    cache = cache.view(torch.bfloat16) if kv_dtype == "bf16" else cache
    ids = ops.zeros((tokens, 2048), "int32")
    own = ids.view(-1)[:tokens]
    return ops, ops.zeros((tokens, heads, dims)), cache, Batch(own, own, ids, own, own), ids


def _attend(heads, row, tokens, kv_dtype, sparse=False):
    ops, x, cache, batch, ids = _step(kv_dtype, tokens, heads.count, heads.value_dims, row)
    attention = OwnAttention(heads, batch, ops.attention.workspace)
    attention.run(x.bfloat16(), cache, x.bfloat16(), ids if sparse else None)


def _attend_window(kv_dtype):
    ops, x, cache, batch, ids = _step(kv_dtype, 1, 64, 512, 512, group=4)
    window = SlidingWindow(x[:, 0], ops.zeros((1, 143, 512)), 128)
    ops.attend_window(x, window, batch, x, 0.1, x, CompressedRows(cache, 4, ids[:, :512]))


def _choose(kv_dtype):
    ops, x, cache, batch, ids = _step(kv_dtype, 1, 64, 128, 704)
    ops.choose(x, x[:, 0], cache, batch, ids)


LATENT = Heads(128, 1, 512, 64, 0.1)
READERS = {
    "mla": partial(_attend, LATENT, 576, 1),
    "sparse mla": partial(_attend, LATENT, 704, 1, sparse=True),
    **{
        f"{phase} with heads of {dims}": partial(
            _attend, Heads(heads, kv_heads, dims, None, 0.1), 2 * kv_heads * dims, tokens
        )
        for phase, tokens in (("decode", 1), ("prefill", 512))
        for heads, kv_heads, dims in ((64, 8, 64), (96, 8, 128), (16, 2, 256))
    },
    "compressed rows": _attend_window,
    "indexer": _choose,
}


def q8(card="89"):
    """For each kernel that loops over cached rows, what a query costs it for each key.

    That is the instructions of all its warps, so that tiles of any size can be compared.
    """

    def measure(launch_reader, kv_dtype):
        with recording() as launches:
            launch_reader(kv_dtype)
        launch = next(iter(launches.values()))
        kernel, sizes = launch.compiled(int(card)), launch.constants
        queries = sizes.get("TILE_QUERIES") or sizes["TILE_HEADS"]
        loop, keys = len(loops(kernel)[-1]), sizes.get("TILE_KEYS", PAGE_TOKENS)
        cost = loop * kernel.metadata.num_warps / (queries * keys)
        return {"loop": loop, "cost": cost, "spilled": spilled_bytes(kernel)}

    return {name: {kind: measure(f, kind) for kind in KV_DTYPES} for name, f in READERS.items()}


if __name__ == "__main__":
    part = {"starts": starts, "formats": formats, "q8": q8, "tower": tower}[sys.argv[1]]
    print(json.dumps(part(*sys.argv[2:])))
