"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy
from importlib.util import find_spec

import pytest
import torch

if not find_spec("triton"):  # it has no wheels for macOS
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def device():
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    _hasten_interpreter()
    return torch.device("cpu")


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def ops(device):
    from moeray.kernels.gpu.ops import CudaOps

    return CudaOps(device, scratch_bytes=8 << 20, graph_tokens=0, flashinfer=False)


@pytest.fixture
def few_programs(device, monkeypatch):
    """The interpreter's time goes by the count of programs, whatever their size."""
    if device.type == "cpu":
        monkeypatch.setattr("moeray.kernels.gpu.stack.PROGRAMS", 1)
        monkeypatch.setattr("moeray.kernels.gpu.own_attention.PROGRAMS", 1)


@pytest.fixture
def random(device):
    """Makes seeded normal tensors on the device."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A V3 that is small enough for the interpreter: its folder, and the model itself."""
    from tests.support.families import random_model
    from tests.support.text import save_tokenizer

    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 96}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32}
    dims = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
    counts = {"num_hidden_layers": 2, "n_routed_experts": 8, "num_experts_per_tok": 2}
    model, folder = (
        random_model("v3", **sizes | heads | dims | counts),
        tmp_path_factory.mktemp("v3"),
    )
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return folder, model


def _hasten_interpreter():
    """It patches Triton's language again on every nested call, which takes most of its time."""
    from triton.runtime import interpreter

    patching_call, seen = interpreter.InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self.fn in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self.fn)
        return patching_call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
