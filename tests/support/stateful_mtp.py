"""Random V4 and GLM-5.3 models with an MTP layer: their files, and transformers' layers.

transformers drops that layer, so its inputs are joined here as llama.cpp joins them.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.support import published
from tests.support.edits import edit_json, edit_tensors
from tests.support.families import decoder_of, random_model, text_config


class _Reference:
    """`extra` is a model of one layer, whose layer and last norm are those of MTP."""

    def __init__(self, family: str, one: dict, changes: dict) -> None:
        self.family, self.main = family, random_model(family, **changes)
        self.extra = random_model(family, **changes | one | {"num_hidden_layers": 1})
        width, generator = text_config(self.main).hidden_size, torch.Generator().manual_seed(1)

        def normal(*shape, spread=1.0):
            return (spread * torch.randn(shape, generator=generator)).bfloat16().float()

        self.norms = normal(width), normal(width)
        self.join = normal(width, 2 * width, spread=(2 * width) ** -0.5)

    def agree(self) -> "_Reference":
        """The last token mostly decides the next, and both predictions take it the same way."""
        for model in (self.main, self.extra):
            for name, weight in model.state_dict().items():
                if any(part in name for part in ("o_proj", "o_b_proj", "down_proj")):
                    weight /= 8
        width = len(self.join)
        self.join = (torch.eye(width, 2 * width) + self.join / 8).bfloat16().float()
        self.norms = torch.ones(width), self.norms[1]
        decoder_of(self.extra).norm.weight.copy_(decoder_of(self.main).norm.weight)
        return self

    def save(self, folder: Path, as_published: bool = False) -> Path:
        own = {}
        with tempfile.TemporaryDirectory() as other:
            edit_tensors(published.save(self.extra, Path(other)), own.update)
        own = {name: tensor.bfloat16().contiguous() for name, tensor in self._named(own)}
        if as_published:
            published.publish(self.family, self.main, folder, lambda tensors: tensors.update(own))
        else:
            edit_tensors(published.save(self.main, folder), lambda tensors: tensors.update(own))
        text = json.loads((folder / "config.json").read_text()).get("text_config")
        count = {"num_nextn_predict_layers": 1}
        edit_json(folder / "config.json", **{"text_config": text | count} if text else count)
        return folder

    def _joined(self, tokens, hidden):
        """[1, tokens, streams, width]"""
        embedded = decoder_of(self.main).embed_tokens(torch.tensor([tokens[1:]]))[:, :, None]
        eps = text_config(self.main).rms_norm_eps
        pairs = zip((embedded, hidden), self.norms, strict=True)
        both = (torch.rms_norm(x, norm.shape, norm, eps) for x, norm in pairs)
        return torch.cat(torch.broadcast_tensors(*both), -1) @ self.join.T


class V4MtpReference(_Reference):
    def __init__(self, **changes) -> None:
        super().__init__("v4", {"compress_ratios": [0], "num_hash_layers": 0}, changes)

    def logprobs(self, tokens) -> np.ndarray:
        """Row i is of the token after tokens[i + 1]."""
        main, extra, seen = self.main.model, self.extra.model, []
        with torch.inference_mode():
            with main.layers[-1].register_forward_hook(lambda *call: seen.append(call[2])):
                main(torch.tensor([tokens[:-1]]), use_cache=False)
            x = self._joined(tokens, seen[0])
            with extra.layers[0].register_forward_pre_hook(lambda _, given: (x, *given[1:])):
                out = extra(torch.tensor([tokens[1:]]), use_cache=False).last_hidden_state
            return self.main.lm_head(out)[0].log_softmax(-1).numpy()

    def _named(self, saved):
        for name, tensor in saved.items():
            if (name := published.v4_name(name)) not in ("embed.weight", "head.weight"):
                yield "mtp.0." + name.removeprefix("layers.0."), tensor
        own = zip(
            ("enorm", "hnorm", "e_proj", "h_proj"),
            (*self.norms, *self.join.chunk(2, 1)),
            strict=True,
        )
        yield from ((f"mtp.0.{name}.weight", tensor) for name, tensor in own)


class GlmMtpReference(_Reference):
    """Its MTP layer has an ordinary residual."""

    def __init__(self, **changes) -> None:
        one = {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
        super().__init__("glm-5.3", one, changes)

    def logprobs(self, tokens) -> np.ndarray:
        """Row i is of the token after tokens[i + 1]."""
        extra, seen = decoder_of(self.extra), []
        layer, shifted = extra.layers[0], torch.tensor([tokens[1:]])
        with torch.inference_mode():
            hidden = decoder_of(self.main)(torch.tensor([tokens[:-1]]), use_cache=False)
            x = self._joined(tokens, hidden.last_hidden_state[:, :, None])[:, :, 0]
            with (
                layer.input_layernorm.register_forward_pre_hook(lambda *_: (x,)),
                layer.self_attn.register_forward_hook(lambda *call: seen.append(call[2][0])),
            ):
                extra(shifted, use_cache=False)
            attended = x + seen[0]
            out = attended + layer.mlp(layer.post_attention_layernorm(attended))
            return self.main.lm_head(extra.norm(out))[0].log_softmax(-1).numpy()

    def _named(self, saved):
        layer = f"model.language_model.layers.{text_config(self.main).num_hidden_layers}."
        for name, tensor in saved.items():
            if ".language_model.layers.0." in name and "hc_" not in name:
                yield layer + name.partition("layers.0.")[2], tensor
        last = saved["model.language_model.norm.weight"]
        names = "enorm", "hnorm", "eh_proj", "shared_head.norm"
        own = zip(names, (*self.norms, self.join, last), strict=True)
        yield from ((f"{layer}{name}.weight", tensor) for name, tensor in own)


MTP_REFERENCES = {"v4": V4MtpReference, "glm-5.3": GlmMtpReference}
