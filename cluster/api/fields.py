"""The fields that all the APIs share, and the limits on them."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from moeray.cluster.api.order import Order, Prompt
from moeray.cluster.offload import checkpoint
from moeray.cluster.text import Conversation, Turn
from moeray.cluster.text.limits import MAX_DEPTH

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_TOOLS = 1024

Json = dict[str, Any]
Item = TypeVar("Item")


def _shallow(document: Json) -> Json:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inner = (x for node in level for x in (node.values() if isinstance(node, dict) else node))
        if not (level := [node for node in inner if isinstance(node, dict | list)]):
            return document
    raise ValueError(f"Nest objects and arrays at most {MAX_DEPTH} deep")


Many = Annotated[list[Item], Field(fail_fast=True)]
Tools = Annotated[list[Item], Field(fail_fast=True, max_length=MAX_TOOLS)]
Document = Annotated[Json, AfterValidator(_shallow)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Biases = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=MAX_BIASES),
]


class Fields(BaseModel):
    # A null field counts as absent, and an unknown one is ignored.
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Known fields whose absence a client would notice, with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        checkpoint()
        if not isinstance(fields, dict):
            return fields
        for name, idle in cls.unsupported.items():
            if fields.get(name) not in (None, *idle):
                raise ValueError(f"{name} is not supported")
        return {name: value for name, value in fields.items() if value is not None}


class TextPart(Fields):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Text = str | Many[TextPart]


class HasText(Protocol):
    text: str


def text_of(content: str | Iterable[HasText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class Thinking(Fields):
    type: str = "enabled"  # or "disabled"; any other leaves it to the template
    budget_tokens: Count | None = None

    @property
    def switch(self) -> bool | None:
        return {"enabled": True, "adaptive": True, "disabled": False}.get(self.type)


class SamplingFields(Fields):
    # Named as in `Sampling`. What is left out comes from the checkpoint.
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 keep all
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None


class GenerationRequest(SamplingFields):
    model: str | None = None
    stream: bool = False
    logit_bias: Biases = {}
    stop_token_ids: list[int] = Field(default=[], max_length=MAX_STOPS)
    ignore_eos: bool = False
    cache_salt: str = Field(default="", max_length=1024)
    prompt_cache_key: str = ""

    def orders(self) -> list[Order]:
        """One for each prompt."""
        raise NotImplementedError

    def _order(
        self,
        prompt: Prompt,
        max_tokens: int | None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        **more: Any,
    ) -> Order:
        sampling = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        bias = tuple((int(token), value) for token, value in self.logit_bias.items())
        return Order(
            prompt,
            sampling | {"logprobs": logprobs, "logit_bias": bias},
            max_tokens,
            [stop] if isinstance(stop, str) else stop,
            self.stop_token_ids,
            self.ignore_eos,
            self.cache_salt,
            self.stream,
            **more,
        )


class ConversationRequest(GenerationRequest):
    chat_template_kwargs: Document = {}
    thinking: Thinking = Thinking(type="default")
    thinking_token_budget: Count | None = None

    def conversation(self) -> Conversation:
        raise NotImplementedError

    def _conversation(self, turns: Sequence[Turn], **more: Any) -> Conversation:
        budgets = (self.thinking_token_budget, self.thinking.budget_tokens)
        return Conversation(
            turns,
            cache_salt=self.cache_salt,
            thinking=self.thinking.switch,
            thinking_budget=next((budget for budget in budgets if budget is not None), None),
            **{"variables": self.chat_template_kwargs, **more},
        )
