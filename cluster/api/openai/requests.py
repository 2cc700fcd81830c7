"""What both kinds of completion take, and text completions' own fields."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from moeray.cluster.api.fields import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    Fields,
    GenerationRequest,
    Many,
    Stop,
    Stops,
)
from moeray.cluster.api.order import Order

DEFAULT_TOKENS = 16  # of a text completion, as at OpenAI

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GenerationRequest):
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: Stop | Stops = []
    stream_options: StreamOptions = StreamOptions()
    return_tokens_as_token_ids: bool = False


class CompletionRequest(ChoicesRequest):
    unsupported = {"best_of": (1,), "suffix": ("",)}

    prompt: str | Many[int] | Many[str] | Many[Many[int]] = Field(union_mode="left_to_right")
    max_tokens: int = Field(default=DEFAULT_TOKENS, ge=0)
    echo: bool = False
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return given if is_batch else [given]

    @model_validator(mode="after")
    def _is_within_limits(self) -> "CompletionRequest":
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"Ask for at most {MAX_CHOICES} choices, counting n for each prompt")
        return self

    def orders(self) -> list[Order]:
        more = {"n": self.n, "scores_prompt": self.echo and self.logprobs is not None}
        return [
            self._order(prompt, self.max_tokens, self.stop, self.logprobs, **more)
            for prompt in self.prompts
        ]
