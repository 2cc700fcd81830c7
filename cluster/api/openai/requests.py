"""What clients may send, and the `Order` that it means. Any other field is refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from moeray.cluster.api.generation import Order
from moeray.cluster.api.model import Conversation, Prompt

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 20

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    hints: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change a reply
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # unsupported, but for these values

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if not (value is None or name in cls.hints or value in cls.neutral.get(name, ()))
        }


class StreamOptions(_Object):
    neutral = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}

    include_usage: bool = False


class SamplingFields(_Object):
    """Named as in `Sampling`. What is left out comes from the checkpoint."""

    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 keep all
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None


class BaseRequest(SamplingFields):
    hints = frozenset(["user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"])
    neutral = {"n": (1,), "logit_bias": ({},), "store": (False,), "cache_prompt": (True,)}

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: list[Stop] = Field(default=[], max_length=MAX_STOPS)
    stop_token_ids: list[int] = Field(default=[], max_length=MAX_STOPS)
    ignore_eos: bool = False
    cache_salt: str = Field(default="", max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_tokens_as_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def order(self) -> Order:
        raise NotImplementedError

    def _order(self, prompt: Prompt, max_tokens: int | None, logprobs: int | None) -> Order:
        sampling = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        return Order(
            prompt,
            sampling | {"logprobs": logprobs},
            max_tokens,
            self.stop,
            self.stop_token_ids,
            self.ignore_eos,
            self.cache_salt,
            self.stream,
        )


class CompletionRequest(BaseRequest):
    neutral = BaseRequest.neutral | {"echo": (False,), "best_of": (1,), "suffix": ("",)}

    prompt: str | list[int]
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        is_tokens = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
        if not (is_tokens or isinstance(prompt, str)):
            raise ValueError("Send one prompt, as a string or a list of token ids")
        return prompt

    def order(self) -> Order:
        return self._order(self.prompt, self.max_tokens or 16, self.logprobs)  # OpenAI's default


class Message(_Object):
    hints = frozenset(["cache_control", "annotations"])
    neutral = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            is_text = isinstance(part, dict) and part.get("type") == "text"
            if not (is_text and isinstance(part.get("text"), str)):
                raise ValueError("Send only text parts: images, audio and files are not supported")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        return self.model_dump() | {"role": "system" if self.role == "developer" else self.role}


class ChatRequest(BaseRequest):
    hints = BaseRequest.hints | {"parallel_tool_calls"}
    neutral = BaseRequest.neutral | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _logprobs_agree(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def order(self) -> Order:
        messages = [message.for_template() for message in self.messages]
        return self._order(
            Conversation(messages, self.chat_template_kwargs),
            self.max_completion_tokens or self.max_tokens,
            self.top_logprobs if self.logprobs else None,
        )
