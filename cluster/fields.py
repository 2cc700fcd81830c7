"""The kinds of value in a request, and the limits on them. Flags for sampling have the same."""

from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Strict,
    model_validator,
)

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.limits import MAX_DEPTH
from moeray.cluster.text.parts import Json

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_TOOLS = 1024
NO_LIMIT = 2**62

Item = TypeVar("Item")


def _shallow(document: Json) -> Json:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inner = (x for node in level for x in (node.values() if isinstance(node, dict) else node))
        if not (level := [node for node in inner if isinstance(node, dict | list)]):
            return document
    raise ValueError(f"Nest objects and arrays at most {MAX_DEPTH} deep")


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Many = Annotated[list[Item], Field(fail_fast=True)]
Tools = Annotated[list[Item], Field(fail_fast=True, max_length=MAX_TOOLS)]
Document = Annotated[Json, AfterValidator(_shallow)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]

# As vLLM does, these take 40.0 for 40, "0.7" for 0.7, and 1 or "true" for true.
Number = Annotated[Item, BeforeValidator(_no_switch)]
Switch = Annotated[bool, Strict(False)]


def within(**bounds: float) -> Any:
    return Field(strict=False, **bounds)  # type: ignore[call-overload]


Count = Number[Annotated[int, within(ge=0, lt=2**63)]]
Real = Number[Annotated[float, within(ge=-1e6, le=1e6)]]
Share = Number[Annotated[float, within(ge=0, le=1)]]
Factor = Number[Annotated[float, within(gt=0)]]
Limit = Annotated[
    Number[Annotated[int, within(ge=-2)]],  # -1 is no limit, and so is llama.cpp's -2
    AfterValidator(lambda limit: NO_LIMIT if limit < 0 else min(limit, NO_LIMIT)),
]


class Fields(BaseModel):
    # A null field counts as absent.
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        checkpoint()
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class OpenFields(Fields):
    """Keeps the fields that it does not declare."""

    model_config = ConfigDict(extra="allow")

    @property
    def others(self) -> Json:
        return self.model_extra or {}


class SamplingFields(Fields):
    # Named as in `Sampling`. What is left out comes from the server's or the checkpoint's defaults.
    seed: Number[Annotated[int, within(ge=-(2**63), lt=2**64)]] | None = None
    temperature: Number[Annotated[float, within(ge=0, le=1e6)]] | None = None
    top_k: Number[Annotated[int, within(ge=-1, lt=2**63)]] | None = None  # -1 and 0 keep all
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Real | None = None
    frequency_penalty: Real | None = None
    repetition_penalty: Factor | None = None
    min_tokens: Count | None = None
