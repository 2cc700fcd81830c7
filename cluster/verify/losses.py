"""What the accuracy trades cost and gain, beside the model as it was trained."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moeray.kernels.ops import pages_for
from moeray.workers.engine.sampling import Floats
from moeray.workers.models.step import Model, Span

TEXT_TOKENS = 1024
DECODED_TOKENS = 64


@dataclass(frozen=True)
class Loss:
    trained_perplexity: float
    perplexity: float
    divergence: float  # KL, in nats per token
    agreement: float  # the share of positions with the same likeliest token

    @classmethod
    def between(cls, trained: Floats, traded: Floats, following: Sequence[int]) -> "Loss":
        """From the logprobs at some positions, and the token that follows each."""

        def perplexity(logprobs: Floats) -> float:
            return float(np.exp(-logprobs[np.arange(len(following)), following].mean()))

        divergences = [np.exp(p) @ (p - q) for p, q in zip(trained, traded, strict=True)]
        same = trained.argmax(1) == traded.argmax(1)
        return cls(perplexity(trained), perplexity(traded), np.mean(divergences), same.mean())


def predictions(model: Model, tokens: Sequence[int]) -> Floats:
    """The logprobs after each token."""
    step, rows = model.capacity.step_logits, []
    for start in range(0, len(tokens), step):
        piece = tokens[start : start + step]
        pages = range(pages_for(start + len(piece)))
        logits = model.forward([Span(piece, start, pages, len(piece), text=tokens)])
        logits = logits - logits.max(1, keepdims=True)
        rows.append(logits - np.log(np.exp(logits).sum(1, keepdims=True)))
    return np.concatenate(rows)


def rate(model: Model, tokens: Sequence[int], step: int) -> float:
    """Tokens per second, in the median step of this size."""
    rates = []
    for start in range(0, len(tokens), step):
        piece, began = tokens[start : start + step], time.perf_counter()
        model.forward([Span(piece, start, range(pages_for(start + len(piece))), text=tokens)])
        rates.append(len(piece) / (time.perf_counter() - began))
    return statistics.median(rates)


@dataclass(frozen=True)
class Trial:
    """One model on one text."""

    logprobs: Floats
    prefill: float
    decode: float

    @classmethod
    def of(cls, model: Model, text: Sequence[int]) -> "Trial":
        """The prompt is timed twice, since a first step of its size compiles a GPU's kernels."""
        prefill = max(rate(model, text, model.capacity.usual_step) for _ in range(2))
        return cls(predictions(model, text[:-1]), prefill, rate(model, text[:DECODED_TOKENS], 1))


def report(trained: Trial, traded: Trial, text: Sequence[int]) -> str:
    loss = Loss.between(trained.logprobs, traded.logprobs, text[1:])
    rows = {
        "perplexity": (loss.trained_perplexity, loss.perplexity),
        "prefill tokens/s": (trained.prefill, traded.prefill),
        "decode tokens/s": (trained.decode, traded.decode),
    }
    return "\n".join(
        [
            f"{f'On {len(text):,} tokens':<18}{'Trained':>10}{'Traded':>10}{'Change':>9}",
            *(f"{n:<18}{a:>10.2f}{b:>10.2f}{b / a - 1:>+9.1%}" for n, (a, b) in rows.items()),
            f"KL divergence: {loss.divergence:.4f} nats per token. "
            f"The likeliest token is the same at {loss.agreement:.1%} of them.",
        ]
    )
