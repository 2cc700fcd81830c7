"""The whole decoder, against transformers in float32."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.gpu.model import GpuDecoder
from moeray.workers.models.step import Progress, Span
from tests.gpu.rig import Hosts, load, logits_in_chunks, save_tiny
from tests.support.deferral import deferring
from tests.support.families import FAMILIES, random_model
from tests.support.mixed import stitched, stitched_logprobs
from tests.support.oracle import assert_right, logprobs, random_tokens
from tests.support.text import save_tokenizer

CHUNKS = [64, 3, 24, 12, 17, *[1] * 24]  # every kernel, and a graph that crosses a page
TWO_CARDS = [2 << 30, 2 << 30]


def oracle(reference, count, seed=0):
    tokens = random_tokens(count, reference.config.vocab_size, seed)
    return tokens, logprobs(reference, tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_right(cuda, models, family):
    tokens, expected = oracle(models.reference(family), sum(CHUNKS))
    model, _ = load(models.folder(family), cuda)
    logits = logits_in_chunks(model, tokens, CHUNKS)
    assert_right(expected, logits)
    assert_right(expected[-24:], logits[-24:])
    kernels = {"glm-flash": "triton", "v3.2": "", "glm-5": ""}  # five heads, and indexers
    assert model.parts[0].ops.attention.kernels == kernels.get(family, "flashinfer")
    assert model.counters()["gpu_graphs"] == 1


@pytest.mark.parametrize(
    "placement",
    [
        {"stream_from": 20},
        {"stream_from": None, "hot_experts": 5, "gpu_layers": 1},
        {"gpu_layers": 2},
        {"hot_experts": 16},
        {"gpu_bytes": TWO_CARDS, "stream_from": 20, "hot_experts": 5},
    ],
    ids=["streamed", "mixed", "pinned", "all-hot", "split"],
)
def test_quantized_experts_are_right_wherever_they_are(cuda, models, placement):
    tokens, expected = oracle(models.reference("v3", "Q4_K"), sum(CHUNKS))
    model, _ = load(models.gguf("v3", type="Q4_K"), cuda, **placement)
    model.warm_up()
    assert_right(expected, logits_in_chunks(model, tokens, CHUNKS))


def test_it_is_right_at_the_end_of_a_long_context(cuda, tmp_path):
    length, step, tail = 131_072, 2048, 64
    yarn = FAMILIES["v3"]["rope_parameters"] | {"original_max_position_embeddings": 4096}
    reference = random_model("v3", max_position_embeddings=length, rope_parameters=yarn)
    tokens = random_tokens(length, reference.config.vocab_size)
    reference.to(cuda)
    with torch.no_grad(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        logits = reference(torch.tensor([tokens], device=cuda), logits_to_keep=2 * tail)
    expected = logits.logits[0].log_softmax(-1).cpu().numpy()
    reference.cpu().bfloat16().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)

    model, _ = load(tmp_path, cuda, gpu_bytes=[3 << 30], max_context=length, stream_from=100)
    pages = range(length // 64)
    for start in range(0, length - tail, step):
        span = Span(tokens[start : min(start + step, length - tail)], start, pages, logits=tail)
        prefilled = model.forward([span]).copy()
    decoded = [
        model.forward([Span([tokens[at]], at, pages)]).copy() for at in range(length)[-tail:]
    ]
    assert_right(expected[:tail], prefilled)
    assert_right(expected[tail:], np.concatenate(decoded))


def test_batches_of_every_size_keep_their_sequences_apart(cuda, models):
    model, _ = load(models.folder("v3"), cuda, hot_experts=4)
    sequences = [oracle(models.reference("v3"), 12, seed) for seed in range(18)]
    done, expected, logits = [0] * 18, [], []
    for size in (18, 1, 2, 16, 5, 2, 17, 16, 5, 1, 2):
        spans = [Span([sequences[i][0][done[i]]], done[i], [i]) for i in range(size)]
        logits.append(model.forward(spans).copy())
        for i in range(size):
            expected.append(sequences[i][1][done[i]])
            done[i] += 1
    assert_right(np.array(expected), np.concatenate(logits))
    assert model.counters()["gpu_graphs"] == 4


def test_a_graph_outlives_its_expert_workers(cuda, models, monkeypatch):
    monkeypatch.setattr("moeray.workers.gpu.mailbox.DEADLINE_SECONDS", 1)
    model, hosts = load(models.folder("v3"), cuda)
    step = [Span([5], 0, [0])]
    before = [model.forward(step).copy() for _ in range(2)][-1]
    hosts.servers[1]._servers.clear()  # alive, but it answers no more
    with pytest.raises(ExpertsUnavailable, match="deadline"):
        model.forward(step)
    hosts.restart()
    assert np.array_equal(model.forward(step), before)
    assert model.counters()["gpu_graphs"] == 1


def test_a_page_survives_a_trip_to_the_host(cuda, models):
    model, _ = load(models.folder("v3"), cuda)
    model.forward([Span(range(64), 0, [0])])
    model.write_page(2, model.read_page(0))
    first, second = (model.forward([Span([9], 64, [page, 1])]).copy() for page in (0, 2))
    assert np.array_equal(first, second)


def test_a_tiny_model_is_right_also_without_a_gpu(device, tiny, few_programs):
    folder, reference = tiny
    tokens, expected = oracle(reference, 19)
    model, _ = load(folder, device, stream_from=17, hot_experts=1)
    logits = logits_in_chunks(model, tokens, [18, 1])
    assert_right(expected, logits)
    assert_right(expected[-1:], logits[-1:])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm", {"num_key_value_heads": 1, "head_dim": 64}),
        ("qwen2", {"num_hidden_layers": 1}),
        ("glm-5", {"indexer_types": ["full", "shared"], "index_n_heads": 8, "index_topk": 4}),
    ],
    ids=["norms-and-biases", "dense", "sparse"],
)
def test_other_kinds_of_model_also_without_a_gpu(device, family, changes, tmp_path, few_programs):
    folder, reference = save_tiny(family, tmp_path, **changes)
    tokens, expected = oracle(reference, 7)
    logits = logits_in_chunks(load(folder, device)[0], tokens, [6, 1])
    assert_right(expected, logits)
    assert_right(expected[-1:], logits[-1:])


def test_two_cards_share_the_expert_workers(device, tmp_path, few_programs, monkeypatch):
    """Each streams, then writes to the same mailbox. The rows are q8, and the prompt expanded."""
    monkeypatch.setattr("moeray.kernels.gpu.attention_ops.EXPAND_TOKENS", 18)
    folder, reference = save_tiny("v3", tmp_path, first_k_dense_replace=0)
    tokens, expected = oracle(reference, 20)
    model, hosts = load(folder, device, gpu_bytes=TWO_CARDS, stream_from=17, kv_dtype="q8")
    assert [part.held for part in model.parts] == [range(1), range(1, 2)]
    logits = logits_in_chunks(model, tokens, [18, 1, 1])
    assert_right(expected, logits)
    assert_right(expected[-2:], logits[-2:])
    assert ({order.layer for order in hosts.orders}, hosts.calls) == ({0, 1}, 4)


def test_a_paused_step_goes_on_after_another(device, tiny, few_programs):
    folder, reference = tiny
    tokens, expected = oracle(reference, 18)
    model, _ = load(folder, device, hot_experts=1)
    progress = Progress([Span(tokens, 0, [0], logits=18)])
    assert model.advance(progress, 1) is None
    model.forward([Span([7], 0, [1])])
    assert_right(expected, model.advance(progress, 1))


@pytest.mark.usefixtures("few_programs")
def test_its_kernels_run_before_it_waits_for_the_experts(device, tiny, monkeypatch):
    def finish_loading(hosts):
        seen.append((len(steps), hosts.calls, len(hosts.orders)))

    seen, steps, advance = [], [], GpuDecoder.advance
    monkeypatch.setattr(GpuDecoder, "advance", lambda *args: steps.append(0) or advance(*args))
    monkeypatch.setattr("moeray.workers.gpu.model.WARM_UP_TOKENS", (1, 17))
    monkeypatch.setattr(Hosts, "loaded", False)
    monkeypatch.setattr(Hosts, "finish_loading", finish_loading)
    model, _ = load(tiny[0], device, hot_experts=1)
    assert seen == [(1, 0, 0)]
    tokens, expected = oracle(tiny[1], 17)
    assert_right(expected, logits_in_chunks(model, tokens, [17]))


def test_deferred_experts_join_late_from_the_card_ring_and_mailbox(device, tmp_path, few_programs):
    folder, reference = save_tiny("v3", tmp_path, first_k_dense_replace=0)
    tokens, expected = oracle(deferring(reference, 1), 19)
    model, _ = load(folder, device, stream_from=17, hot_experts=2, deferred=1)
    logits = logits_in_chunks(model, tokens, [17, 2])
    assert_right(expected, logits)
    assert_right(expected[-2:], logits[-2:])
    with pytest.raises(AssertionError):
        assert_right(logprobs(reference, tokens), logits)


@pytest.mark.usefixtures("few_programs")
def test_layers_with_other_heads_get_their_own_attention(device, tiny, tmp_path):
    one, two = (save_tiny("llama", tmp_path / str(n), num_key_value_heads=n) for n in (1, 2))
    folders, references = zip(one, tiny, two, strict=True)
    model, _ = load(stitched(folders), device)
    tokens = random_tokens(8, 256)
    assert_right(stitched_logprobs(references, tokens), logits_in_chunks(model, tokens, [6, 1, 1]))
