"""From a file's names for tensors to those that `Checkpoint` lists."""

import re
from collections.abc import Mapping

_PARTS = ("gate", "up", "down")
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_WITHIN_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_proj.bias": f"attn_{part}.bias" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _PARTS},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS},
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b",
    "exp_probs_b.bias": "exp_probs_b",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj", "embed_tokens")},
    **{f"shared_head.{part}": f"nextn.shared_head_{part}" for part in ("norm", "head")},
}
_EXPERT_PARTS = {f"{part}_proj": part for part in _PARTS} | {"w1": "gate", "w3": "up", "w2": "down"}
_IN_LAYER = re.compile(r"(?:model\.layers|model\.blocks|layers|blk)\.(\d+)\.(.*)")
_IN_MTP = re.compile(r"^(?:model\.)?mtp\.(?:(?:layers\.)?(\d{1,4})\.)?")
_ONE_EXPERT = re.compile(rf".*\.experts\.(\d+)\.({'|'.join(_EXPERT_PARTS)})")


def usual_name(name: str, own_names: Mapping[str, str], mtp_layer: int = 0) -> str:
    """A name that has no counterpart is kept, and refused later. `own_names` are a family's."""
    name = name.replace("language_model.", "", 1).replace("text_model.", "", 1)
    name = name.removesuffix(".weight")
    name = _IN_MTP.sub(lambda mtp: f"blk.{mtp_layer + int(mtp[1] or 0)}.", name)
    if not (match := _IN_LAYER.fullmatch(name)):
        outer = name if name.startswith(("model.", "lm_head")) else f"model.{name}"
        return own_names.get(outer) or _OUTER.get(outer, name)
    layer, part = match.groups()
    if expert := _ONE_EXPERT.fullmatch(part):
        return f"blk.{layer}.ffn_{_EXPERT_PARTS[expert[2]]}_exps.{expert[1]}"
    return f"blk.{layer}.{own_names.get(part) or _WITHIN_LAYER.get(part, part)}"
