import numpy as np
import pytest

from moeray.cluster.verify import paths
from tests.gpu.rig import load, logits_in_chunks, save_tiny
from tests.kernels.recurrent import Convolution, DeltaRule, check_gates, check_steps
from tests.support.families import HYBRIDS
from tests.support.oracle import assert_right, logprobs, random_tokens

TINY = {
    **{"num_hidden_layers": 2, "full_attention_interval": 2, "num_key_value_heads": 1},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 4},
    **{"head_dim": 128, "num_experts": 4, "ple_layer_ids": [1], "ple_embed_dim": 128},
    **{"indexer_head_dim": 32, "indexer_budget": 8},
}


@pytest.mark.parametrize(
    "make",
    [
        lambda ops: Convolution(ops, 96, taps=4, dilation=3, silu=True),
        lambda ops: DeltaRule(ops, 1, 2, 32, tiled=False),
        pytest.param(lambda ops: DeltaRule(ops, 2, 4, 96, tiled=True), marks=pytest.mark.slow),
        lambda ops: DeltaRule(ops, 2, 2, 32, tiled=False, floor=-5.0),
    ],
    ids=["convolution", "delta rule", "tiled delta rule", "decays by channel"],
)
def test_steps_leave_no_trace_of_what_is_taken_back(ops, make):
    check_steps(make(ops), 0, 90, sizes=(1, 9, 16, 17, 40))


def test_gates(ops):
    check_gates(ops)


@pytest.mark.usefixtures("few_programs")
@pytest.mark.slow
def test_flash_next_is_right_also_without_a_gpu(device, tmp_path):
    folder, reference = save_tiny("flash-next", tmp_path, **TINY)
    tokens, (model, _) = random_tokens(24, 256), load(folder, device)
    assert_right(logprobs(reference, tokens), logits_in_chunks(model, tokens, [18, 3, 1, 1, 1]))


@pytest.mark.parametrize("family", HYBRIDS)
def test_every_family_is_right_on_every_path(cuda, models, family):
    script = paths.script_at(tokens := random_tokens(400, 256), 256)
    model, _ = load(models.folder(family), cuda)
    last = len(script.prompt) + len(script.reply) - 1
    expected = logprobs(models.reference(family), tokens[:last])[-len(script.reply) :]
    for path in (paths.plain, *paths.ENGINE_PATHS):
        assert_right(expected, np.asarray(path(model, script)))
