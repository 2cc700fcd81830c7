"""The products and attention alone, at DeepSeek-V3's shapes."""

from collections.abc import Iterator

import torch

from benchmarks.gpu.timing import Ceilings, device_seconds, host_seconds
from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.layout import layout_of
from moeray.kernels.gpu.own_attention import Heads
from moeray.kernels.gpu.stack import Stack, multiply
from moeray.kernels.matrix import FORMATS, packed_bytes
from moeray.kernels.ops import PAGE_TOKENS, Batch

# Format, rows, columns and matrices.
LAYER = {
    "attn_q_a": ("Q4_K", 1536, 7168, 1),
    "attn_kv_a_mqa": ("Q4_K", 576, 7168, 1),
    "attn_q_b": ("Q4_K", 24576, 1536, 1),
    "attn_k_b": ("Q8_0", 512, 128, 128),
    "attn_v_b": ("Q8_0", 128, 512, 128),
    "attn_output": ("Q4_K", 7168, 16384, 1),
    "ffn_gate_inp": ("F32", 256, 7168, 1),
    "ffn_gate": ("Q4_K", 2048, 7168, 1),
    "ffn_up": ("Q4_K", 2048, 7168, 1),
    "ffn_down": ("Q4_K", 7168, 2048, 1),
}
HEADS = Heads(128, 1, 512, 64, 0.1)


def measure(ceilings: Ceilings) -> Iterator[str]:
    # Any bytes are weights, and below 60 no scale is infinite. There are too many for the cache.
    memory = torch.randint(60, (1 << 30,), dtype=torch.uint8, device="cuda")

    def row(name: str, nbytes: int, seconds: float) -> str:
        rate = nbytes / seconds
        return f"| {name} | {seconds * 1e6:.1f} | {rate / 1e9:.0f} | {rate / ceilings.memory:.0%} |"

    yield from [
        str(ceilings),
        "",
        "| One token | µs | GB/s | of the ceiling |",
        "|---|---|---|---|",
    ]
    layer = {name: product(memory, *shape) for name, shape in LAYER.items()}
    yield from (row(name, *result) for name, result in layer.items())
    yield row("all of the above", *map(sum, zip(*layer.values(), strict=True)))
    for format in FORMATS:
        yield row(f"attn_output as {format}", *product(memory, format, 7168, 16384, 1))

    yield from ["", "| attn_output, tokens | µs | TFLOPS |", "|---|---|---|"]
    for tokens in (2, 4, 8, 16, 128, 2048):
        _, seconds = product(memory, *LAYER["attn_output"], tokens)
        rate = 2 * tokens * 7168 * 16384 / seconds
        yield f"| {tokens} | {seconds * 1e6:.0f} | {rate / 1e12:.0f} |"

    yield ""
    yield "| MLA decode at token | bare FlashInfer, µs | ours | Triton fallback | planning a step |"
    yield "|---|---|---|---|---|"
    for length in (4096, 131_072):
        yield f"| {length} | " + " | ".join(f"{s * 1e6:.1f}" for s in attention(length)) + " |"


def product(
    memory: torch.Tensor, format: str, rows: int, columns: int, lanes: int, tokens: int = 1
) -> tuple[int, float]:
    """Its weights' bytes, and its seconds."""
    nbytes = lanes * packed_bytes(format, rows, columns)
    parts = memory[: len(memory) // nbytes * nbytes].view(-1, lanes, nbytes // lanes)[:128]
    stacks = [Stack(layout_of(format), rows, columns, part) for part in parts]
    x = torch.randn(tokens, lanes, columns, device="cuda")
    x, out = x if tokens <= 4 else x.bfloat16(), x.new_empty(tokens, lanes, rows)
    return nbytes, device_seconds(lambda: [multiply(s, x, out) for s in stacks]) / len(stacks)


def attention(length: int) -> list[float]:
    import flashinfer

    def integers(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    count = length // PAGE_TOKENS
    layers = torch.randn(16, count, PAGE_TOKENS, 576, dtype=torch.bfloat16, device="cuda")
    queries = torch.randn(1, HEADS.count, 576, dtype=torch.bfloat16, device="cuda")
    pages, out = torch.randperm(count).int().cuda(), queries.new_empty(1, HEADS.count, 512)
    bare = flashinfer.mla.BatchMLAPagedAttentionWrapper(
        torch.empty(128 << 20, dtype=torch.uint8, device="cuda"),
        backend="fa3" if torch.cuda.get_device_capability() == (9, 0) else "fa2",
    )
    bare.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(
            integers(0, 1), integers(0, count), pages, integers(length)
        ),
        num_heads=HEADS.count, head_dim_ckv=512, head_dim_kpe=64, page_size=PAGE_TOKENS,
        causal=False, sm_scale=HEADS.scale, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16,
    )  # fmt: skip
    batch, lengths = Batch(integers(length - 1), integers(0), pages[None]), [(1, length)]
    ours, fallback = (
        AttentionMaker(pages.device, use).planned(HEADS, layers[0], batch, lengths, replayed=True)
        for use in (True, False)
    )
    each_layer = (
        lambda: [bare.run(query=queries, kv_cache=cache, out=out) for cache in layers],
        lambda: [ours.run(queries, cache, out) for cache in layers],
        lambda: [fallback.run(queries, cache, out) for cache in layers],
    )
    seconds = [device_seconds(work) / len(layers) for work in each_layer]
    return [*seconds, host_seconds(lambda: ours.plan(lengths), 20)]
