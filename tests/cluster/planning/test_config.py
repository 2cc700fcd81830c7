import pytest
import yaml

from moeray.cluster.api.model import Defaults
from moeray.cluster.hosts.identity import experts_identity
from moeray.cluster.planning.config import prepare
from moeray.cluster.planning.summary import summarize, summarize_rates
from moeray.cluster.planning.survey import survey
from moeray.cluster.settings import DeploySettings, HostSettings, Settings
from moeray.workers.errors import UserError
from moeray.workers.planning.rates import Speeds
from tests.support.mtp import MtpReference


def prepared(model, **flags):
    return prepare(Settings(model=str(model), **flags), memory=10**10)


def test_the_default_name_is_the_models_however_it_is_given(models):
    folder, shard = models.folder("v2"), models.gguf("v2", split=True)
    assert prepared(folder).card.name == folder.name
    assert prepared(folder / "model.safetensors").card.name == folder.name
    assert prepared(models.gguf("v2")).card.name == "v2-mainline-BF16"
    assert "-of-" in shard.name
    assert prepared(shard).card.name == "v2-mainline-BF16"


def test_the_card_has_the_names_and_the_defaults(models):
    card = prepared(models.folder("v2"), served_model_name="a,b").card
    assert (card.name, card.aliases, card.defaults) == ("a,b", (), Defaults())
    thought = {"reasoning": "off", "reasoning_budget": 0, "reasoning_effort": "low"}
    flags = {"served_model_name": ["a", "b"], "temperature": 0, "top_k": 20, "max_tokens": "1k"}
    card = prepared(models.folder("v2"), **flags, **thought).card
    assert (card.name, card.aliases) == ("a", ("b",))
    assert card.defaults == Defaults({"temperature": 0, "top_k": 20}, 1024, False, 0, "low")


@pytest.mark.parametrize(("size", "runs"), [(None, True), ("1GB", True), (0, False)])
def test_only_a_size_of_zero_runs_no_cache_service(models, size, runs):
    assert bool(prepared(models.folder("v2"), cache_size=size).placement.of("cache")) == runs


@pytest.mark.parametrize(("cache_dir", "noticed"), [("new/cache", False), ("file/cache", True)])
def test_an_unusable_cache_folder_is_pointed_out(models, tmp_path, cache_dir, noticed):
    (tmp_path / "file").touch()
    notices = prepared(models.folder("v2"), cache_dir=tmp_path / cache_dir).notices
    assert any("--cache-dir" in notice for notice in notices) == noticed


def test_a_dense_model_gets_no_expert_workers(models):
    config = prepared(models.folder("llama"), expert_workers=2)
    assert not config.placement.of("expert") and not any(config.plan.expert_bytes)
    assert any("no routed experts" in notice for notice in config.notices)
    assert "3 layers, dense, " in summarize(config)
    assert "bound by RAM bandwidth" in summarize_rates(config, Speeds(1e8, *[1e10] * 4))


def test_mtp_adds_a_layer_that_expert_hosts_must_hold_too(models, tmp_path):
    folder = MtpReference("glm").save(tmp_path)
    config = prepared(folder, speculate="mtp")
    assert list(config.host_layers) == [1, 2] and "2 layers and MTP" in summarize(config)
    hosts = (survey(HostSettings(model=str(folder), node="n", speculate=s)) for s in (None, "mtp"))
    identity = experts_identity(config.checkpoint, None)
    assert [host.identity == identity for host in hosts] == [False, True]
    with pytest.raises(UserError, match="--speculate mtp needs"):
        prepared(models.folder("v2"), speculate="mtp")


def test_a_dense_model_is_refused_expert_hosts(models):
    settings = DeploySettings(model=str(models.folder("llama")), expert_hosts=True)
    with pytest.raises(UserError, match="no routed experts"):
        prepare(settings, memory=10**10)


def test_trades_are_announced(models):
    def notices(**flags):
        return " ".join(prepared(models.folder("v3"), **flags).notices)

    assert "differ" not in notices()
    said = notices(experts_per_token=3, expert_scale=2, deferred_experts=1)
    assert "3 experts per token, not 4; an expert scale of 2, not 2.5; 1 of each" in said
    assert "gains no speed here" in said
    with pytest.raises(UserError, match="cannot cross GPUs"):
        notices(deferred_experts=1, device="cuda:0+cuda:1")


def test_a_draft_model_is_in_the_plan(models):
    target, draft = models.folder("v3"), models.folder("granite")
    sizes = {"max_context": 512, "kv_tokens": 4096, "expert_workers": 0}
    both = prepared(target, speculate=str(draft), **sizes)
    first, second = (prepared(model, **sizes).plan for model in (target, draft))
    assert both.plan.kv_bytes == first.kv_bytes + second.kv_bytes
    weights = sum(tensor.nbytes for tensor in both.draft.tensors.values())
    added = both.plan.attention_bytes - first.attention_bytes
    assert weights < added < second.attention_bytes + second.expert_bytes[0]
    assert "draft model  3 layers, on attention's cores" in summarize(both)
    with pytest.raises(UserError, match=r"It fits with .*--speculate ngram"):
        prepare(both.settings.model_copy(update={"kv_tokens": None}), first.total_bytes)


def test_a_misspelled_source_of_drafts_is_refused(models):
    with pytest.raises(UserError, match=r"--speculate takes off, ngram, .* ngrams does not exist"):
        prepared(models.folder("v2"), speculate="ngrams")


def test_yaml_can_turn_drafts_off():
    assert Settings(**yaml.safe_load("model: m\nspeculate: off")).speculate == "off"
