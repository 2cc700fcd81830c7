"""FlashInfer's paged wrappers over our page table, for the shapes that backend.py lets through."""

import os
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass

import flashinfer
import numpy as np
import torch
from torch import Tensor

from moeray.kernels.gpu.own_attention import Heads
from moeray.kernels.ops import PAGE_TOKENS, Batch

# It compiles with the `ninja` that pip installs, also where that environment was never activated.
os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


@dataclass(frozen=True)
class Ragged:
    """A step in FlashInfer's terms, all int32. Only `pages` is on the device."""

    query_starts: Tensor  # [sequences + 1]
    page_starts: Tensor  # [sequences + 1], into `pages`
    pages: Tensor
    lengths: Tensor  # [sequences], the new tokens included

    @classmethod
    def of(cls, lengths: Sequence[tuple[int, int]], page_table: Tensor) -> "Ragged":
        new, total = np.array(lengths, np.int32).T
        used = -(-total // PAGE_TOKENS)
        return cls(
            torch.from_numpy(np.cumsum([0, *new], dtype=np.int32)),
            torch.from_numpy(np.cumsum([0, *used], dtype=np.int32)),
            torch.cat([page_table[row, :count] for row, count in enumerate(used.tolist())]),
            torch.from_numpy(total.copy()),
        )


def reserve(batch: Batch) -> list[Tensor]:
    """Where a replayed decode step keeps the fields of `Ragged`."""
    sequences, longest = len(batch.positions), batch.page_table.shape[1]
    sizes = (sequences + 1, sequences + 1, sequences * longest, sequences)
    return [batch.page_table.new_zeros(size) for size in sizes]


class Latent:
    def __init__(self, heads: Heads, batch: Batch, workspace: Tensor, replayed: bool) -> None:
        self._heads, self._page_table = heads, batch.page_table
        hopper = torch.cuda.get_device_capability(workspace.device) == (9, 0)
        self._wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(
            workspace,
            replayed,
            *(reserve(batch) if replayed else ()),
            backend="fa3" if hopper else "fa2",
        )

    def plan(self, lengths: Sequence[tuple[int, int]]) -> None:
        step = Ragged.of(lengths, self._page_table)
        self._wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(
                step.query_starts, step.page_starts, step.pages, step.lengths
            ),
            num_heads=self._heads.count,
            head_dim_ckv=self._heads.value_dims,
            head_dim_kpe=self._heads.rope_dims or 0,
            page_size=PAGE_TOKENS,
            causal=True,
            sm_scale=self._heads.scale,
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
        )

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        self._wrapper.run(query=queries, kv_cache=cache[:, :, : queries.shape[2]], out=out)


class Grouped:
    def __init__(self, heads: Heads, batch: Batch, workspace: Tensor, replayed: bool) -> None:
        self._heads, self._page_table = heads, batch.page_table
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace, "NHD", replayed, *(reserve(batch) if replayed else ()), backend="fa2"
        )

    def plan(self, lengths: Sequence[tuple[int, int]]) -> None:
        step = Ragged.of(lengths, self._page_table)
        self._wrapper.plan(
            qo_indptr=step.query_starts,
            paged_kv_indptr=step.page_starts,
            paged_kv_indices=step.pages,
            paged_kv_last_page_len=(step.lengths - 1) % PAGE_TOKENS + 1,
            num_qo_heads=self._heads.count,
            num_kv_heads=self._heads.kv_count,
            head_dim_qk=self._heads.value_dims,
            page_size=PAGE_TOKENS,
            causal=True,
            sm_scale=self._heads.scale,
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
            # A prefill's split keys could need several times the workspace.
            disable_split_kv=any(new > 1 for new, _ in lengths),
        )

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        keys, values = cache.unflatten(2, (2, self._heads.kv_count, -1)).unbind(2)
        self._wrapper.run(queries, (keys, values), out=out)
