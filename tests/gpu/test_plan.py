import re
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import make_model
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import StoredTower
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.towers.kinds import KINDS
from moeray.workers.errors import UserError
from moeray.workers.planning.plan import GB, RING_SLOTS
from moeray.workers.planning.planner import make_plan
from moeray.workers.planning.rates import Hosts, Rates, Speeds

CONTEXT = 131_072
RAM = 512 * GB


@pytest.fixture(scope="module")
def v3_file(tmp_path_factory):
    """DeepSeek-V3's header at Q4_K_M, before a hole of 400 GB."""
    make_model.write_hollow_v3(path := tmp_path_factory.mktemp("v3") / "v3.gguf")
    assert path.stat().st_size == pytest.approx(404 * GB, rel=0.01)  # the published files' size
    return path


@pytest.fixture(scope="module")
def v3(v3_file):
    return open_checkpoint(v3_file)[0]


def fits(plan):
    return all(card.spare_bytes >= 0 for card in plan.cards)


def test_v3_plans_into_24_gb_at_full_context(v3):
    plan = make_plan(v3, [24 * GB], max_context=CONTEXT, available=RAM)
    [card] = plan.cards
    assert fits(plan)
    assert plan.capacity.pages * PAGE_TOKENS >= CONTEXT
    assert card.pool_bytes >= CONTEXT * 61 * 576 * 2
    assert 10 * GB < card.weight_bytes < 11.5 * GB
    assert plan.capacity.step_tokens >= 2048
    assert (plan.capacity.long_step_tokens, plan.cpu_layers) == (32_768, 0)
    assert RING_SLOTS * card.ring_slot_bytes <= GB


def test_the_pool_has_the_tokens_and_type_that_are_asked_for(v3):
    plan = make_plan(v3, [24 * GB], kv_dtype="q8", kv_tokens=250_000, available=RAM)
    assert (plan.capacity.pages, plan.capacity.context) == (3907, v3.spec.max_context)
    assert fits(plan) and plan.cards[0].pool_bytes == 3907 * 64 * 61 * 18 * 34


def test_unequal_cards_take_layers_by_their_size(v3):
    settings = {"max_context": CONTEXT, "kv_tokens": CONTEXT, "available": RAM}
    [whole] = make_plan(v3, [24 * GB], **settings).cards
    plan = make_plan(v3, [12 * GB, 8 * GB, 16 * GB], **settings)
    assert fits(plan) and [layer for card in plan.cards for layer in card.layers] == [*range(61)]
    assert len(plan.cards[1].layers) < len(plan.cards[0].layers) < len(plan.cards[2].layers)
    assert sum(card.weight_bytes for card in plan.cards) == whole.weight_bytes
    assert sum(card.pool_bytes for card in plan.cards) == whole.pool_bytes


def test_a_card_with_pinned_experts_takes_fewer_layers(v3):
    plan = make_plan(v3, [24 * GB] * 2, max_context=CONTEXT, gpu_layers=2, available=RAM)
    assert fits(plan) and len(plan.cards[1].layers) < 12
    assert [plan.cards[1].places[layer] for layer in (59, 60)] == [256, 256]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"gpu_bytes": [16 * GB]}, "max_context"),
        ({"gpu_bytes": [8 * GB, 10 * GB]}, "max_context"),
        ({"gpu_bytes": [20 * GB]}, "kv_dtype"),
        ({"gpu_bytes": [24 * GB], "kv_tokens": 300_000}, "kv_tokens"),
        ({"gpu_bytes": [32 * GB], "gpu_layers": 4}, "gpu_layers"),
        ({"gpu_bytes": [24 * GB], "hot_experts": 20}, "hot_experts"),
        ({"gpu_bytes": [80 * GB], "available": 380 * GB}, "gpu_layers"),
    ],
)
def test_a_refusal_names_a_setting_that_fits(v3, settings, remedy):
    settings = {"max_context": CONTEXT, "available": RAM, "cpu_layers": 0} | settings
    with pytest.raises(UserError) as refusal:
        make_plan(v3, **settings)
    value = re.search(rf"--{remedy.replace('_', '-')} (\w+)", str(refusal.value))[1]
    plan = make_plan(v3, **settings | {remedy: int(value) if value.isdigit() else value})
    assert fits(plan) and plan.total_bytes <= settings["available"]


@pytest.mark.parametrize("context", [None, CONTEXT])
def test_a_card_of_12_gb_leaves_as_few_layers_as_it_can_to_the_cpu(v3, context):
    plan = make_plan(v3, [12 * GB], max_context=context, available=RAM)
    [card], least = plan.cards, context or 32_768
    assert fits(plan) and card.layers == range(plan.cpu_layers, 61) and plan.cpu_layers > 0
    assert plan.capacity.context >= least
    assert plan.kv_bytes + card.pool_bytes == plan.capacity.pages * PAGE_TOKENS * 61 * 576 * 2
    fewer = make_plan(v3, [13 * GB], max_context=least, available=RAM)
    assert 0 < plan.cpu_layers - fewer.cpu_layers < 6


@pytest.mark.parametrize(("size", "context"), [(12, None), (12, CONTEXT), (16, None), (24, None)])
def test_a_tower_of_kimis_sizes_gets_its_place_on_a_full_card(v3, size, context):
    [kimi] = (kind.published for kind in KINDS if kind.projector == "kimik25")
    layer = [(kimi.hidden, kimi.hidden)] * 4 + [(kimi.inner, kimi.hidden)] * 2
    shapes = {f"blk.{at}.{n}": shape for at in range(kimi.layers) for n, shape in enumerate(layer)}
    shapes |= {"mm.up": (4608, 4608), "mm.out": (7168, 4608), "position_embd": (4096, 1152)}
    tensors = {
        name: replace(v3.tensors["output"], format="BF16", rows=rows, columns=columns)
        for name, (rows, columns) in shapes.items()
    }
    spec = replace(v3.spec, vision=replace(kimi, out_dims=7168))
    plan, blind = (
        make_plan(each, [size * GB], max_context=context, available=RAM)
        for each in (replace(v3, spec=spec, tower=StoredTower(tensors, {})), v3)
    )
    assert fits(plan) and 0 < plan.cards[0].tower_bytes < 0.45 * GB
    assert plan.capacity.context >= blind.capacity.context - 7168
    assert plan.capacity.long_step_tokens == blind.capacity.long_step_tokens


def test_only_a_card_that_holds_every_expert_goes_without_long_steps(v3):
    nearly, wholly = (make_plan(v3, [size * GB], available=RAM) for size in (420, 480))
    assert (nearly.capacity.long_step_tokens, wholly.capacity.long_step_tokens) == (32_768, 0)


@pytest.mark.parametrize(("cards", "context"), [([14], 16_384), ([24, 4], 100_000)])
def test_the_default_context_grows_where_no_whole_long_step_fits(v3, cards, context):
    plan = make_plan(v3, [size * GB for size in cards], available=RAM)
    assert fits(plan) and plan.capacity.context >= context and not plan.cpu_layers


def test_layers_go_to_the_cpu_only_where_the_model_can_be_divided(v3):
    with pytest.raises(UserError, match="nearest that works is 58"):
        make_plan(v3, [80 * GB], cpu_layers=60, gpu_layers=3, available=RAM)


def test_a_prompt_of_32k_is_projected_from_the_schedule(v3):
    """403 GB at 25 GB/s, and then the attention and the other products at 150 TFLOPS."""

    def rate(*cards, tokens=None):
        plan = make_plan(v3, cards, max_context=CONTEXT, hot_experts=0, available=RAM)
        return Rates(v3, plan, Speeds(300e9, 10e12, 900e9, 150e12, 25e9)).prefill(0, tokens)

    one, two = rate(24 * GB), rate(24 * GB, 24 * GB)
    assert one.seconds["PCIe"] * 32_768 == pytest.approx(403 / 25, rel=0.03)
    assert one.tokens_per_second == pytest.approx(750, rel=0.05)
    assert two.tokens_per_second > 1.15 * one.tokens_per_second
    one, two = rate(24 * GB, tokens=8192), rate(24 * GB, 24 * GB, tokens=8192)
    assert two.tokens_per_second > 1.3 * one.tokens_per_second


def test_ram_and_gpu_memory_add_up(v3):
    settings = {"hot_experts": 0, "available": RAM}
    none, some = (make_plan(v3, [80 * GB], gpu_layers=n, **settings) for n in (0, 3))
    assert sum(none.expert_bytes) - sum(some.expert_bytes) == some.resident_expert_bytes > 18 * GB


def test_spare_memory_becomes_context_and_then_hot_experts(v3):
    small, large = (make_plan(v3, [size * GB], available=RAM) for size in (20, 48))
    assert 32_768 < small.capacity.context < large.capacity.context == v3.spec.max_context
    assert min(large.cards[0].places.values()) >= 5
    assert fits(small) and 0 <= large.cards[0].spare_bytes < 2 * GB


def test_rates_follow_from_the_published_sizes(v3):
    plan = make_plan(v3, [24 * GB], max_context=CONTEXT, hot_experts=0, available=RAM)
    rates = Rates(v3, plan, Speeds(200e9, 3e12, 1e20, 1e20, 25e9))
    experts = 400 * GB  # 654B weights at 4.9 bits
    decode, prefill = rates.decode(0), rates.prefill(0)
    assert (decode.bound, prefill.bound) == ("RAM bandwidth", "PCIe")
    assert decode.seconds["RAM bandwidth"] == pytest.approx(experts / 32 / 200e9, rel=0.02)
    streamed = 32_768 * 25e9 / experts
    assert prefill.tokens_per_second == pytest.approx(streamed, rel=0.02)

    hosts = Hosts(((128, 200e9), (128, 100e9)), 1e9)
    rates = Rates(v3, plan, Speeds(1, 1e20, 1e20, 1e20, 1e20, hosts))
    network = 58 * 2 * 2 * 4 * 7168 / 1e9  # nearly every token goes to both
    assert rates.prefill(0).seconds["the network"] == pytest.approx(network, rel=0.01)
    reading = experts / 32 / 2 / 100e9
    assert 1 / rates.decode(0).tokens_per_second == pytest.approx(reading + network, rel=0.02)


@pytest.fixture
def moeray():
    pytest.importorskip("pydantic")  # a GPU host may have only what the benchmark needs
    from typer.testing import CliRunner

    from moeray.cluster.cli import app

    return lambda *args: CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def test_the_command_plans_for_another_machine(moeray, v3_file):
    flags = "--gpu-memory 24GB --memory 512GB --max-context 131072 --device cuda:0,cuda:3"
    shown = moeray(
        "plan", v3_file, *flags.split(), "--memory-bandwidth", 300, "--cpu-tops", 10
    ).output
    assert len(re.findall(r"cuda:[03]: 2\d\.\d of 24\.0 GB", shown)) == 2
    assert re.search(r"decode .* at token +0, bound by RAM bandwidth", shown)
    assert re.search(r"prefill .* at token 131,072, bound by attention", shown)
    assert "expert-0     28 cores: 402.6 GB" in shown and "CPU 0" not in shown


def test_the_plan_says_which_layers_are_on_the_cpu_and_how_to_avoid_it(moeray, v3_file):
    flags = "--gpu-memory 20GB --memory 512GB --max-context 131072"
    shown = moeray("plan", v3_file, *flags.split()).output
    assert re.search(r"attention-0  32 cores: .* with layers 0 to \d", shown)
    assert re.search(r"layers run on the CPU.* fits with --max-context \d+ or --kv-dtype q8", shown)


def test_the_plan_shows_each_card_and_numa_node(moeray, v3_file):
    flags = ["--gpu-memory", "16GB+12GB", "--cores", 64, "--numa-nodes", 2, "--memory"]
    shown = moeray("plan", v3_file, *flags, "512GB").output
    assert re.search(r"cuda:0, layers 0 to .* of 16.0 GB(.|\n)*cuda:1, .* to 60: .* of 12.0", shown)
    assert re.findall(r"31 cores, NUMA node (\d): 201.3 GB", shown) == ["0", "1"]


def test_the_plan_shows_each_expert_host(moeray, v3_file):
    flags = ["--gpu-memory", "24GB", "--memory", "32GB", "--expert-host", "512GB:2:100"]
    shown = moeray("plan", v3_file, *flags, "--expert-host", "128GB").output
    assert "expert-0" not in shown and shown.count("NUMA node") == 2
    assert re.findall(r"host-\d +(\d+) experts", shown) == ["187", "69"]  # 85% of 128 GB is full
    with pytest.raises(UserError, match=r"memory for \d+ of the 256 experts"):
        moeray("plan", v3_file, *flags[:-1], "256GB")


def test_the_command_plans_for_the_cpu(moeray, tiny):
    shown = moeray("plan", tiny[0]).output
    assert "expert-0" in shown and "measured kernels" in shown and "cuda" not in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device gpu", "Use cpu, cuda"),
        ("--device cpu --gpu-layers 1", "need --device cuda"),
        ("--gpu-memory lots", "--gpu-memory"),
        ("--gpu-memory 8GB --gpu-layers 2", "--gpu-layers is 2, but this model allows at most 1"),
        ("--gpu-memory 8GB --hot-experts 9", "allows at most 8"),
        ("--gpu-memory 8GB --attention-workers 2", "a GPU for each"),
        ("--device cuda:0+cuda:1,cuda:2", "as many GPUs"),
        ("--device cuda:0 --gpu-memory 8GB+8GB", "2 sizes, but --device gives a worker 1"),
        ("--gpu-memory 24", "Give a unit"),
        ("--gpu-memory 8GB+0", "each above 0"),
        ("--gpu-memory 8GB+8GB+8GB", "GPUs is 3, but this model allows at most 2"),
        ("--gpu-memory 8GB --max-context 200 --kv-tokens 100", "must hold a context of 200"),
        ("--numa-nodes 2", "Give its --memory"),
        ("--memory 8GB --cores 1 --numa-nodes 2", "Raise --cores"),
        ("--expert-host 8GB:0", "--expert-host, its nodes"),
        ("--gpu-memory 100MB", "on the GPU, but 0.1 GB is available"),
        (
            "--device cuda:99",
            "no cuda:99|No NVIDIA driver" if torch.version.cuda else "built without CUDA",
        ),
    ],
)
def test_bad_settings_are_refused(moeray, tiny, flags, message):
    with pytest.raises(UserError, match=message):
        moeray("plan", tiny[0], *flags.split())


def test_a_gpu_without_the_extra_is_refused_with_the_remedy(moeray, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(UserError, match=r"not installed: nvidia-ml-py\..*'\.\[gpu\]'"):
        moeray("plan", tiny[0], "--device", "cuda")
