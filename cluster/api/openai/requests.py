"""What both kinds of completion take, and text completions' own fields."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from moeray.cluster.api.order import Order, Prompt
from moeray.cluster.api.requests.shared import GenerationRequest
from moeray.cluster.fields import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    Fields,
    Many,
    Number,
    Switch,
    within,
)
from moeray.cluster.text.fill_in import FillIn

DEFAULT_TOKENS = 16  # of a text completion, as at OpenAI

Alternatives = Number[Annotated[int, within(ge=0, le=MAX_LOGPROBS)]]


class StreamOptions(Fields):
    include_usage: Switch = False
    continuous_usage_stats: Switch = False


class ChoicesRequest(GenerationRequest):
    n: Number[Annotated[int, within(ge=1, le=MAX_CHOICES)]] = 1
    stream_options: StreamOptions = StreamOptions()
    return_tokens_as_token_ids: Switch = False
    timings_per_token: Switch = False


class CompletionRequest(ChoicesRequest):
    prompt: str | Many[int] | Many[str] | Many[Many[int]] = Field(union_mode="left_to_right")
    suffix: str = ""
    echo: Switch = False
    logprobs: Alternatives | bool | None = None
    add_special_tokens: Switch = True

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return given if is_batch else [given]

    @model_validator(mode="after")
    def _is_consistent(self) -> "CompletionRequest":
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"Ask for at most {MAX_CHOICES} choices, counting n for each prompt")
        if self.suffix and (self.echo or not isinstance(self.prompts[0], str)):
            raise ValueError("suffix needs a prompt of text, and no echo")
        if isinstance(self.logprobs, bool):
            self.logprobs = 0 if self.logprobs else None
        return self

    def orders(self) -> list[Order]:
        return [
            self._order(
                self._completed(prompt),
                self.logprobs,
                n=self.n,
                scores_prompt=self.echo and self.logprobs is not None,
                usual_tokens=DEFAULT_TOKENS,
                add_bos=self.add_special_tokens,
            )
            for prompt in self.prompts
        ]

    def _completed(self, prompt: str | list[int]) -> Prompt:
        return FillIn(prompt, self.suffix) if self.suffix and isinstance(prompt, str) else prompt
