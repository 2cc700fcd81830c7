"""Prompts with pictures, for the engine and for transformers."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from moeray.kernels import kv
from moeray.workers.engine.messages import Image, Sampling
from moeray.workers.models.images import Grids
from moeray.workers.vision.tiles import tiles
from tests.workers.engine.fakes import request_of


def picture_request(id, vision, encode, parts, max_tokens, **fields):
    """A part is tokens or a picture. `encode` gives a text's tokens, special ones included."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, list):
            prompt += part
            continue
        tiled = tiles(vision, part)
        for text, t in zip(tiled.texts, tiled.tiles, strict=False):
            prompt += encode(text)
            images.append(Image(len(prompt), t.rows, t.columns, t.width, t.height, t.pixels))
            prompt += encode(vision.placeholder) * images[-1].tokens
        prompt += encode(tiled.texts[-1])
    fields.setdefault("sampling", Sampling(temperature=0, logprobs=20))
    return request_of(id, prompt, max_tokens, images=images, **fields)


def logits_of(scores, vocab_size):
    """From the likeliest tokens' logprobs. The others share what is left."""
    rows = np.empty((len(scores), vocab_size), np.float32)
    for row, top in zip(rows, scores, strict=True):
        ids, values = zip(*top, strict=True)
        row[:] = np.log(max(1 - np.exp(values).sum(), 1e-9) / (vocab_size - len(ids)))
        row[list(ids)] = values
    return rows


class StandIns:
    """Random embeddings in place of pictures, at (start, rows, columns), for a model of text."""

    def __init__(self, grids, hidden):
        rng, self._grids, placed = np.random.default_rng(0), grids, []
        for start, rows, columns in grids:
            placed.append((start, np.empty((rows * columns, hidden), np.uint16)))
            kv.write_values(rng.standard_normal(placed[-1][1].shape, np.float32), placed[-1][1])
        self.fields = {"grids": Grids(grids), "embeddings": placed}  # of a Span

    def positions(self, count):
        found = []
        for start, rows, columns in [*self._grids, (count, 0, 0)]:
            while len(found) < start:
                found.append([np.max(found, initial=-1) + 1] * 3)
            at = np.max(found, initial=-1) + 1
            found += [[at, at + row, at + column] for row, column in np.ndindex(rows, columns)]
        return torch.tensor(np.array(found[:count], np.int64)).T[:, None]

    @contextmanager
    def shown_to(self, decoder, tokens, first=0):
        """One of transformers, which runs from the token `first` on. MTP embeds the next ones."""

        def embedded(_, given, out):
            skipped = int(given[0][0].tolist() != tokens[: out.shape[1]])
            whole = torch.nn.functional.pad(out, (0, 0, skipped, 0))
            for start, embeddings in self.fields["embeddings"]:
                whole[0, start : start + len(embeddings)] = torch.tensor(kv.read_values(embeddings))
            return whole[:, skipped:]

        def turned(_, given):
            return given[0], self.positions(first + given[0].shape[1])[..., first:]

        with ExitStack() as hooks:
            hooks.enter_context(decoder.embed_tokens.register_forward_hook(embedded))
            hooks.enter_context(decoder.rotary_emb.register_forward_pre_hook(turned))
            yield
