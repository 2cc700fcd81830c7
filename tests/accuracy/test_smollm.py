"""A trained dense model against transformers in float32."""

from tests.support.oracle import assert_right, real_logprobs
from tests.support.running import logits

DECODED = 32


def test_float_weights(smollm, decoder):
    tokens, expected = real_logprobs(smollm, 160)
    model = decoder(smollm)
    assert_right(expected, logits(model, tokens))
    assert_right(expected[-DECODED:], logits(model, tokens, 1, first=len(tokens) - DECODED))
