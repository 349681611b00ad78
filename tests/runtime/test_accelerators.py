"""torch's settings are the caller's too, so they change only for a while. This needs no GPU."""

import pytest
import torch

from quantlab.runtime.accelerators import full_convolutions, repeatable


def settings():
    backends = torch.backends
    return (
        backends.cudnn.conv.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
        backends.cuda.mem_efficient_sdp_enabled(),
    )


def test_settings_for_cuda_are_put_back_after_a_failure():
    before = settings()

    def fail():
        with full_convolutions(), repeatable(torch.device("cuda")):
            assert settings() == ("ieee", True, False)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert settings() == before == ("tf32", False, True)
    assert torch.backends.cudnn.allow_tf32


def test_work_on_a_cpu_changes_no_setting():
    before = settings()
    with repeatable(torch.device("cpu")):
        assert settings() == before
