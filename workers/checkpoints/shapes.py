"""The tensors that a model must have, and the check that a file has those and no others."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from moeray.kernels.matrix import FORMATS
from moeray.workers.checkpoints.families.family import Design
from moeray.workers.checkpoints.files import damaged, unsupported
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import UserError
from moeray.workers.spec import MixerSpec, ModelSpec, Weight

_MOST_EXPERTS = 2048
_MATCH = "Restore the settings if they were edited, or use another conversion of this model."
_LAYER = re.compile(r"blk\.(\d+)\.")


def checked_tensors(
    source: Path, design: Design, found: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Turn a file's tensors, already under GGUF's names, into those that `Checkpoint` lists."""
    spec = design.spec
    _require_runnable(source, spec)
    left = _Unclaimed(source, {n: t for n, t in found.items() if not _is_unused(n, spec)})
    tensors = _take_ends(left, design)
    for index, mixer in enumerate(spec.mixers):
        layer = left.within(f"blk.{index}.")
        wanted = {"attn_norm": Weight(1, spec.hidden), **mixer.tensors(spec.hidden, layer)}
        _split_joined(layer, mixer, wanted)
        wanted |= _feed_forward(design, index)
        if "exp_probs_b" in layer and index in spec.expert_layers:
            wanted["exp_probs_b"] = Weight(1, spec.routing.experts)
        if index == spec.main_layers:
            wanted |= _mtp(spec)
        own = {n.removesuffix("_shexp"): layer.take(n, weight) for n, weight in wanted.items()}
        if index in spec.expert_layers:
            own.update(_take_experts(layer, design))
        for name in mixer.spare_tensors:
            layer.drop(name)
        tensors |= {layer.prefix + name: tensor for name, tensor in own.items()}
    for name, tensor in left.tensors.items():
        raise unsupported(tensor.path, f"the tensor {name}")
    return tensors


class _Unclaimed:
    """The tensors of a file that nothing has taken yet, by their names after `prefix`."""

    def __init__(self, source: Path, tensors: dict[str, StoredTensor], prefix: str = "") -> None:
        self._source, self.tensors, self.prefix = source, tensors, prefix

    def within(self, prefix: str) -> "_Unclaimed":
        return _Unclaimed(self._source, self.tensors, prefix)

    def __contains__(self, name: object) -> bool:
        return f"{self.prefix}{name}" in self.tensors

    def put(self, name: str, tensor: StoredTensor) -> None:
        self.tensors[self.prefix + name] = tensor

    def drop(self, name: str) -> StoredTensor | None:
        return self.tensors.pop(self.prefix + name, None)

    def take(self, name: str, weight: Weight) -> StoredTensor:
        tensor, name, rows, columns = (
            self.drop(name),
            self.prefix + name,
            weight.rows,
            weight.columns,
        )
        if tensor is None:
            raise UserError(
                f"{self._source} lacks the tensor {name}, which its settings call for. {_MATCH}"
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
        return tensor if weight.precision == "any" else replace(tensor, precision=weight.precision)


def _take_ends(left: _Unclaimed, design: Design) -> dict[str, StoredTensor]:
    spec = design.spec
    if design.tied_head and "token_embd" not in left and (head := left.drop("output")):
        left.put("token_embd", head)
    if any(mixer.rope and mixer.rope.stretches for mixer in spec.mixers):
        left.drop("rope_freqs")
    table = Weight(spec.vocab_size, spec.hidden, "q8")
    embedding = head = left.take("token_embd", table)
    norm = left.take("output_norm", Weight(1, spec.hidden))
    if "output" in left or not design.tied_head:
        # Fine-tunes often train a head and leave the flag. transformers then keeps the head too.
        own = left.take("output", table)
        if not (design.tied_head and own.repeats(embedding)):
            head = own
    return {"token_embd": embedding, "output_norm": norm, "output": head}


def _split_joined(layer: _Unclaimed, mixer: MixerSpec, wanted: dict[str, Weight]) -> None:
    for name, parts in mixer.joined_tensors.items():
        if name not in layer or parts[0] not in wanted:
            continue
        vector, start = wanted[parts[0]].rows == 1, 0
        sizes = [wanted[part].columns if vector else wanted[part].rows for part in parts]
        shape = (1, sum(sizes)) if vector else (sum(sizes), wanted[parts[0]].columns)
        whole = layer.take(name, Weight(*shape))
        for part, size in zip(parts, sizes, strict=True):
            cut = whole.value_range if vector else whole.row_range
            layer.put(part, cut(start, start := start + size))


def _take_experts(layer: _Unclaimed, design: Design) -> Iterator[tuple[str, StoredTensor]]:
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
    if spec.routing.experts > _MOST_EXPERTS:
        raise unsupported(source, f"more than {_MOST_EXPERTS} experts in a layer")


def _is_unused(name: str, spec: ModelSpec) -> bool:
    """Multi-token prediction layers follow the model's own. Some repeat its embedding and head."""
    if name.endswith(("nextn.embed_tokens", "nextn.shared_head_head")):
        return True
    match = _LAYER.match(name)
    return match is not None and int(match[1]) >= spec.layers


def _mtp(spec: ModelSpec) -> dict[str, Weight]:
    norms = {f"nextn.{n}": Weight(1, spec.hidden) for n in ("enorm", "hnorm", "shared_head_norm")}
    return {"nextn.eh_proj": Weight(spec.hidden, 2 * spec.hidden, "q8"), **norms}


def _feed_forward(design: Design, layer: int) -> dict[str, Weight]:
    """All but the routed experts."""
    spec, widths = design.spec, design.feed_forward
    norm = {"ffn_norm": Weight(1, spec.hidden)}
    if layer < spec.dense_layers:
        return norm | _mlp(spec, widths.dense_width, "")
    shared = _mlp(spec, widths.shared_width, "_shexp") if widths.shared_width else {}
    return norm | {"ffn_gate_inp": Weight(spec.routing.experts, spec.hidden, "exact")} | shared


def _mlp(spec: ModelSpec, width: int, suffix: str) -> dict[str, Weight]:
    return {
        f"ffn_gate{suffix}": Weight(width, spec.hidden),
        f"ffn_up{suffix}": Weight(width, spec.hidden),
        f"ffn_down{suffix}": Weight(spec.hidden, width),
    }
