import re

import pytest
import torch
from typer.testing import CliRunner

from moeray.cluster.cli import app
from moeray.cluster.verify import checks
from moeray.cluster.verify.losses import Loss


def test_the_measures_are_those_of_torch():
    noise = torch.randn(2, 20, 50, generator=torch.Generator().manual_seed(0))
    trained, traded = noise[0].log_softmax(1), (noise[0] + noise[1] / 2).log_softmax(1)
    following = torch.arange(20)
    loss = Loss.between(trained.numpy(), traded.numpy(), following.tolist())
    divergence = torch.nn.functional.kl_div(traded, trained, reduction="batchmean", log_target=True)
    assert loss.divergence == pytest.approx(divergence.item(), rel=1e-4)
    for found, logprobs in ((loss.trained_perplexity, trained), (loss.perplexity, traded)):
        expected = torch.nn.functional.nll_loss(logprobs, following).exp()
        assert found == pytest.approx(expected.item(), rel=1e-4)


def test_verify_checks_the_traded_model_and_reports_its_loss(models, monkeypatch):
    monkeypatch.setattr(checks, "ISAS", ())

    def divergence(*flags):
        result = CliRunner().invoke(app, ["verify", str(models.folder("v3")), "--depth=1", *flags])
        assert result.exception is None and "decode tokens/s" in result.output
        return float(re.search(r"KL divergence: (\S+)", result.output)[1])

    assert divergence("--experts-per-token=4") == 0  # the model's own
    assert divergence("--experts-per-token=3", "--deferred-experts=1") > 0.001


def test_a_trade_is_named_as_the_likely_cause_of_a_failed_check(models, monkeypatch):
    monkeypatch.setattr(checks, "verify", lambda *_: [checks.Verdict("chunked", failure="differs")])
    command = ["verify", str(models.folder("v3")), "--depth=1"]
    assert "Please report" in str(CliRunner().invoke(app, command).exception)
    traded = CliRunner().invoke(app, [*command, "--experts-per-token=2"])
    assert "chunked. A large trade" in str(traded.exception)
