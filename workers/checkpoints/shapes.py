"""The tensors that a model must have, and the check that a file has those and no others."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from moeray.kernels.matrix import FORMATS
from moeray.workers.checkpoints.families.family import Design
from moeray.workers.checkpoints.files import damaged, unsupported
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import UserError
from moeray.workers.spec import GroupedAttention, LatentAttention, ModelSpec

Shape = tuple[str, int, int]  # name, rows, columns
_HEAD_STEP = 32
_MOST_EXPERTS = 2048
_MOST_INDEX_DIMS = 256
_MATCH = "Restore the settings if they were edited, or use another conversion of this model."
_LAYER = re.compile(r"blk\.(\d+)\.")


def checked_tensors(
    source: Path, design: Design, found: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Turn a file's tensors, already under GGUF's names, into those that `Checkpoint` lists."""
    spec, width = design.spec, design.feed_forward.expert_width
    _require_runnable(source, spec)
    left = {name: tensor for name, tensor in found.items() if not _is_unused(name, spec)}

    def take(name: str, rows: int, columns: int) -> StoredTensor:
        if (tensor := left.pop(name, None)) is None:
            raise UserError(
                f"{source} lacks the tensor {name}, which its settings call for. {_MATCH}"
            )
        if (tensor.rows, tensor.columns) != (rows, columns):
            raise UserError(
                f"{tensor.path}: tensor {name} is {tensor.rows} x {tensor.columns}, but the "
                f"model's settings make it {rows} x {columns}. {_MATCH}"
            )
        if rows > 1 and columns % (block := FORMATS[tensor.format].block):
            raise unsupported(
                tensor.path, f"a width of {columns} in {name}, no multiple of {block}"
            )
        return tensor

    def take_experts(layer: str) -> Iterator[tuple[str, StoredTensor]]:
        count = spec.routing.experts
        if f"{layer}ffn_gate_up_exps" in left:
            fused = take(f"{layer}ffn_gate_up_exps", count * 2 * width, spec.hidden)
            for i in range(2 * count):
                name = f"{layer}ffn_{('gate', 'up')[i % 2]}_exps.{i // 2}"
                left[name] = fused.row_range(i * width, (i + 1) * width)
        for part, rows, columns in _mlp(spec, width, "_exps"):
            name = layer + part
            if name in left:
                stack = take(name, count * rows, columns)
                for i in range(count):
                    left[f"{name}.{i}"] = stack.row_range(i * rows, (i + 1) * rows)
            for i in range(count):
                yield f"{name}.{i}", take(f"{name}.{i}", rows, columns)

    def take_fused_attention(layer: str, a: GroupedAttention) -> Iterator[tuple[str, StoredTensor]]:
        cuts = [a.query_dims * (a.heads + parts * a.kv_heads) for parts in range(3)]
        matrix = take(f"{layer}attn_qkv", cuts[-1], spec.hidden)
        bias = take(f"{layer}attn_qkv.bias", 1, cuts[-1]) if a.bias else None
        for part, (start, stop) in zip("qkv", pairwise([0, *cuts]), strict=True):
            yield f"{layer}attn_{part}", matrix.row_range(start, stop)
            if bias:
                yield f"{layer}attn_{part}.bias", bias.value_range(start, stop)

    if design.tied_head and "token_embd" not in left and "output" in left:
        left["token_embd"] = left.pop("output")
    tensors = {
        "token_embd": take("token_embd", spec.vocab_size, spec.hidden),
        "output_norm": take("output_norm", 1, spec.hidden),
    }
    if spec.rope.stretches:
        left.pop("rope_freqs", None)
    tensors["output"] = tensors["token_embd"]
    if "output" in left or not design.tied_head:
        # Fine-tunes often train a head and leave the flag. transformers then keeps the head too.
        head = take("output", spec.vocab_size, spec.hidden)
        if not (design.tied_head and head.repeats(tensors["token_embd"])):
            tensors["output"] = head
    for index in range(spec.layers):
        layer = f"blk.{index}."
        if split := f"{layer}attn_k_b" in left:
            left.pop(f"{layer}attn_kv_b", None)  # ik_llama.cpp's converter writes both forms
        if isinstance(a := spec.attention, GroupedAttention) and f"{layer}attn_qkv" in left:
            left.update(take_fused_attention(layer, a))
        shapes = [*_attention(spec, split), *_feed_forward(design, index)]
        if spec.indexer and index in spec.indexer.layers:
            shapes += _indexer(spec)
        else:
            for name, _, _ in _indexer(spec):
                left.pop(layer + name, None)  # some files give sharing layers an unused copy
        if f"{layer}exp_probs_b" in left and index in spec.expert_layers:
            shapes.append(("exp_probs_b", 1, spec.routing.experts))
        if index == spec.main_layers:
            shapes += _next_token(spec)
        for name, rows, columns in shapes:
            tensors[layer + name.removesuffix("_shexp")] = take(layer + name, rows, columns)
        if index in spec.expert_layers:
            tensors.update(take_experts(layer))
    if left:
        name, tensor = next(iter(left.items()))
        raise unsupported(tensor.path, f"the tensor {name}")
    return tensors


def require_whole_files(tensors: Iterable[StoredTensor]) -> None:
    ends: dict[Path, int] = {}
    for tensor in tensors:
        ends[tensor.path] = max(ends.get(tensor.path, 0), tensor.offset + tensor.nbytes)
    for path, end in ends.items():
        if (size := path.stat().st_size) < end:
            raise damaged(path, f"it has {size:,} of {end:,} bytes")


def _require_runnable(source: Path, spec: ModelSpec) -> None:
    """The kernels' limits, other than those on a matrix's width."""
    for size in (spec.attention.query_dims, spec.attention.value_dims, spec.rope.dims):
        if size % _HEAD_STEP:
            raise unsupported(
                source, f"{size} values in part of a head, no multiple of {_HEAD_STEP}"
            )
    if spec.indexer and (spec.indexer.dims % _HEAD_STEP or spec.indexer.dims > _MOST_INDEX_DIMS):
        raise unsupported(source, f"index heads of {spec.indexer.dims} values")
    if spec.routing.experts > _MOST_EXPERTS:
        raise unsupported(source, f"more than {_MOST_EXPERTS} experts in a layer")


def _is_unused(name: str, spec: ModelSpec) -> bool:
    """Multi-token prediction layers follow the model's own. Some repeat its embedding and head."""
    if name.endswith(("nextn.embed_tokens", "nextn.shared_head_head")):
        return True
    match = _LAYER.match(name)
    return match is not None and int(match[1]) >= spec.layers


def _next_token(spec: ModelSpec) -> Iterator[Shape]:
    yield "nextn.eh_proj", spec.hidden, 2 * spec.hidden
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        yield f"nextn.{norm}", 1, spec.hidden


def _attention(spec: ModelSpec, split: bool) -> Iterator[Shape]:
    a, hidden = spec.attention, spec.hidden
    yield "attn_norm", 1, hidden
    yield "attn_output", hidden, a.heads * a.value_dims
    if not isinstance(a, LatentAttention):
        for part, heads in (("q", a.heads), ("k", a.kv_heads), ("v", a.kv_heads)):
            yield f"attn_{part}", heads * a.query_dims, hidden
            if a.bias:
                yield f"attn_{part}.bias", 1, heads * a.query_dims
            if a.norm and part != "v":
                yield f"attn_{part}_norm", 1, (heads if a.norm == "all" else 1) * a.query_dims
        return
    if a.query_rank:
        yield "attn_q_a", a.query_rank, hidden
        yield "attn_q_a_norm", 1, a.query_rank
        yield "attn_q_b", a.heads * a.query_dims, a.query_rank
    else:
        yield "attn_q", a.heads * a.query_dims, hidden
    yield "attn_kv_a_mqa", a.latent_dims, hidden
    yield "attn_kv_a_norm", 1, a.kv_rank
    if split:
        yield "attn_k_b", a.heads * a.kv_rank, a.nope_dims
        yield "attn_v_b", a.heads * a.value_dims, a.kv_rank
    else:
        yield "attn_kv_b", a.heads * (a.nope_dims + a.value_dims), a.kv_rank


def _indexer(spec: ModelSpec) -> Iterator[Shape]:
    if isinstance(a := spec.attention, LatentAttention) and (indexer := a.indexer):
        yield "indexer.attn_q_b", indexer.heads * indexer.dims, a.query_rank
        yield "indexer.attn_k", indexer.dims, spec.hidden
        yield "indexer.k_norm", 1, indexer.dims
        yield "indexer.k_norm.bias", 1, indexer.dims
        yield "indexer.proj", indexer.heads, spec.hidden


def _feed_forward(design: Design, layer: int) -> Iterator[Shape]:
    """All but the routed experts."""
    spec, widths = design.spec, design.feed_forward
    yield "ffn_norm", 1, spec.hidden
    if layer < spec.dense_layers:
        yield from _mlp(spec, widths.dense_width, "")
        return
    yield "ffn_gate_inp", spec.routing.experts, spec.hidden
    if widths.shared_width:
        yield from _mlp(spec, widths.shared_width, "_shexp")


def _mlp(spec: ModelSpec, width: int, suffix: str) -> Iterator[Shape]:
    yield f"ffn_gate{suffix}", width, spec.hidden
    yield f"ffn_up{suffix}", width, spec.hidden
    yield f"ffn_down{suffix}", spec.hidden, width
