"""The fields that all the APIs share."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from moeray.cluster import settings
from moeray.cluster.api.order import Order, Prompt
from moeray.cluster.api.requests.constraints import ConstraintFields, Format
from moeray.cluster.api.requests.foreign import SPELLINGS, check_untaken
from moeray.cluster.fields import (
    MAX_BIASES,
    MAX_STOPS,
    NO_LIMIT,
    Document,
    Factor,
    Fields,
    Json,
    Limit,
    Many,
    Real,
    SamplingFields,
    Stop,
    Stops,
    Switch,
)
from moeray.cluster.text import Conversation, Turn
from moeray.cluster.text.pictures import Picture

BAN = -1e6  # llama-server's bias `false`
MAX_KEY_CHARACTERS = 1024  # that count, of a key which only chooses a worker
RANDOM_SEEDS = (-1, 2**32 - 1)  # the second is llama.cpp's
REPEAT_WINDOW = 64  # llama.cpp's, which goes with its name for the penalty
NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# llama.cpp's samplers in its usual order, and what turns each of ours off.
SAMPLERS: dict[str, Json] = {
    "penalties": NO_PENALTIES,
    **dict.fromkeys(["dry", "top_n_sigma"], {}),  # noqa: RUF024
    "top_k": {"top_k": 0},
    **dict.fromkeys(["typ_p", "typical_p"], {}),  # noqa: RUF024
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    **dict.fromkeys(["xtc", "infill"], {}),  # noqa: RUF024
    "temperature": {"temperature": 1.0},
}
EFFORTS = {"default": None, "auto": None, "off": "none", "disable": "none", "ultra": "max"}


def _as_table(biases: Any) -> Any:
    """llama-server takes pairs too."""
    if isinstance(biases, list | dict) and len(biases) > MAX_BIASES:  # before each is checked
        raise ValueError(f"Send at most {MAX_BIASES} entries")
    if isinstance(biases, list) and all(isinstance(p, list) and len(p) == 2 for p in biases):
        return {str(token): bias for token, bias in biases}
    return biases


def _in_usual_order(names: list[str]) -> list[str]:
    if names != [name for name in SAMPLERS if name in names]:
        raise ValueError(f"List some of {', '.join(SAMPLERS)}, in that order")
    return names


Bias = Annotated[Real, BeforeValidator(lambda bias: BAN if bias is False else bias)]
Biases = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Bias],
    BeforeValidator(_as_table),
]
Effort = Annotated[
    settings.Effort | None,
    BeforeValidator(lambda name: EFFORTS.get(name, name) if isinstance(name, str) else name),
]


class GenerationRequest(SamplingFields, ConstraintFields):
    model_config = ConfigDict(
        alias_generator=AliasGenerator(
            validation_alias=lambda name: AliasChoices(*SPELLINGS.get(name, [name]))
        )
    )

    model: str | None = None
    stream: Switch = False
    return_progress: Switch = False
    max_tokens: Limit | None = None
    stop: Stop | Stops = []
    stop_sequences: Stops = []
    stop_token_ids: list[int] = Field(default=[], max_length=MAX_STOPS)
    ignore_eos: Switch = False
    include_stop_str_in_output: Switch = False
    skip_special_tokens: Switch = True
    logit_bias: Biases = {}
    repeat_penalty: Factor | None = None
    repeat_last_n: Limit | None = None
    samplers: Annotated[Many[str], AfterValidator(_in_usual_order)] | None = None
    cache_salt: str = Field(default="", max_length=1024)
    prompt_cache_key: Annotated[str, AfterValidator(lambda key: key[:MAX_KEY_CHARACTERS])] = ""

    @model_validator(mode="before")
    @classmethod
    def _drops_nothing(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            check_untaken(fields, _names_of(cls))
        return fields

    def orders(self) -> list[Order]:
        """One for each prompt."""
        raise NotImplementedError

    def _order(self, prompt: Prompt, logprobs: int | None = None, **more: Any) -> Order:
        bias = [(int(token), value) for token, value in self.logit_bias.items()]
        return Order(
            prompt,
            self._sampling() | {"logprobs": logprobs, "logit_bias": tuple(bias)},
            self.max_tokens,
            [*([self.stop] if isinstance(self.stop, str) else self.stop), *self.stop_sequences],
            self.stop_token_ids,
            self.ignore_eos,
            self.cache_salt,
            self.stream,
            constraint=None if isinstance(prompt, Conversation) else self._constraint(),
            keep_control=not self.skip_special_tokens,
            keep_stop=self.include_stop_str_in_output,
            **more,
        )

    def _sampling(self) -> Json:
        sampling = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        if self.seed in RANDOM_SEEDS:
            del sampling["seed"]
        window = self.repeat_last_n
        if self.repeat_penalty is not None and self.repetition_penalty is None:
            sampling["repetition_penalty"] = self.repeat_penalty
            window = REPEAT_WINDOW if window is None else window
        if window not in (None, NO_LIMIT):
            sampling |= {"penalty_window": window} if window else NO_PENALTIES
        for name, off in SAMPLERS.items():
            if self.samplers is not None and name not in self.samplers:
                sampling |= off
        return sampling


@cache
def _names_of(kind: type[GenerationRequest]) -> set[str]:
    return {name for field in kind.model_fields for name in SPELLINGS.get(field, [field])}


class Thinking(Fields):
    type: str = "enabled"  # or "disabled"; any other leaves it to the template
    budget_tokens: Limit | None = None

    @property
    def switch(self) -> bool | None:
        return {"enabled": True, "adaptive": True, "disabled": False}.get(self.type)


class Reasoning(Fields):
    effort: Effort = None
    enabled: Switch | None = None
    max_tokens: Limit | None = None
    exclude: Switch = False


class ConversationRequest(GenerationRequest):
    chat_template_kwargs: Document = {}
    thinking: Thinking | bool = Thinking(type="default")
    enable_thinking: Switch | None = None
    think: bool | Effort = None  # Ollama's
    thinking_token_budget: Limit | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Effort = None
    include_reasoning: Switch = True
    verbosity: Literal["low", "medium", "high"] | None = None
    _pictures: Sequence[Picture] = ()

    def model_post_init(self, pictures: Sequence[Picture] | None) -> None:
        """Validation's context is what `take_pictures` took."""
        self._pictures = pictures or ()

    def conversation(self) -> Conversation:
        raise NotImplementedError

    def orders(self) -> list[Order]:
        return [self._chat_order()]

    def _chat_order(self, **more: Any) -> Order:
        hidden = self.reasoning.exclude or not self.include_reasoning
        return self._order(self.conversation(), hides_thoughts=hidden, **more)

    def _conversation(
        self,
        turns: Sequence[Turn],
        form: Format | None = None,
        effort: str | None = None,
        variables: Json | None = None,
        **more: Any,
    ) -> Conversation:
        """The arguments are from an API's own fields."""
        thinking, reasoning = self.thinking, self.reasoning
        if isinstance(thinking, bool):
            thinking = Thinking(type="enabled" if thinking else "disabled")
        switch, level = (self.think, None) if isinstance(self.think, bool) else (None, self.think)
        given = {"verbosity": self.verbosity} if self.verbosity else {}
        return Conversation(
            turns,
            constraint=self._constraint(form),
            effort=effort or self.reasoning_effort or reasoning.effort or level,
            thinking=_first(thinking.switch, self.enable_thinking, reasoning.enabled, switch),
            thinking_budget=_first(
                self.thinking_token_budget, thinking.budget_tokens, reasoning.max_tokens
            ),
            variables=given | (variables or {}) | self.chat_template_kwargs,
            cache_salt=self.cache_salt,
            pictures=self._pictures,
            **more,
        )


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
