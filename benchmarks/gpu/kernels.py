"""The products and attention alone, at DeepSeek-V3's shapes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from benchmarks import make_model
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.targets import verdict
from benchmarks.gpu.timing import Ceilings, device_seconds, each_alone, host_seconds
from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.layout import layout_of
from moeray.kernels.gpu.own_attention import Heads
from moeray.kernels.gpu.stack import Stack, multiply
from moeray.kernels.kv import row_bytes
from moeray.kernels.matrix import FORMATS, packed_bytes
from moeray.kernels.ops import PAGE_TOKENS, Batch


def measure(scale: Scale) -> Iterator[str]:
    ceilings = Ceilings.measure(scale)
    # Any bytes are weights, and below 60 no scale is infinite. There are too many for the cache.
    size = 1 << 30 if scale.real else 1 << 20
    memory = torch.randint(60, (size,), dtype=torch.uint8, device=scale.device)
    timed = Products(scale, memory, ceilings)
    yield from [str(ceilings), ""]
    yield from each_alone(timed.layer(), attention(scale), timed.batches(), timed.formats())


def launch_products(scale: Scale) -> None:
    """Each that `measure` times, on the host and only to be recorded."""
    memory = torch.empty(1 << 30 if scale.real else 1 << 20, dtype=torch.uint8)
    products = Products(replace(scale, device="cpu", runs=1), memory, Ceilings(1, 1, 1))
    for _ in chain(products.layer(), products.batches(), products.formats()):
        pass


class Products:
    def __init__(self, scale: Scale, memory: torch.Tensor, ceilings: Ceilings) -> None:
        self._scale, self._memory, self._ceilings = scale, memory, ceilings
        self._shapes = {  # format, rows, columns and matrices
            name.split(".")[2]: (kind.name, *dims[-2:], math.prod(dims[:-2]))
            for name, dims, kind in make_model.tensors(scale.shape)
            if name.startswith("blk.0.") and len(dims) > 1 and "_exps" not in name
        }

    def layer(self) -> Iterator[str]:
        yield from ["| One token | µs | GB/s | of the ceiling |", "|---|---|---|---|"]
        layer = {name: self._time(*shape) for name, shape in self._shapes.items()}
        yield from (self._row(name, *result) for name, result in layer.items())
        nbytes, seconds = map(sum, zip(*layer.values(), strict=True))
        share = nbytes / seconds / self._ceilings.memory
        yield from ["", verdict("products", share >= 0.7, f"All of a layer's: {share:.0%}."), ""]

    def formats(self) -> Iterator[str]:
        yield from ["| attn_output as | µs | GB/s | of the ceiling |", "|---|---|---|---|"]
        for format in FORMATS:
            yield self._row(format, *self._time(format, *self._shapes["attn_output"][1:]))

    def batches(self) -> Iterator[str]:
        yield from ["| attn_output, tokens | µs | TFLOPS |", "|---|---|---|"]
        _, rows, columns, _ = shape = self._shapes["attn_output"]
        for tokens in self._scale.batches:
            _, seconds = self._time(*shape, tokens)
            rate = 2 * tokens * rows * columns / seconds
            yield f"| {tokens} | {seconds * 1e6:.0f} | {rate / 1e12:.0f} |"
        yield ""

    def _row(self, name: str, nbytes: int, seconds: float) -> str:
        rate = nbytes / seconds
        share = rate / self._ceilings.memory
        return f"| {name} | {seconds * 1e6:.1f} | {rate / 1e9:.0f} | {share:.0%} |"

    def _time(
        self, format: str, rows: int, columns: int, lanes: int, tokens: int = 1
    ) -> tuple[int, float]:
        """Its weights' bytes, and its seconds."""
        nbytes, memory = lanes * packed_bytes(format, rows, columns), self._memory
        parts = memory[: len(memory) // nbytes * nbytes].view(-1, lanes, nbytes // lanes)
        stacks = [Stack(layout_of(format), rows, columns, p) for p in parts[: self._scale.runs]]
        x = torch.randn(tokens, lanes, columns, device=memory.device)
        x, out = x if tokens <= 4 else x.bfloat16(), x.new_empty(tokens, lanes, rows)
        seconds = device_seconds(self._scale, lambda: [multiply(s, x, out) for s in stacks])
        return nbytes, seconds / len(stacks)


def attention(scale: Scale) -> Iterator[str]:
    for length in (max(scale.context // 32, PAGE_TOKENS), scale.context):
        found = attention_seconds(scale, length)
        figures = ", ".join(f"{name} {seconds * 1e6:.1f} µs" for name, seconds in found.items())
        figures = f"At token {length}: {figures}."
        if scale.real:
            yield verdict("mla", found["ours"] <= 1.1 * found["bare"], figures)
        else:
            yield f"- {figures}"
    yield ""


def attention_seconds(scale: Scale, length: int) -> dict[str, float]:
    """Of one layer in a decode step, and of planning the step."""
    device, heads = torch.device(scale.device), Heads(scale.shape.heads, 1, 512, 64, 0.1)
    integers = partial(torch.tensor, dtype=torch.int32, device=device)
    count = length // PAGE_TOKENS
    rows = min(16, scale.runs), count, PAGE_TOKENS
    wide = torch.randn(*rows, 576, dtype=torch.bfloat16, device=device)
    narrow = torch.randint(60, (*rows, row_bytes(576, "q8")), dtype=torch.uint8, device=device)
    queries = torch.randn(1, heads.count, 576, dtype=torch.bfloat16, device=device)
    pages, out = torch.randperm(count).int().to(device), queries.new_empty(1, heads.count, 512)
    batch, lengths = Batch(integers([length - 1]), integers([0]), pages[None]), [(1, length)]

    def per_layer(run: Callable[[torch.Tensor], object], layers: torch.Tensor = wide) -> float:
        return device_seconds(scale, lambda: [run(cache) for cache in layers]) / len(layers)

    own = AttentionMaker(device, False).planned(heads, wide[0], batch, lengths, replayed=True)
    found = {
        "Triton": per_layer(lambda cache: own.run(queries, cache, out)),
        "Triton on q8": per_layer(lambda cache: own.run(queries, cache, out), narrow),
    }
    if not scale.real:
        return found

    import flashinfer

    ours = AttentionMaker(device, True).planned(heads, wide[0], batch, lengths, replayed=True)
    bare = flashinfer.mla.BatchMLAPagedAttentionWrapper(
        torch.empty(128 << 20, dtype=torch.uint8, device=device),
        backend="fa3" if torch.cuda.get_device_capability() == (9, 0) else "fa2",
    )
    bare.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(
            integers([0, 1]), integers([0, count]), pages, integers([length])
        ),
        num_heads=heads.count, head_dim_ckv=512, head_dim_kpe=64, page_size=PAGE_TOKENS,
        causal=False, sm_scale=heads.scale, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16,
    )  # fmt: skip
    return {
        "bare": per_layer(lambda cache: bare.run(query=queries, kv_cache=cache, out=out)),
        "ours": per_layer(lambda cache: ours.run(queries, cache, out)),
        **found,
        "planning a step": host_seconds(lambda: ours.plan(lengths), 20),
    }
