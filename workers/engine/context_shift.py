"""Context shift: which tokens give way when a context is full."""

from dataclasses import dataclass

from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.errors import UserError
from moeray.workers.spec import ModelSpec

SHIFTED_CONTEXTS = 8  # a request's length in contexts, so that every reply ends


def longest_request(context: int, shifts: bool) -> int:
    return context * SHIFTED_CONTEXTS if shifts else context


@dataclass(frozen=True, slots=True)
class ContextShift:
    """In pages. A shift keeps the first `kept`, and drops the `stride` that follow."""

    context: int  # tokens
    kept: int
    stride: int

    @classmethod
    def of(cls, spec: ModelSpec, context: int, keep_tokens: int | None) -> "ContextShift | None":
        if keep_tokens is None:
            return None
        if spec.has_sequence_state or any(
            s.array.tokens_per_row > 1 for s in spec.page_stacks.values()
        ):
            raise UserError(
                "This model's layers sum up earlier tokens or slide a window over them, so none "
                "can be taken out again. Drop --context-shift."
            )
        pages, kept = (context - 1) // PAGE_TOKENS, pages_for(keep_tokens)
        if pages - kept < 2:
            raise UserError(
                f"--context-shift {keep_tokens} leaves too little to drop from a context of "
                f"{context} tokens. Lower it, or raise --max-context to "
                f"{(kept + 2) * PAGE_TOKENS + 1}."
            )
        return cls(context, kept, (pages - kept) // 2)

    def excess(self, tokens: int) -> slice:
        """Whole strides, so that a growing conversation keeps its prefix from turn to turn."""
        start, stride = self.kept * PAGE_TOKENS, self.stride * PAGE_TOKENS
        return slice(start, start + max(0, (tokens - self.context) // stride + 1) * stride)
