"""What a user is told about attention's kernels, on hosts that are made up here."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from moeray.cluster.planning.config import prepare
from moeray.cluster.planning.summary import summarize
from moeray.cluster.settings import Settings
from moeray.kernels.gpu import toolchain
from moeray.kernels.gpu.attention import AttentionMaker
from moeray.kernels.gpu.backend import HeadShape, choose_backend
from moeray.kernels.gpu.own_attention import Heads, OwnAttention
from moeray.workers.machine.cards import Card
from moeray.workers.models.backends import attention_backends
from tests.gpu.reference import paged_batch
from tests.gpu.rig import load

MLA, ADA = HeadShape(128, 512, 64), (8, 9)
FAILED_BUILD = """Ninja build failed. Ninja output:
ninja: Entering directory `/cache/batch_mla'
[4/4] c++ plan.o run.o -Werror -shared -L/usr/local/lib64 -lcudart -lcuda -o batch_mla.so
FAILED: [code=1] batch_mla.so
/usr/bin/ld: cannot find -lcudart: No such file or directory
collect2: error: ld returned 1 exit status
"""


class Host:
    """At first it has FlashInfer, and no nvcc."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.setenv = folder, monkeypatch.setenv
        for name in ("CUDA_HOME", "CUDA_PATH", "FLASHINFER_NVCC"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv("FLASHINFER_DISABLE_VERSION_CHECK", raising=False)
        monkeypatch.setattr(toolchain, "DEFAULT_TOOLKIT", folder / "default")
        monkeypatch.setattr(toolchain, "shutil", SimpleNamespace(which=lambda _: self.on_path))
        package = ModuleType("flashinfer")
        package.__spec__ = ModuleSpec("flashinfer", None)
        monkeypatch.setitem(sys.modules, "flashinfer", package)
        monkeypatch.syspath_prepend(folder)
        self.on_path = None
        self.install("flashinfer_python", "0.7.6")
        self.install("flashinfer_jit_cache", "0.7.5+cu130")  # left behind by an upgrade

    def install(self, name, version):
        (info := self.folder / f"{name}.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    def nvcc(self, toolkit, release):
        (path := self.folder / toolkit / "bin/nvcc").parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
        path.chmod(0o755)
        return path


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


def test_without_nvcc_it_takes_prebuilt_kernels_of_its_own_release(host):
    found = choose_backend(MLA, "bf16", ADA)
    assert found.kernels == "triton" and f"no nvcc (it tries {host.folder}/default" in found.reason
    assert "CUDA_HOME" in found.remedy and "flashinfer download-kernels" in found.remedy
    host.install("flashinfer_jit_cache", "0.7.6+cu130")
    assert str(choose_backend(MLA, "bf16", ADA)) == "Attention uses FlashInfer."


def test_nvcc_is_looked_for_in_flashinfers_order(host):
    def is_taken(nvcc):
        return f"{nvcc} is from CUDA 11.8" in choose_backend(MLA, "bf16", ADA).reason

    assert is_taken(host.nvcc("default", "11.8"))
    host.on_path = host.nvcc("path", "11.8")
    assert is_taken(host.on_path)
    for name in ("CUDA_PATH", "CUDA_HOME"):
        host.setenv(name, str(host.folder / name))
        assert "no nvcc" in choose_backend(MLA, "bf16", ADA).reason
        assert is_taken(host.nvcc(name, "11.8"))
    host.setenv("FLASHINFER_NVCC", str(own := host.nvcc("own", "11.8")))
    assert is_taken(own)


@pytest.mark.parametrize(
    ("release", "architecture", "needed"),
    [
        ("12.0", ADA, None),
        ("12.2", (9, 0), "12.3"),
        ("12.6", (12, 0), "12.8"),
        ("12.8", (12, 0), None),
        ("12.8", (12, 1), "12.9"),
        ("12.10", (12, 1), None),
    ],
)
def test_a_newer_card_needs_a_newer_nvcc(host, release, architecture, needed):
    host.nvcc("default", release)
    found = choose_backend(MLA, "bf16", architecture)
    assert found.kernels == ("triton" if needed else "flashinfer")
    assert not needed or (f"CUDA {release}," in found.reason and needed in found.remedy)


def test_every_obstacle_is_named_at_once(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    found = choose_backend(MLA, "q8", ADA)
    assert "--kv-dtype q8, and FlashInfer is not installed" in found.reason
    assert "--kv-dtype bf16" in found.remedy and "'.[gpu]'" in found.remedy


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (HeadShape(20, 512, 64), "divides 128, not 20"),
        (HeadShape(16, 96, 64), "not 96 and 64"),
        (HeadShape(16, 512, 32), "not 512 and 32"),
        (HeadShape(20, 96), "256 values, not 96"),
    ],
)
def test_nothing_is_to_be_installed_for_a_shape_that_it_refuses(host, shape, cause):
    found = choose_backend(shape, "q8", ADA)
    assert (found.kernels, found.remedy) == ("triton", None) and cause in found.reason


@pytest.fixture
def prepared(models, monkeypatch):
    find_card = mock.Mock(return_value=Card("card", ADA, 8 << 30))
    monkeypatch.setattr("moeray.cluster.planning.gpu_memory.find_card", find_card)

    def prepared(family, *memory, find_gpus=True, **flags):
        settings = Settings(model=str(models.folder(family)), device="cuda", **flags)
        config = prepare(settings, *memory, find_gpus=find_gpus)
        assert find_card.call_count == find_gpus
        find_card.reset_mock()
        return config

    return prepared


def test_the_summary_judges_only_this_host_by_its_nvcc(host, prepared):
    shown = summarize(prepared("v3"))
    assert "\n  kernels      Attention uses slower Triton kernels, because" in shown
    assert f"/default/bin/nvcc).\n{'':15}Install the CUDA toolkit, 12.0 or later" in shown
    for other in (prepared("v3", 1 << 40), prepared("v3", find_gpus=False, gpu_memory="8GB")):
        assert "uses FlashInfer, if that host has it, and nvcc" in summarize(other)
    assert "cannot read --kv-dtype q8." in summarize(prepared("v3", 1 << 40, kv_dtype="q8"))


@pytest.mark.parametrize(
    ("family", "features"),
    [("glm-5", ["an indexer"]), ("gpt-oss", ["a sliding window", "sinks"])],
)
def test_some_models_always_use_triton(host, prepared, family, features):
    assert list(map(str, prepared(family).attention)) == [
        f"Attention with {feature} always uses Triton kernels." for feature in features
    ]


def test_a_worker_reports_its_plans_choice_until_compiling_fails(
    host, prepared, models, device, monkeypatch, caplog
):
    host.nvcc("default", "13.0")
    wrappers = mock.Mock(**{"Latent.return_value.plan.side_effect": RuntimeError(FAILED_BUILD)})
    monkeypatch.setitem(sys.modules, "moeray.kernels.gpu.flashinfer_attention", wrappers)
    maker = AttentionMaker(device, flashinfer=True)
    monkeypatch.setattr("moeray.kernels.gpu.ops.AttentionMaker", lambda *_: maker)
    model, _ = load(models.folder("v3"), device)
    assert attention_backends(model) == prepared("v3").attention
    assert attention_backends(model)[0].kernels == "flashinfer"

    lengths = [(1, 1)]
    step = torch.empty(0, dtype=torch.bfloat16), paged_batch(lengths, device, 1), lengths, False
    for _ in range(2):
        assert isinstance(maker.planned(Heads(4, 1, 512, 64, 0.1), *step), OwnAttention)
    (found,) = attention_backends(model)
    assert found.kernels == "triton" and "CUDA_HOME" in found.remedy
    assert found.reason.endswith("/usr/bin/ld: cannot find -lcudart: No such file or directory.")
    assert (caplog.messages, wrappers.Latent.call_count) == ([str(found)], 1)
