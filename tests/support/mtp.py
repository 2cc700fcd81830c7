"""Random models with a multi-token prediction layer: their files, and the published equations."""

import copy
import json
from pathlib import Path

import gguf
import numpy as np
import torch

from moeray.workers.models.step import Span
from tests.support.edits import edit_json, edit_tensors
from tests.support.families import random_model
from tests.support.gguf_files import encode_weights, write_gguf
from tests.support.quants import encode
from tests.support.text import save_tokenizer

NORMS = "enorm", "hnorm", "shared_head.norm"


class MtpReference:
    """`whole` is a transformers model whose last decoder layer is the prediction layer's."""

    def __init__(self, family: str, layers: int = 2, **changes) -> None:
        if family == "glm-5":
            changes["indexer_types"] = ["full", *["shared"] * (layers - 1), "full"]
        self.whole = random_model(family, **changes | {"num_hidden_layers": layers + 1})
        self.config, self.layers = self.whole.config, layers
        width, generator = self.config.hidden_size, torch.Generator().manual_seed(1)
        # Far from ones, so that it shows which norm a state has been through.
        own = {name: torch.randn(width, generator=generator) for name in NORMS}
        own["eh_proj"] = torch.randn(width, 2 * width, generator=generator) * (2 * width) ** -0.5
        self.own = {name: values.bfloat16().float() for name, values in own.items()}

    @classmethod
    def agreeing(cls, family: str, **changes) -> "MtpReference":
        """The last token mostly decides the next, and both predictions take it the same way."""
        self = cls(family, **changes)
        for name, weight in self.whole.state_dict().items():
            if "o_proj" in name or "down_proj" in name:
                weight /= 8
        width = self.config.hidden_size
        self.own["eh_proj"] = torch.eye(width, 2 * width) + self.own["eh_proj"] / 8
        self.own["enorm"] = torch.ones(width)
        self.own["shared_head.norm"] = self.whole.model.norm.weight.clone()
        return self

    def logprobs(self, tokens, guesses=()) -> np.ndarray:
        """Equations 21 to 23 of DeepSeek-V3's report, with the embedding first as in its weights.

        Row i is of the token after tokens[i + 1]. Each of `guesses` adds one, for which the layer's
        own last state stands in for the model's.
        """
        model, tokens = self.whole.model, list(tokens)
        with torch.inference_mode():
            states = self._through(slice(-1), model.embed_tokens(torch.tensor(tokens[:-1])))
            states = model.norm(states)
            for guess in guesses:
                states = torch.cat([states, self._predict(tokens, states)[-1:]])
                tokens.append(guess)
            return self.whole.lm_head(self._predict(tokens, states)).log_softmax(-1).numpy()

    def save(self, folder: Path) -> Path:
        """As DeepSeek publishes it, but for zeros in the copies of the embedding and the head."""
        copy.deepcopy(self.whole).bfloat16().save_pretrained(folder)
        save_tokenizer(folder)
        edit_tensors(folder, lambda t: t.update({n: w.bfloat16() for n, w in self._named()}))
        config = json.loads((folder / "config.json").read_text())
        lists = {key: kinds[:-1] for key, kinds in config.items() if key.endswith("_types")}
        counts = {"num_hidden_layers": self.layers, "num_nextn_predict_layers": 1}
        edit_json(folder / "config.json", **counts | lists)
        return folder

    def gguf(self, path: Path, keep=lambda name: True) -> Path:
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, self.layers + 1)

        def edit(writer, tensors):
            writer.add_nextn_predict_layers(1)
            for name, weight in self._named():
                encoded = encode(weight.numpy(), gguf.GGMLQuantizationType.F32, None)
                tensors[names.get_name(name, (".weight",))] = encoded
            for name in [name for name in tensors if not keep(name)]:
                del tensors[name]

        return write_gguf(path, self.config, encode_weights(self.whole, "BF16"), edit=edit)

    def _named(self):
        shape = self.whole.lm_head.weight.shape
        copies = {name: torch.zeros(shape) for name in ("embed_tokens", "shared_head.head")}
        for name, weight in (self.own | copies).items():
            yield f"model.layers.{self.layers}.{name}.weight", weight

    def _predict(self, tokens, states):
        embedded = self.whole.model.embed_tokens(torch.tensor(tokens[1:]))
        both = torch.cat([self._norm("enorm", embedded), self._norm("hnorm", states)], dim=-1)
        out = self._through(slice(-1, None), both @ self.own["eh_proj"].T)
        return self._norm("shared_head.norm", out)

    def _norm(self, name, x):
        return torch.rms_norm(x, x.shape[-1:], self.own[name], self.config.rms_norm_eps)

    def _through(self, layers: slice, x):
        """Some of the decoder layers alone, at positions from zero."""
        part = copy.copy(self.whole.model)
        part._modules = part._modules | {"layers": part.layers[layers], "norm": torch.nn.Identity()}
        return part(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]


def compute(model, *spans: Span) -> None:
    """One step of our model, all of which is kept."""
    model.forward(spans)
    model.mtp.follow(spans, np.cumsum([0, *(len(span.tokens) for span in spans[:-1])]))


def guess(model, token: int, position: int, pages) -> np.ndarray:
    state = model.mtp.hidden_before(position, pages)
    return model.mtp.guess([Span([token], position, pages)], state[None])[0][0].copy()


def guess_each(model, tokens, pages, first: int = 1) -> np.ndarray:
    """Our logits for the rows of `MtpReference.logprobs`, after a prompt of `first` tokens."""
    done, rows = 0, []
    for position in range(first, len(tokens)):
        compute(model, Span(tokens[done:position], done, pages, text=tokens))
        rows.append(guess(model, tokens[position], done := position, pages))
    return np.stack(rows)
