"""The one request that every API translates to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moeray.cluster.text import Conversation, Tool

Prompt = str | Sequence[int] | Conversation


class DeferredTool(Tool):
    """It is described where the conversation finds it, so the cached list of tools stays put."""


@dataclass(frozen=True)
class Order:
    prompt: Prompt
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the `Sampling` that was given
    max_tokens: int | None = None  # 0 only computes the prompt
    stop: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    streamed: bool = False
    n: int = 1
    scores_prompt: bool = False

    @property
    def live(self) -> bool:
        """Whether a reply's tokens are wanted as they come: to send them, or to end it early."""
        one_call = isinstance(self.prompt, Conversation) and not self.prompt.choice.parallel
        return self.streamed or bool(self.stop) or one_call
