"""`moeray verify` on the GPU's paths."""

import pytest

from moeray.cluster.verify import checks, paths
from moeray.workers.gpu import load as gpu_load
from tests.cluster.verify.test_verify import verify
from tests.gpu.rig import NEVER


def test_every_path_passes(cuda, models):
    passed, error = verify(models.folder("v3"), "--device", "cuda", "--hot-experts", "4")
    assert error is None
    assert passed[-7:] == [f"gpu {path.__name__}" for path in (paths.plain, *paths.ENGINE_PATHS)]


@pytest.mark.parametrize("faulty", [False, True])
def test_the_plain_path_also_without_a_gpu(device, tiny, few_programs, monkeypatch, faulty):
    load = gpu_load.load_gpu_model

    def load_here(checkpoint, plan, _, threads, **options):
        model = load(
            checkpoint, plan, [device], threads, stream_from=NEVER, flashinfer=False, **options
        )
        if faulty:
            model.parts[0].ops.rotate = lambda *_: None
        return model

    monkeypatch.setattr(gpu_load, "load_gpu_model", load_here)
    monkeypatch.setattr(
        "moeray.cluster.planning.config.usable_gpu_bytes", lambda s, _: s.gpu_memory
    )
    monkeypatch.setattr(paths, "script_at", lambda tokens, _: paths.Script.of(tokens, 16, 18))
    monkeypatch.setattr(paths, "ENGINE_PATHS", ())
    monkeypatch.setattr(checks, "ISAS", ())
    passed, error = verify(tiny[0], "--gpu-memory", "2GiB", "--hot-experts", "0")
    assert ("gpu plain" in passed, "gpu plain" in str(error)) == (not faulty, faulty)
