import numpy as np
import pytest
from typer.testing import CliRunner

from moeray.cluster.cli import app
from moeray.cluster.verify import checks
from moeray.kernels.isa import ISAS
from moeray.workers.errors import UserError
from moeray.workers.experts import parts
from moeray.workers.models.decoder import Decoder
from tests.support.edits import copy_folder, edit_tensors

PATHS = [
    "chunked",
    "batched",
    "cached",
    "restored",
    "preempted",
    "drafted",
    "split experts",
    *ISAS[1:],
]


def verify(model, *flags):
    """The paths that passed, and the error that ended the command."""
    result = CliRunner().invoke(app, ["verify", str(model), "--depth", "128", *flags])
    lines = result.output.splitlines()
    return [line[:16].strip() for line in lines if line.endswith(" ok")], result.exception


def test_a_sound_model_passes_on_every_path(models):
    assert verify(models.folder("v3"), "--quantize", "q8") == (PATHS, None)


def test_a_dense_model_has_no_experts_to_split(models, monkeypatch):
    monkeypatch.setattr(checks, "ISAS", ())
    assert verify(models.folder("qwen2")) == (PATHS[:6], None)


def test_with_deterministic_one_bit_fails(models, monkeypatch):
    monkeypatch.setattr(checks, "ISAS", ())
    flags = "--deterministic", "--kv-dtype", "q8"
    assert verify(models.folder("v3"), *flags) == (PATHS[:7], None)
    read = Decoder.read_logits

    def nudged_in_a_batch(model, rows):
        logits = read(model, rows)
        return np.nextafter(logits, np.float32(np.inf)) if rows > 1 else logits

    monkeypatch.setattr(Decoder, "read_logits", nudged_in_a_batch)
    assert "batched" in str(verify(models.folder("v3"), *flags)[1])


def swap_layers_when_restoring(monkeypatch):
    write = Decoder.write_page
    monkeypatch.setattr(
        Decoder, "write_page", lambda model, page, a: write(model, page, {"kv": a["kv"][::-1]})
    )


def mix_up_a_batch(monkeypatch):
    read = Decoder.read_logits
    monkeypatch.setattr(Decoder, "read_logits", lambda model, rows: read(model, rows)[::-1])


def give_each_worker_the_first_slice(monkeypatch):
    share = parts.expert_slice
    monkeypatch.setattr(
        parts, "expert_slice", lambda down, expert, _, count: share(down, expert, 0, count)
    )


@pytest.mark.parametrize(
    ("plant", "path"),
    [
        (swap_layers_when_restoring, "restored"),
        (mix_up_a_batch, "batched"),
        (give_each_worker_the_first_slice, "split experts"),
    ],
)
def test_a_planted_fault_is_caught_on_its_path(models, monkeypatch, plant, path):
    monkeypatch.setattr(checks, "ISAS", ())
    plant(monkeypatch)
    passed, error = verify(models.folder("v3"))
    assert isinstance(error, UserError) and path in str(error)
    assert path not in passed and {"chunked", "cached"} <= {*passed}


def test_damaged_weights_are_named(models, tmp_path):
    folder = copy_folder(models.folder("granite"), tmp_path)
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    assert "NaN" in str(verify(folder)[1])


def test_a_depth_past_the_context_is_refused(models):
    assert "Lower --depth" in str(verify(models.folder("granite"), "--depth", "4096")[1])
