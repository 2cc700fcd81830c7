"""The tensors that a model must have, and the check that a file has those and no others."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from moeray.kernels.matrix import TYPES
from moeray.kernels.ops import REWIND_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.families.family import Design
from moeray.workers.checkpoints.files import damaged, unsupported
from moeray.workers.checkpoints.stored import INTEGER_TYPES, StoredTensor
from moeray.workers.errors import UserError
from moeray.workers.models import ngram_table
from moeray.workers.models.mtp import mtp_tensors
from moeray.workers.models.residual import JOINED, residual_tensors
from moeray.workers.models.weights import FLOAT_FORMATS
from moeray.workers.spec import ModelSpec, Weight

TABLE = "per_layer_token_embd"
_MOST_EXPERTS = 2048
_MATCH = "Restore the settings if they were edited, or use another conversion of this model."
_LAYER = re.compile(r"blk\.(\d+)\.")


def checked(
    source: Path, files: tuple[Path, ...], design: Design, found: dict[str, StoredTensor]
) -> Checkpoint:
    """`found` has a file's tensors, already under GGUF's names."""
    spec = design.spec
    _require_runnable(source, spec)
    left = Unclaimed(source, {n: t for n, t in found.items() if not _is_unused(n, spec)})
    tensors, table = _take_ends(left, design), _take_table(left, spec)
    for index, mixer in enumerate(spec.mixers):
        layer = left.within(f"blk.{index}.")
        wanted = mixer.tensors(spec.hidden, layer)
        wanted |= residual_tensors(spec, "attn", index) | residual_tensors(spec, "ffn", index)
        if ngrams := spec.table_before(index):
            wanted |= ngram_table.table_tensors(spec, ngrams, layer)
        split_joined(layer, {**mixer.joined_tensors, **JOINED, **ngram_table.JOINED}, wanted)
        wanted |= _feed_forward(design, index)
        if "exp_probs_b" in layer and index in spec.expert_layers:
            wanted["exp_probs_b"] = Weight(1, spec.routing.experts)
        if index == spec.main_layers:
            wanted |= mtp_tensors(spec, layer)
        own = {n.removesuffix("_shexp"): layer.take(n, weight) for n, weight in wanted.items()}
        if index in spec.expert_layers:
            own.update(_take_experts(layer, design))
        for name in (
            *mixer.spare_tensors,
            "exp_probs_b_vl",  # for the tokens of images
            *(design.mtp_spares if index == spec.main_layers else ()),
        ):
            layer.drop(name)
        tensors |= {layer.prefix + name: tensor for name, tensor in own.items()}
    for name, tensor in left.tensors.items():
        raise unsupported(tensor.path, f"the tensor {name}")
    return Checkpoint(files, spec, tensors, table)


class Unclaimed:
    """The tensors of a file that nothing has taken yet, by their names after `prefix`."""

    def __init__(self, source: Path, tensors: dict[str, StoredTensor], prefix: str = "") -> None:
        self._source, self.tensors, self.prefix = source, tensors, prefix

    def within(self, prefix: str) -> "Unclaimed":
        return Unclaimed(self._source, self.tensors, prefix)

    def __contains__(self, name: object) -> bool:
        return f"{self.prefix}{name}" in self.tensors

    def rows_of(self, name: str) -> int:
        return self.tensors[self.prefix + name].rows if name in self else 0

    def put(self, name: str, tensor: StoredTensor) -> None:
        self.tensors[self.prefix + name] = tensor

    def drop(self, name: str) -> StoredTensor | None:
        return self.tensors.pop(self.prefix + name, None)

    def take(self, name: str, weight: Weight, padded: bool = False) -> StoredTensor:
        """Floats that will be `padded` may have any width."""
        tensor, name = self.drop(name), self.prefix + name
        rows, columns = weight.rows, weight.columns
        if tensor is None:
            raise UserError(
                f"{self._source} lacks the tensor {name}, which its settings call for. {_MATCH}"
            )
        if (
            rows == 1
            and tensor.format in (*FLOAT_FORMATS, *INTEGER_TYPES)
            and not tensor.scales
            and tensor.rows * tensor.columns == columns
        ):
            tensor = replace(tensor, rows=1, columns=columns)  # such as a convolution's taps
        if (tensor.rows, tensor.columns) != (rows, columns):
            raise UserError(
                f"{tensor.path}: tensor {name} is {tensor.rows} x {tensor.columns}, but the "
                f"model's settings make it {rows} x {columns}. {_MATCH}"
            )
        block = TYPES[tensor.format].block if tensor.format in TYPES else 1
        if rows > 1 and columns % block and not (padded and tensor.format in FLOAT_FORMATS):
            raise unsupported(
                tensor.path, f"a width of {columns} in {name}, no multiple of {block}"
            )
        if tensor.splits_interleaved_rows:
            raise unsupported(tensor.path, f"{rows} rows in {name}, whose type is {tensor.format}")
        return tensor if weight.precision == "any" else replace(tensor, precision=weight.precision)


def _take_ends(left: Unclaimed, design: Design) -> dict[str, StoredTensor]:
    spec = design.spec
    if design.tied_head and "token_embd" not in left and (head := left.drop("output")):
        left.put("token_embd", head)
    if any(rope.stretches for mixer in spec.mixers for rope in mixer.ropes()):
        left.drop("rope_freqs")
    table = Weight(spec.vocab_size, spec.hidden, "q8")
    embedding = head = left.take("token_embd", table)
    last = {n: left.take(n, weight) for n, weight in residual_tensors(spec, "output").items()}
    if "output" in left or not design.tied_head:
        # Fine-tunes often train a head and leave the flag. transformers then keeps the head too.
        own = left.take("output", table)
        if not (design.tied_head and own.repeats(embedding)):
            head = own
    return {"token_embd": embedding, **last, "output": head}


def _take_table(left: Unclaimed, spec: ModelSpec) -> tuple[StoredTensor, ...]:
    """It may be in shards, which are numbered."""
    if not spec.tables:
        return ()
    names = [
        *itertools.takewhile(left.__contains__, (f"{TABLE}.{shard}" for shard in itertools.count()))
    ] or [TABLE]
    dims = spec.tables[0].head_dims
    shards = [left.take(name, Weight(left.rows_of(name), dims)) for name in names]
    if all(s.scales and (s.scales.codes, s.scales.height) == ("FP8", 1) for s in shards):
        return tuple(shards)
    if len({(shard.format, shard.scales and shard.scales.values) for shard in shards}) > 1:
        raise unsupported(shards[0].path, "an n-gram table whose shards differ in type or scale")
    format, factor = shards[0].format, left.drop(f"{TABLE}.scale")
    if shards[0].row_range(0, 1).splits_interleaved_rows:
        raise unsupported(shards[0].path, f"an n-gram table in {format}")
    if scales := shards[0].scales:
        if scales.codes != "FP8":
            raise unsupported(shards[0].path, f"an n-gram table in {scales.codes}")
        format, factor = "F8_E4M3", scales.values
    if factor and factor.rows * factor.columns > 1:
        raise unsupported(shards[0].path, "an n-gram table with more than one scale")
    return tuple(replace(shard, format=format, scales=None, factor=factor) for shard in shards)


def split_joined(
    layer: Unclaimed, joined: Mapping[str, Sequence[str]], wanted: dict[str, Weight]
) -> None:
    for name, parts in joined.items():
        if name not in layer or parts[0] not in wanted:
            continue
        vector, start = wanted[parts[0]].rows == 1, 0
        sizes = [wanted[part].columns if vector else wanted[part].rows for part in parts]
        shape = (1, sum(sizes)) if vector else (sum(sizes), wanted[parts[0]].columns)
        whole = layer.take(name, Weight(*shape))
        for part, size in zip(parts, sizes, strict=True):
            cut = whole.value_range if vector else whole.row_range
            layer.put(part, cut(start, start := start + size))


def _take_experts(layer: Unclaimed, design: Design) -> Iterator[tuple[str, StoredTensor]]:
    spec, width, count = design.spec, design.feed_forward.expert_width, design.spec.routing.experts
    if "ffn_gate_up_exps" in layer:
        joined = layer.take("ffn_gate_up_exps", Weight(count * 2 * width, spec.hidden))
        for i in range(2 * count):
            name = f"ffn_{('gate', 'up')[i % 2]}_exps.{i // 2}"
            layer.put(name, joined.row_range(i * width, (i + 1) * width))
    for name, weight in _mlp(spec, width, "_exps").items():
        if name in layer:
            stack = layer.take(name, Weight(count * weight.rows, weight.columns))
            for i in range(count):
                layer.put(f"{name}.{i}", stack.row_range(i * weight.rows, (i + 1) * weight.rows))
        for i in range(count):
            yield f"{name}.{i}", layer.take(f"{name}.{i}", weight)


def require_whole_files(tensors: Iterable[StoredTensor]) -> None:
    ends: dict[Path, int] = {}
    for tensor in tensors:
        ends[tensor.path] = max(ends.get(tensor.path, 0), tensor.offset + tensor.nbytes)
    for path, end in ends.items():
        if (size := path.stat().st_size) < end:
            raise damaged(path, f"it has {size:,} of {end:,} bytes")


def _require_runnable(source: Path, spec: ModelSpec) -> None:
    """The kernels' limits, other than those on a matrix's width."""
    for mixer in spec.mixers:
        if feature := mixer.unsupported():
            raise unsupported(source, feature)
    for table in spec.tables:
        if table.reach > REWIND_TOKENS:
            raise unsupported(source, f"a convolution over {table.reach + 1} tokens")
    if not spec.page_stacks:
        raise unsupported(source, "no layer that sees all of the context")
    if spec.routing.experts > _MOST_EXPERTS:
        raise unsupported(source, f"more than {_MOST_EXPERTS} experts in a layer")


def _is_unused(name: str, spec: ModelSpec) -> bool:
    """Multi-token prediction layers follow the model's own. Some repeat its embedding and head."""
    if name.endswith(("nextn.embed_tokens", "nextn.shared_head_head")):
        return True
    match = _LAYER.match(name)
    return match is not None and int(match[1]) >= spec.layers


def _feed_forward(design: Design, layer: int) -> dict[str, Weight]:
    """All but the routed experts."""
    spec, widths = design.spec, design.feed_forward
    if layer < spec.dense_layers:
        return _mlp(spec, widths.dense_width, "")
    shared = _mlp(spec, widths.shared_width, "_shexp") if widths.shared_width else {}
    if widths.shared_gate:
        shared["ffn_shared_gate"] = Weight(1, spec.hidden)
    experts = spec.routing.experts
    own = {"ffn_gate_inp": Weight(experts, spec.hidden, "exact")}
    if layer < spec.routing.token_layers:
        own["ffn_gate_tid2eid"] = Weight(1, spec.vocab_size * spec.routing.active)
    if widths.biased:
        own["ffn_gate_inp.bias"] = Weight(1, experts)
        for name, weight in _mlp(spec, widths.expert_width, "_biases").items():
            own[name] = Weight(1, experts * weight.rows)
    return own | shared


def _mlp(spec: ModelSpec, width: int, suffix: str) -> dict[str, Weight]:
    return {
        f"ffn_gate{suffix}": Weight(width, spec.hidden),
        f"ffn_up{suffix}": Weight(width, spec.hidden),
        f"ffn_down{suffix}": Weight(spec.hidden, width),
    }
