"""The plan against what loading and a full step really take."""

import gc
from functools import partial

import pytest
import torch
from triton.runtime import KernelInterface

from moeray.kernels.gpu.limits import GRAPH_TOKENS, WRAPPER_BYTES
from moeray.workers.experts.mailbox import Mailbox
from moeray.workers.models.step import Span
from moeray.workers.planning.cards import kept_bytes
from moeray.workers.planning.plan import BRIDGE_BYTES, RING_SLOTS
from tests.gpu.rig import load
from tests.support.mtp import MtpReference
from tests.support.stateful_mtp import MTP_REFERENCES


def storages():
    tensors = (found for found in gc.get_objects() if type(found) is torch.Tensor)
    return {s.data_ptr(): s for s in map(torch.Tensor.untyped_storage, tensors)}


@pytest.mark.parametrize(
    ("family", "type", "settings"),
    [
        ("v3", "Q4_K", {"hot_experts": 3, "gpu_layers": 1}),
        ("v2", "BF16", {}),
        ("glm", None, {"mtp": True, "hot_experts": 2}),
        ("granite", "Q8_0", {"hot_experts": 2, "kv_dtype": "q8", "gpu_bytes": [2 << 30] * 2}),
        ("gpt-oss", None, {"hot_experts": 2, "gpu_layers": 1}),
        ("v4", None, {"mtp": True, "kv_dtype": "q8"}),
        ("v4", None, {"max_context": 4096}),  # with long steps
        ("glm-5.3", None, {"mtp": True}),
        ("v4.1", None, {"gpu_bytes": [2 << 30] * 2}),
    ],
)
def test_the_plan_counts_every_tensor(models, family, type, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr("moeray.workers.planning.planner.GPU_STEPS", (512,))
    if not settings.get("mtp"):
        path = models.gguf(family, type=type) if type else models.folder(family)
    else:
        path = MTP_REFERENCES.get(family, partial(MtpReference, family))().save(tmp_path)
    cards = []
    gc.collect()
    before = storages()
    model, hosts = load(
        path, torch.device("cpu"), stream_from=17, edit=lambda c: cards.append(c) or c, **settings
    )
    taken = sum(s.nbytes() for at, s in storages().items() if at not in before)
    mailboxes = sum(Mailbox(address).shape.bytes for address in hosts.addresses)
    flashinfer = (GRAPH_TOKENS * (1 + model.spec.mtp) + 1) * WRAPPER_BYTES
    flashinfer *= any(mixer.planned_on_gpu() for mixer in model.spec.mixers)
    # What is pinned on the host is a tensor too.
    kept = model.capacity.long_step_tokens * kept_bytes(model.spec)
    planned = (
        c.tensor_bytes - flashinfer + RING_SLOTS * c.ring_slot_bytes + mailboxes
        + c.host_embedding_bytes + kept * c.keeps_on_host
        for c in cards
    )  # fmt: skip
    assert taken == pytest.approx(sum(planned) + BRIDGE_BYTES * (len(cards) > 1), abs=32 << 10)

    model.warm_up()
    count = settings.get("max_context", 512)  # `Scratch` raises if it is too small
    assert len(model.forward([Span([0] * count, 0, range(count // 64))])) == 1
