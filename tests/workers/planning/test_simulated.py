"""DeepSeek-V3 on machines that are not here. The clock is simulated, so nothing is timed."""

import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from benchmarks import make_model, simulator, tasks
from moeray.cluster.cli import app
from moeray.workers.checkpoints.checkpoint import is_routed
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.planning.plan import GB
from moeray.workers.planning.planner import make_plan
from moeray.workers.planning.rates import Rates, Speeds

MACHINES = {
    "2 nodes": (64, 2, 300e9, {}),
    "8 nodes": (192, 8, 900e9, {}),
    "GPU": (64, 2, 300e9, {"gpu_memory": "24GB"}),
}


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    make_model.write_hollow_v3(path := tmp_path_factory.mktemp("v3") / "v3.gguf")
    return path


@pytest.fixture(scope="module", params=MACHINES)
def model(request, v3):
    *machine, flags = MACHINES[request.param]
    return simulator.machine(v3, *machine, **flags)


def test_a_prefill_keeps_most_of_its_speed_beside_a_stream_that_flows(model):
    alone, beside, flow, wait = simulator.beside_a_stream(model)
    assert alone / beside > 0.7 and wait < 1.5
    assert flow > 0.2 * model.rates.decode(0).tokens_per_second


def test_deep_in_a_prompt_others_are_served_within_seconds(model):
    step, cancel, short = simulator.deep_in_a_prompt(model)
    assert cancel < min(3, step / 10) and short < 6


def test_reaching_the_experts_takes_under_a_tenth(model):
    assert 0 < simulator.share_of("hand-overs", model.rates.decode(0).seconds) < 0.1
    assert simulator.share_of("object refs", model.rates.prefill(0).seconds) < 0.1


def test_a_cpus_steps_give_an_expert_96_tokens_if_they_fit_and_stay_brief(v3):
    def planned(**options):
        return make_plan(
            checkpoint, kv_tokens=8192, **{"available": 512 * GB, "cores": 96} | options
        )

    checkpoint = open_checkpoint(v3)[0]
    roomy = planned(expert_workers=8)
    assert roomy.capacity.step_tokens == 96 * 256 // 8 and roomy.object_store_bytes <= 2 * GB
    assert roomy.capacity.step_at(100_000) == planned(cores=16).capacity.step_tokens == 1024
    assert planned(cores=16, resident_experts=32).capacity.step_tokens > 1024
    assert planned(expert_workers=8, attention_workers=2).capacity.step_tokens == 1024
    assert planned(expert_workers=8, available=roomy.total_bytes - 1).capacity.step_tokens == 2048


def test_a_tokens_large_operations_give_every_thread_a_task(v3):
    traced = tasks.trace_layer(open_checkpoint(v3)[0], 192, 8, tokens=1, depth=4096)
    for name in ("attend_latent", "project 1536 to 24576", "project 16384 to 7168", "mlp"):
        assert max(count for count, _ in traced[name].jobs) >= 192
    assert traced["routed experts"].tasks >= 24 and traced["project 7168 to 256"].tasks >= 96


def test_a_codebook_makes_the_smallest_type_no_faster(v3):
    def decode(format):
        checkpoint = open_checkpoint(v3)[0]
        experts = {
            n: replace(t, format=format) for n, t in checkpoint.tensors.items() if is_routed(n)
        }
        checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, **experts})
        plan = make_plan(checkpoint, available=512 * GB)
        return Rates(checkpoint, plan, Speeds(224e9, 6.4e12, 1, 1, 1)).decode(0).tokens_per_second

    assert decode("IQ1_S") < decode("Q4_K") < decode("Q2_K")


def plan(*args):
    return CliRunner().invoke(app, ["plan", *map(str, args)], catch_exceptions=False).output


def test_the_plan_says_what_a_context_that_fills_the_card_costs(v3):
    flags = "--gpu-memory 24GB --memory 512GB --cores 64 --max-context 160k"
    shown = plan(v3, *flags.split())
    assert "RAM 200 GB/s" in shown
    assert float(re.search(r"most to gain is from --max-context \d+: (\S+) times", shown)[1]) > 1.3


def test_the_plan_names_hardware_where_no_flag_would_help(v3):
    assert "from twice the CPU's arithmetic" in plan(v3, "--memory", "512GB")


@pytest.mark.parametrize("family", ["v3.2", "llama", "flash-next", "v4.1", "gpt-oss"])
def test_this_host_is_measured_without_reading_a_weight(models, family, monkeypatch):
    monkeypatch.setattr("moeray.workers.planning.measured.FLUSH_BYTES", 0)
    monkeypatch.setattr("moeray.kernels.ceilings.ceilings", lambda _: (2e10, 4e11))
    shown = plan(models.folder(family))
    rates = [float(rate.replace(",", "")) for rate in re.findall(r"([\d.,]+) tokens/s", shown)]
    assert "measured kernels" in shown and len(rates) == 4 and min(rates) > 0
