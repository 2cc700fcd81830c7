"""Which layers have an indexer, in each spelling, and what is refused."""

import pytest
import transformers

from moeray.workers.checkpoints.families import family_of_config
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.open import open_checkpoint
from tests.support.edits import ABSENT, copy_folder, edit_json, edited_gguf
from tests.workers.checkpoints.test_refusals import assert_refused


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"index_topk_freq": 4},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 2, "index_topk_pattern": "FSS" * 26},
        {"index_topk_pattern": ["full", "shared"] * 39},
    ],
)
def test_layers_share_as_in_transformers(tmp_path, settings):
    config = transformers.GlmMoeDsaConfig(**settings)
    published = Fields(tmp_path, config.to_dict() | settings | {"indexer_types": None})
    mixers = family_of_config("glm_moe_dsa", tmp_path).design(published).spec.mixers
    assert ["shared" if mixer.shared else "full" for mixer in mixers] == config.indexer_types


@pytest.mark.parametrize(("context", "layers"), [(202_752, (0, 1, 2, 3)), (1 << 20, (0, 1, 2))])
def test_a_gguf_with_every_indexer_and_no_list(models, tmp_path, context, layers):
    def copy_indexers(tensors):
        for name in [name for name in tensors if name.startswith("blk.0.indexer")]:
            tensors |= {name.replace("0", layer): tensors[name] for layer in "13"}

    keys = {"glm-dsa.attention.indexer.types": ABSENT, "glm-dsa.context_length": context}
    checkpoint, _ = open_checkpoint(
        edited_gguf(models.reference("glm-5"), tmp_path, keys, copy_indexers)
    )
    assert (
        tuple(at for at, mixer in enumerate(checkpoint.spec.mixers) if not mixer.shared) == layers
    )
    assert ("blk.3.indexer.proj" in checkpoint.tensors) == (3 in layers)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indexer_types": ["shared", "full"] * 2}, "full for the first"),
        ({"indexer_types": ["full", "shared", "full"]}, "for each layer"),
        ({"indexer_types": ["full", "shared", "full", {}]}, "full or shared"),
        ({"indexer_types": ["full"] * 4}, "lacks the tensor blk.1.indexer"),
        ({"index_head_dim": 32}, "at least qk_rope_head_dim"),
        ({"index_head_dim": 512}, "index heads of 512"),
        ({"index_topk": ABSENT}, "index_topk"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"num_hidden_layers": 10**12, "indexer_types": ABSENT}, "num_hidden_layers"),
    ],
)
def test_settings_that_cannot_run(models, tmp_path, changes, cause):
    folder = copy_folder(models.folder("glm-5"), tmp_path)
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, folder, cause)
