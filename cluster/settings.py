"""The one settings model: each field is a flag of `moeray serve`, and an `args` key of Serve's."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from moeray.cluster import values
from moeray.cluster.values import LocalPath, OnOrOff, Tokens
from moeray.workers.checkpoints.trades import Trades

API_KEY_VARIABLE = "MOERAY_API_KEY"
NODE_LABEL = "moeray-node"
DRAFT_SOURCES = "off", "ngram", "mtp"  # any other is a model
SAMPLING = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moeray"


def default_api_key() -> str | None:
    """A secret that was made from a file keeps its line end."""
    key = os.environ.get(API_KEY_VARIABLE, "")
    return key.strip() or key or None  # a blank key is an error, and not an open server


def flag(default: Any, help: str, **limits: Any) -> Any:
    """A callable default is called each time."""
    given: dict[str, Any] = {"default_factory" if callable(default) else "default": default}
    return Field(**given, description=help, validate_default=True, **limits)


def request_default(name: str) -> Any:
    return flag(None, f"The {name} of requests that set none. Default: the model's.")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(
        min_length=1, description="A GGUF file, a safetensors folder, or a hub name."
    )
    host: str = flag("127.0.0.1", "The address to listen on.", min_length=1)
    # None leaves HTTP to Serve's proxy.
    port: int | None = flag(8000, "The port to listen on.", ge=1, le=65535)
    api_key: values.Key | None = flag(
        default_api_key, f"Require this key of clients. Default: ${API_KEY_VARIABLE}.", repr=False
    )
    api_key_file: LocalPath | None = flag(None, "Require the key that this file holds.")
    no_api_key: bool = flag(False, "Require no key, even beyond loopback.")
    allow_origin: values.Origins = flag(
        (), "Admit web pages from here, such as http://localhost:3000. Repeat it for each."
    )
    threads: values.Threads = flag(None, "Compute threads. Default: one per physical core.")
    memory: values.MemorySize | None = flag(
        None, "The RAM to plan for, such as 480GB. Default: what is available."
    )
    resident_experts: int | None = flag(
        None,
        "Each layer's most used experts that stay in RAM. The others are read from the disk. "
        "Default: all, or what fits.",
        ge=0,
    )
    disk_bandwidth: float | None = flag(
        None,
        "Assume this many GB/s from the model's disk. Default: measured.",
        ge=0.001,
        allow_inf_nan=False,
    )
    max_context: values.Context = flag(
        None, "Tokens in a prompt and its reply, as in 128k. Default: the model's, or what fits."
    )
    quantize: Literal["q8", "q4"] | None = flag(
        None, "Round float weights to 8 or 4 bits while loading."
    )
    kv_dtype: Literal["bf16", "q8"] = flag(
        "bf16", "The KV cache's type. q8 holds 1.9 times the tokens, less exactly."
    )
    kv_tokens: Tokens | None = flag(
        None, "Tokens in a KV pool, which requests share. Default: two contexts, if they fit.", ge=2
    )
    deterministic: bool = flag(False, "The same logits, bit for bit, whatever else is running.")
    context_shift: Tokens | None = flag(
        None, "At a full context, keep this many first tokens, drop old ones and go on.", ge=0
    )
    speculate: Annotated[str, OnOrOff] | None = flag(
        None,
        "Where drafts come from: off, ngram, or beside n-grams mtp or a draft model's path or "
        "name. Default: ngram, but off on a GPU.",
        min_length=1,
    )
    experts_per_token: int | None = flag(
        None,
        "Experts for each token. Fewer are faster and less accurate. Default: the model's.",
        ge=1,
    )
    expert_scale: float | None = flag(
        None, "The factor on the routed experts' sum. Default: the model's.", gt=0, le=100
    )
    deferred_experts: int = flag(
        0, "This many of a token's experts join a layer late: faster, and less accurate.", ge=0
    )
    expert_workers: int | None = flag(
        None,
        "Processes for the experts. 0 runs them with attention. Default: one per NUMA node, "
        "or fewer if the experts are narrow.",
        ge=0,
        le=64,
    )
    attention_workers: int = flag(
        1, "Processes for attention, each with its own KV pool.", ge=1, le=16
    )
    cache_dir: LocalPath = flag(
        default_cache_dir, "Where prefixes are kept. Default: ~/.cache/moeray."
    )
    cache_size: values.DiskSize | None = flag(
        None,
        "Disk for prefixes, such as 50GB. 0 keeps none. Default: the folder's limit, or 20GiB.",
    )
    served_model_name: values.Names = flag(
        (), "The name that clients use. Repeat it for further names. Default: from MODEL."
    )
    chat_template: LocalPath | None = flag(None, "A Jinja file to use in place of the model's.")
    no_images: bool = flag(False, "Take only text, and set no memory aside for a vision tower.")
    image_max_tokens: Tokens | None = flag(
        None, "Scale pictures down to this many tokens. Default: the model's own limit.", ge=1
    )
    seed: values.Seed = flag(None, "Makes the seeds of requests that bring none repeatable.")
    temperature: float | None = request_default("temperature")
    top_k: int | None = request_default("top_k")
    top_p: float | None = request_default("top_p")
    min_p: float | None = request_default("min_p")
    presence_penalty: float | None = request_default("presence_penalty")
    frequency_penalty: float | None = request_default("frequency_penalty")
    repetition_penalty: float | None = request_default("repetition_penalty")
    max_tokens: values.Length = flag(
        None, "The most tokens in a reply, for requests that set none. Default: no limit."
    )
    reasoning: Annotated[Literal["on", "off", "auto"], OnOrOff] = flag(
        "auto", "Whether the model thinks, for requests that do not say."
    )
    reasoning_budget: values.Budget = flag(
        None, "The most tokens of thought, for requests that set none. Default: no limit."
    )
    reasoning_effort: Effort | None = request_default("reasoning effort")
    transport: Literal["auto", "object-ref"] = flag(
        "auto", "With object-ref, small batches too reach the experts through Ray's store."
    )
    recovery_timeout: float = flag(
        300,
        "Seconds that requests wait for a lost worker whose load does not advance.",
        ge=0,
        le=86_400,
    )
    drain_timeout: float = flag(
        30, "Seconds that open requests may go on after SIGTERM.", ge=0, le=86_400
    )
    isa: str | None = flag(
        None, "The kernels' instruction set, such as avx2. Default: this CPU's best."
    )
    device: values.Devices | None = flag(
        None,
        "Where attention runs: cpu (the default), cuda, cuda:0,cuda:1 for a worker on each, or "
        "cuda:0+cuda:1 to split one worker's layers.",
    )
    gpu_memory: values.GpuSizes | None = flag(
        None, "The most to use of each GPU, such as 24GB or 24GB+16GB. Default: what is free."
    )
    gpu_layers: int = flag(0, "Keep this many layers' experts on the GPU, and not in RAM.", ge=0)
    cpu_layers: int | None = flag(
        None,
        "Run this many first layers wholly on the CPU. Default: those that no GPU has room for.",
        ge=0,
    )
    hot_experts: int | None = flag(
        None, "Each layer's most used experts that the GPU holds too. Default: what fits.", ge=0
    )

    @property
    def hosted(self) -> bool:
        return isinstance(self, DeploySettings) and self.expert_hosts

    @property
    def drafts(self) -> bool:
        """On a GPU they can change a seeded reply, so there they must be asked for."""
        return self.speculate != "off" if self.speculate else not self.gpus

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in DRAFT_SOURCES else self.speculate

    @property
    def trades(self) -> Trades:
        return Trades(self.experts_per_token, self.expert_scale, self.deferred_experts)

    @property
    def gpus(self) -> tuple[tuple[int, ...], ...]:
        """Each attention worker's. A setting that only a GPU has implies the first ones."""
        if self.device is None:
            implied = len(self.gpu_memory or ()) or int(bool(self.gpu_layers or self.hot_experts))
            return (tuple(range(implied)),) if implied else ()
        workers = [] if self.device == "cpu" else self.device.split(",")
        return tuple(tuple(int(name[5:] or 0) for name in each.split("+")) for each in workers)

    def devices(self, worker: int) -> list[str]:
        """An attention worker's GPUs, as torch names them."""
        return [f"cuda:{gpu}" for gpu in self.gpus[worker]] if self.gpus else []

    @property
    def sampling(self) -> dict[str, float]:
        return self.model_dump(include=set(SAMPLING), exclude_none=True)

    @field_validator(*SAMPLING)
    @classmethod
    def _as_in_a_request(cls, value: float | None, info: ValidationInfo) -> float | None:
        if value is None:
            return None
        from moeray.cluster.fields import SamplingFields  # slow, and seldom needed

        name = str(info.field_name)
        try:
            return getattr(SamplingFields.model_validate({name: value}), name)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


class DeploySettings(Settings):
    """The `args` of the application, for `serve deploy`."""

    node: str | None = None  # a Ray node's address or its NODE_LABEL; None is the builder's
    expert_hosts: bool = False  # the experts are in applications of their own
    expert_replicas: int = Field(default=1, ge=1, le=8)  # how many of those hold each expert


class HostSettings(BaseModel):
    """The `args` of an expert host."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(min_length=1)
    node: str = Field(min_length=1)
    serves: str = "moeray"  # the application's name
    quantize: Literal["q8", "q4"] | None = None
    experts_per_token: int | None = Field(default=None, ge=1)
    speculate: Literal["mtp"] | None = None  # which adds a layer of experts
    threads: int | None = Field(default=None, ge=1)
    expert_workers: int | None = Field(default=None, ge=1, le=64)
    isa: str | None = None
    shares_cores: bool = False  # with attention, so its threads must sleep between layers
    memory: ByteSize | None = Field(default=None, gt=0)  # for experts
    memory_bandwidth: float | None = Field(default=None, gt=0, allow_inf_nan=False)  # GB/s
