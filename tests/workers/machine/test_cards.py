"""What a user hears when CUDA does not start."""

from unittest import mock

import pynvml
import pytest
import torch

from moeray.workers.errors import UserError
from moeray.workers.machine.cards import find_card

pytest.importorskip("triton")


@pytest.fixture
def refusal(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    failure = RuntimeError("CUDA unknown error\nPages of advice")
    monkeypatch.setattr(torch.cuda, "get_device_properties", mock.Mock(side_effect=failure))

    def refusal(driver="580.95", serves=13000, count=1, nvml_error=None):
        monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=nvml_error))
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: driver)
        monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: serves)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        with pytest.raises(UserError) as caught:
            find_card(0)
        return str(caught.value)

    return refusal


@pytest.mark.parametrize("count", [0, 1])
def test_an_old_driver_is_named_beside_the_one_that_is_needed(refusal, count):
    message = refusal("550.54", 12040, count)
    assert "too old: 550.54 serves CUDA up to 12.4" in message
    assert "built for CUDA 13.0, and needs driver 580 or later" in message
    assert "Update the driver, install a build of torch for CUDA 12" in message


def test_so_is_the_lack_of_one(refusal):
    message = refusal(count=0, nvml_error=pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert message.startswith("No NVIDIA driver answers (Driver Not Loaded)")
    assert "needs driver 580 or later" in message


def test_a_driver_of_the_same_major_version_is_not_blamed(refusal, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    assert refusal(count=0).startswith("There is no cuda:0: 0 GPUs")
    assert refusal().startswith("CUDA cannot start on cuda:0: CUDA unknown error. Check")
