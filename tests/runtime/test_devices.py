"""Choosing a device, and what the user is told of it. torch's answers are mocked."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from quantlab.cli.terminal import only_own_messages
from quantlab.runtime.tensors import describe_device, pick_device
from quantlab.support.errors import InputError, QuantlabWarning, recorded_warnings

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)"


@pytest.fixture
def no_cuda(monkeypatch):
    def mock(error, warning=None):
        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return False

        def init():
            raise RuntimeError(error)

        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "init", init)

    return mock


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "reason", ["Torch not compiled with CUDA enabled", "Found no NVIDIA driver on your system"]
)
def test_without_cuda_auto_is_quietly_the_cpu_even_on_a_mac(no_cuda, monkeypatch, reason):
    no_cuda(reason)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [pick_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]
    with pytest.raises(InputError, match=reason):
        pick_device("cuda")


@pytest.mark.parametrize(
    ("error", "warning"),
    [("other", f"{OLD_DRIVER}. (Triggered internally at CUDAFunctions.cpp)"), (OLD_DRIVER, None)],
    ids=["torch warns", "its one warning is spent"],
)
def test_the_reason_for_a_fall_back_is_passed_on(no_cuda, recwarn, error, warning):
    no_cuda(error, warning)
    assert pick_device("cpu").type == "cpu"
    assert not recwarn
    assert pick_device("auto").type == "cpu"
    assert str(recwarn.pop(QuantlabWarning).message).endswith(f"CPU. It says: {OLD_DRIVER}.")
    with pytest.raises(InputError, match="too old"):
        pick_device("cuda")


def test_a_device_is_described(monkeypatch):
    card = SimpleNamespace(name="Some GPU", total_memory=24 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert describe_device(pick_device("auto")) == "CUDA (Some GPU, 24 GiB)"
    assert describe_device(pick_device("cpu")) == "the CPU (8 threads)"


def test_a_command_shows_torchs_warning_of_an_unrepeatable_op_and_no_other(capsys):
    with only_own_messages(), recorded_warnings() as recorded:
        warnings.warn("something is deprecated", stacklevel=1)
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        finally:
            torch.use_deterministic_algorithms(False)
    (message,) = recorded
    assert message.endswith("put_ does not have a deterministic implementation.")
    assert capsys.readouterr().err == f"warning: {message}\n"
