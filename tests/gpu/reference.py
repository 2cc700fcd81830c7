"""Plain torch, in float64, for the kernels to be compared with."""

import numpy as np
import torch

from moeray.kernels import kv
from moeray.kernels.ops import PAGE_TOKENS, Batch

EXACT = 1e-5
BFLOAT16 = 6e-3


def assert_near(actual, expected, limit):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    assert actual.shape == expected.shape
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() <= limit


def unwritten(device, *shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def as_cache(values, kv_dtype):
    """Rows as the CPU stores them, and the values that they then hold."""
    if kv_dtype == "bf16":
        return values.bfloat16(), values.bfloat16()
    rows = np.empty((*values.shape[:-1], kv.row_bytes(values.shape[-1], "q8")), np.uint8)
    kv.write_values(values.cpu().numpy(), rows)
    held = torch.from_numpy(kv.read_values(rows)).bfloat16()
    return torch.from_numpy(rows).to(values.device), held.to(values.device)


def paged_batch(lengths, device, pages):
    """Sequences of these new and total tokens, on pages in a shuffled order."""
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
    table, start = torch.zeros(len(lengths), pages), 0
    for row, (_, total) in zip(table, lengths, strict=True):
        used = -(-total // PAGE_TOKENS)
        row[:used] = order[start : start + used]
        start += used
    positions = torch.cat([torch.arange(total - new, total) for new, total in lengths])
    owners = torch.cat([torch.full((new,), row) for row, (new, _) in enumerate(lengths)])
    return Batch(*(values.to(device, torch.int32) for values in (positions, owners, table)))


def causal_attention(queries, keys, values, scale):
    """One sequence, whose last keys belong to the queries. All are [tokens, heads, dims]."""
    grouped = queries.double().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.double()) * scale
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
    scores.masked_fill_(~seen.tril(len(keys) - len(queries)), -torch.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values.double()).flatten(1, 2)


def paged_attention(heads, queries, cache, batch, lengths):
    results = []
    own_queries = queries.split([new for new, _ in lengths])
    for own, pages, (_, total) in zip(own_queries, batch.page_table, lengths, strict=False):
        rows = cache[pages[: -(-total // PAGE_TOKENS)]].flatten(0, 1)[:total]
        if heads.latent:
            keys, values = rows[:, None], rows[:, None, : heads.value_dims]
        else:
            keys, values = rows.unflatten(1, (2, heads.kv_count, -1)).unbind(1)
        results.append(causal_attention(own, keys, values, heads.scale))
    return torch.cat(results)
