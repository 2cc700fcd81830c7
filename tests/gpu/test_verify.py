"""`moeray verify` on the GPU's paths."""

import pytest

from moeray.cluster.verify import checks, paths
from tests.cluster.verify.test_verify import verify
from tests.gpu.rig import load_as_served_on, skip_warm_up


def test_every_path_passes(cuda, models):
    passed, error = verify(models.folder("v3"), "--device", "cuda", "--hot-experts", "4")
    assert error is None
    assert passed[-7:] == [f"gpu {path.__name__}" for path in (paths.plain, *paths.ENGINE_PATHS)]


@pytest.mark.parametrize("faulty", [False, True])
def test_the_plain_path_also_without_a_gpu(device, tiny, few_programs, monkeypatch, faulty):
    def edit(model):
        skip_warm_up(model)
        if faulty:
            model.parts[0].ops.rotate = lambda *_: None

    load_as_served_on(device, monkeypatch, edit)
    monkeypatch.setattr("moeray.workers.gpu.model.WARM_UP_TOKENS", (17,))  # it rehearses these
    monkeypatch.setattr("moeray.cluster.planning.config.find_cards", lambda _: {})
    monkeypatch.setattr(paths, "script_at", lambda tokens, _: paths.Script.of(tokens, 16, 18))
    monkeypatch.setattr(paths, "ENGINE_PATHS", ())
    monkeypatch.setattr(checks, "ISAS", ())
    passed, error = verify(tiny[0], "--gpu-memory", "2GiB", "--hot-experts", "0")
    assert ("gpu plain" in passed, "gpu plain" in str(error)) == (not faulty, faulty)
