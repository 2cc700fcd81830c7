"""A model whose layers are of different kinds, stitched together from dense test models."""

import copy
from dataclasses import replace

import torch

from moeray.workers.checkpoints.families.family import Design
from moeray.workers.checkpoints.families.feed_forward import FeedForward
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.shapes import checked


def stitched(folders, edit=lambda mixers, tensors: None):
    """The first layer of each, between the first one's embedding and head."""
    parts = [open_checkpoint(folder)[0] for folder in folders]
    first, mixers = parts[0], [part.spec.mixers[0] for part in parts]
    tensors = {name: first.tensors[name] for name in ("token_embd", "output_norm", "output")}
    for layer, part in enumerate(parts):
        own = {name: tensor for name, tensor in part.tensors.items() if name.startswith("blk.0.")}
        tensors |= {name.replace("0", str(layer), 1): tensor for name, tensor in own.items()}
    edit(mixers, tensors)
    spec = replace(first.spec, mixers=tuple(mixers), dense_layers=len(mixers))
    widths = FeedForward(spec.routing, dense_width=tensors["blk.0.ffn_up"].rows)
    return checked(folders[0], first.files, Design(spec, False, widths), tensors).stamped()


def stitched_logprobs(references, tokens):
    """The same from transformers' layers."""
    first = references[0]
    with torch.inference_mode():
        x = first.model.embed_tokens(torch.tensor([tokens]))
        for reference in references:
            part = copy.copy(reference.model)
            part._modules = part._modules | {"layers": part.layers[:1], "norm": torch.nn.Identity()}
            x = part(inputs_embeds=x, use_cache=False).last_hidden_state
        return first.lm_head(first.model.norm(x))[0].log_softmax(-1).numpy()
