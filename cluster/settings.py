"""The one settings model: each field is a flag of `moeray serve`, and an `args` key of Serve's."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, field_validator

from moeray.workers.trades import Trades

API_KEY_VARIABLE = "MOERAY_API_KEY"
NODE_LABEL = "moeray-node"
DEFAULT_CACHE_BYTES = 20 << 30


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moeray"


def default_api_key() -> str | None:
    return os.environ.get(API_KEY_VARIABLE) or None


def flag(default: Any, help: str, **limits: Any) -> Any:
    """A callable default is called each time."""
    given: dict[str, Any] = {"default_factory" if callable(default) else "default": default}
    return Field(**given, description=help, validate_default=True, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(
        min_length=1, description="A GGUF file, a safetensors folder, or a hub name."
    )
    host: str = flag("127.0.0.1", "The address to listen on.", min_length=1)
    # None leaves HTTP to Serve's proxy.
    port: int | None = flag(8000, "The port to listen on.", ge=1, le=65535)
    api_key: str | None = flag(
        default_api_key, f"Require this key of clients. Default: ${API_KEY_VARIABLE}.", repr=False
    )
    threads: int | None = flag(None, "Compute threads. Default: one per physical core.", ge=1)
    max_context: int | None = flag(
        None, "Tokens in a prompt and its reply. Default: the model's limit, or what fits.", ge=2
    )
    quantize: Literal["q8", "q4"] | None = flag(
        None, "Round float weights to 8 or 4 bits while loading."
    )
    kv_dtype: Literal["bf16", "q8"] = flag(
        "bf16", "The KV cache's type. q8 holds 1.9 times the tokens, less exactly."
    )
    kv_tokens: int | None = flag(
        None, "Tokens in a KV pool, which requests share. Default: two contexts, if they fit.", ge=2
    )
    deterministic: bool = flag(False, "The same logits, bit for bit, whatever else is running.")
    context_shift: int | None = flag(
        None, "At a full context, keep this many first tokens, drop old ones and go on.", ge=0
    )
    speculate: str = flag(
        "ngram",
        "Where drafts come from: off, ngram, mtp, or a draft model's path or name.",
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
        "Processes for the experts. 0 runs them with attention. Default: one per NUMA node.",
        ge=0,
        le=64,
    )
    attention_workers: int = flag(
        1, "Processes for attention, each with its own KV pool.", ge=1, le=16
    )
    cache_dir: Path = flag(default_cache_dir, "Where prefixes are kept. Default: ~/.cache/moeray.")
    cache_size: ByteSize | None = flag(
        None,
        "Disk for prefixes, such as 50GB. 0 keeps none. Default: the folder's limit, or 20GiB.",
        ge=0,
    )
    served_model_name: str | None = flag(
        None, "The name that clients use. Default: from MODEL.", min_length=1
    )
    chat_template: Path | None = flag(None, "A Jinja file to use in place of the model's.")
    seed: int | None = flag(None, "Makes the seeds of requests that bring none repeatable.")
    transport: Literal["auto", "object-ref"] = flag(
        "auto", "How activations reach the expert workers. object-ref, through Ray, is slower."
    )
    recovery_timeout: float = flag(
        300, "Seconds that requests wait for a lost worker before they fail.", ge=0, le=86_400
    )
    drain_timeout: float = flag(
        30, "Seconds that open requests may go on after SIGTERM.", ge=0, le=86_400
    )
    isa: str | None = flag(
        None, "The kernels' instruction set, such as avx2. Default: this CPU's best."
    )
    device: str | None = flag(
        None,
        "Where attention runs: cpu (the default), cuda, cuda:0,cuda:1 for a worker on each, or "
        "cuda:0+cuda:1 to split one worker's layers.",
    )
    gpu_memory: tuple[ByteSize, ...] | None = flag(
        None, "The most to use of each GPU, such as 24GB or 24GB+16GB. Default: what is free."
    )
    gpu_layers: int = flag(0, "Keep this many layers' experts on the GPU, and not in RAM.", ge=0)
    hot_experts: int | None = flag(
        None, "Each layer's most used experts that the GPU holds too. Default: what fits.", ge=0
    )

    @property
    def hosted(self) -> bool:
        return isinstance(self, DeploySettings) and self.expert_hosts

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in ("off", "ngram", "mtp") else self.speculate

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

    @field_validator("speculate", mode="before")
    @classmethod
    def _off_in_yaml(cls, source: Any) -> Any:
        return "off" if source is False else source

    @field_validator("device")
    @classmethod
    def _names_devices(cls, device: str | None) -> str | None:
        if device is None:
            return None
        if not re.fullmatch(r"cpu|cuda|cuda:\d{1,3}([,+]cuda:\d{1,3}){0,15}", device):
            raise ValueError("Use cpu, cuda, cuda:1, or several as cuda:0,cuda:1 or cuda:0+cuda:1")
        if len({worker.count("+") for worker in device.split(",")}) > 1:
            raise ValueError("Give every attention worker as many GPUs")
        return device

    @field_validator("gpu_memory", mode="before")
    @classmethod
    def _one_for_each_card(cls, sizes: Any) -> Any:
        if isinstance(sizes, str):
            return sizes.split("+")
        return [sizes] if isinstance(sizes, int | float) else sizes

    @field_validator("gpu_memory")
    @classmethod
    def _leaves_room(cls, sizes: tuple[ByteSize, ...] | None) -> tuple[ByteSize, ...] | None:
        if sizes is not None and not (0 < len(sizes) <= 16 and min(sizes) > 0):
            raise ValueError("Give from 1 to 16 sizes, each above 0")
        return sizes

    @field_validator("cache_size")
    @classmethod
    def _has_a_unit(cls, size: ByteSize | None) -> ByteSize | None:
        """A forgotten unit would evict every stored block."""
        if size and size < 10**6:
            raise ValueError(f"{size:d} bytes is too little. Give a unit, as in 50GB, or 0")
        return size

    @field_validator("cache_dir", "chat_template")
    @classmethod
    def _anchor(cls, path: Path | None) -> Path | None:
        """Workers have another home and working directory."""
        return path and Path(os.path.expanduser(path)).absolute()

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise ValueError("Use printable ASCII characters, without spaces")
        return key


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
