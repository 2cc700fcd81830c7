"""The one request that every API translates to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moeray.cluster.text import Constraint, Conversation
from moeray.cluster.text.fill_in import FillIn
from moeray.workers.engine.messages import Image

Prompt = str | Sequence[int] | Conversation | FillIn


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
    usual_tokens: int | None = None  # the API's own `max_tokens`, if the server has no default
    add_bos: bool = True  # to a prompt of text
    constraint: Constraint | None = None  # a conversation has its own
    keep_control: bool = False  # in the text, as `Reader` takes these
    keep_stop: bool = False
    hides_thoughts: bool = False
    images: Sequence[Image] = ()  # of a prompt of tokens

    @property
    def live(self) -> bool:
        """Whether a reply's tokens are wanted as they come: to send them, or to end it early."""
        one_call = isinstance(self.prompt, Conversation) and not self.prompt.choice.parallel
        return self.streamed or bool(self.stop) or one_call or isinstance(self.prompt, FillIn)
