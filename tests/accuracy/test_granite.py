"""A trained model against transformers in float32."""

import numpy as np
import pytest

from tests.support.oracle import assert_right, real_logprobs, top5_errors
from tests.support.running import logits

DECODED = 32


@pytest.fixture(scope="module")
def reference(granite):
    return real_logprobs(granite, 160)


def test_float_weights(granite, decoder, reference):
    tokens, expected = reference
    model = decoder(granite)
    assert_right(expected, logits(model, tokens))
    assert_right(expected, logits(model, tokens, 50))
    assert_right(expected[-DECODED:], logits(model, tokens, 1, first=len(tokens) - DECODED))


@pytest.mark.parametrize(("quantize", "median"), [("q8", 0.1), ("q4", 0.6)])
def test_packed_at_load(granite, decoder, reference, quantize, median):
    tokens, expected = reference
    found = logits(decoder(granite, quantize=quantize), tokens)
    assert np.median(top5_errors(expected, found)) < median
