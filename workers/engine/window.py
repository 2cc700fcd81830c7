"""Context shift: which tokens a request keeps once its context is full."""

SHIFTED_CONTEXTS = 8  # a request's length in contexts, so that every reply ends


def longest_request(context: int, shifts: bool) -> int:
    return context * SHIFTED_CONTEXTS if shifts else context
