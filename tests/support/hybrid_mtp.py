"""Random models with recurrent layers and an MTP layer: their files, and transformers' layers."""

import copy
from pathlib import Path

import numpy as np
import torch

from tests.support.edits import edit_json, edit_tensors
from tests.support.families import random_model
from tests.support.text import save_tokenizer


class HybridMtpReference:
    """`extra` is a model of one attending layer, whose layer and last norm are those of MTP."""

    def __init__(self, family: str, **changes) -> None:
        self.main, self.streams = random_model(family, **changes), family == "flash-next"
        one = {"num_hidden_layers": 1, "full_attention_interval": 1}
        one |= {"ple_layer_ids": []} if self.streams else {}
        self.extra = random_model(family, **changes | one)
        width, generator = self.main.config.hidden_size, torch.Generator().manual_seed(1)

        def normal(*shape, spread=1.0):
            return (spread * torch.randn(shape, generator=generator)).bfloat16().float()

        self.norms = normal(width), normal(width * (4 if self.streams else 1))  # less one
        self.join = normal(width, 2 * width, spread=(4 * width) ** -0.5)

    def logprobs(self, tokens) -> np.ndarray:
        """Row i is of the token after tokens[i + 1]."""
        main, extra, width = self.main.model, self.extra.model, self.main.config.hidden_size
        seen, eps = [], self.main.config.rms_norm_eps
        with torch.inference_mode():
            with main.layers[-1].register_forward_hook(lambda *call: seen.append(call[2])):
                hidden = main(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
            hidden = (seen[0] if self.streams else hidden).unflatten(-1, (-1, width))
            embedded = main.embed_tokens(torch.tensor([tokens[1:]]))
            both = (
                torch.rms_norm(x, [width], None, eps) * (1 + norm.view(-1, width))
                for x, norm in zip((embedded[:, :, None], hidden), self.norms, strict=True)
            )
            x = (torch.cat(torch.broadcast_tensors(*both), -1) @ self.join.T).flatten(-2)
            with extra.layers[0].register_forward_pre_hook(lambda _, given: (x, *given[1:])):
                out = extra(inputs_embeds=embedded, use_cache=False).last_hidden_state
            return self.main.lm_head(out)[0].log_softmax(-1).numpy()

    def save(self, folder: Path) -> Path:
        """With the layer under `mtp.`, as Qwen publishes it."""
        own = {}
        copy.deepcopy(self.extra).bfloat16().save_pretrained(folder)
        edit_tensors(folder, own.update)
        own = {
            "mtp." + name.removeprefix("model.").removeprefix("language_model."): tensor
            for name, tensor in own.items()
            if "embed_tokens" not in name and "lm_head" not in name
        }
        joins = {"fc": self.join}
        if self.streams:
            joins = dict(zip(("fc_embedding", "fc_hidden"), self.join.chunk(2, 1), strict=True))
        norms = dict(zip(("pre_fc_norm_embedding", "pre_fc_norm_hidden"), self.norms, strict=True))
        own |= {
            f"mtp.{name}.weight": x.bfloat16().contiguous() for name, x in (joins | norms).items()
        }
        copy.deepcopy(self.main).bfloat16().save_pretrained(folder)
        save_tokenizer(folder)
        edit_tensors(folder, lambda tensors: tensors.update(own))
        if self.main.config.model_type != "qwen3_next":  # which does not announce it
            edit_json(folder / "config.json", mtp_num_hidden_layers=1)
        return folder
