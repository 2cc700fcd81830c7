from dataclasses import replace

import pytest

from moeray.cluster.api.model import Defaults
from moeray.cluster.cache.limit import Limit
from moeray.cluster.planning.config import prepare
from moeray.cluster.planning.summary import summarize
from moeray.cluster.settings import Settings
from tests.support.edits import copy_folder, edit_json
from tests.support.text import TEMPLATE


@pytest.fixture
def prepared(models, tmp_path):
    fixed = {"model": str(models.folder("v2")), "cache_dir": tmp_path / "cache"}
    return lambda **flags: prepare(Settings(**fixed, **flags), memory=10**10)


def test_a_model_that_runs_as_published_has_nothing_to_name(prepared):
    rows = summarize(prepared()).splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["attention-0", "expert-0", "cache"]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("quantize", "q8"),
        ("kv_dtype", "q8"),
        ("context_shift", 0),
        ("experts_per_token", 2),
        ("expert_scale", 1.5),
        ("deferred_experts", 1),
        ("seed", 0),
    ],
)
def test_what_changes_the_answer_is_named(prepared, setting, value):
    last = summarize(prepared(**{setting: value})).splitlines()[-1]
    assert last.startswith(f"  changes      --{setting.replace('_', '-')} {value}: ")


def test_another_template_and_the_servers_defaults_are_named(prepared, tmp_path):
    (template := tmp_path / "mine.jinja").write_text(TEMPLATE)
    config = prepared(chat_template=template)
    defaults = Defaults({"temperature": 0.0}, max_tokens=64, thinking=False)
    shown = summarize(replace(config, card=replace(config.card, defaults=defaults)))
    assert f"--chat-template {template}: " in shown
    assert "  defaults     temperature 0.0, max_tokens 64, thinking false" in shown


def test_a_checkpoints_setting_that_is_not_applied_is_named(models, tmp_path):
    folder = copy_folder(models.folder("v2"), tmp_path)
    edit_json(folder / "generation_config.json", typical_p=0.9)
    shown = summarize(prepare(Settings(model=str(folder)), memory=10**10))
    assert "  not applied  the checkpoint's typical_p" in shown


def test_the_cache_row_has_the_limit_that_the_folder_remembers(prepared, tmp_path):
    assert "up to 21.5 GB" in summarize(prepared())
    Limit(tmp_path / "cache", 200 * 10**9)
    assert "up to 200.0 GB" in summarize(prepared())
    assert "up to 5.0 GB" in summarize(prepared(cache_size="5GB"))


def test_the_memory_for_images_and_a_tower_that_no_card_holds_are_named(models, tmp_path):
    def prepared(**flags):
        settings = Settings(model=str(models.folder("k2.5-vision")), cache_dir=tmp_path, **flags)
        return prepare(settings, memory=10**11, find_gpus=False)

    assert "  images       up to 0.0 GB" in summarize(prepared())
    assert "images" not in summarize(prepared(no_images=True)).replace(str(tmp_path), "")
    flags = {"kv_tokens": 512, "hot_experts": 0}
    roomy = prepared(gpu_memory="8GB", **flags)
    assert "the vision tower, with" in summarize(roomy) and "slowly" not in summarize(roomy)
    tight = prepared(gpu_memory=f"{roomy.plan.cards[0].used_bytes - 10**6}", **flags)
    assert "No GPU has room for the vision tower" in summarize(tight)
