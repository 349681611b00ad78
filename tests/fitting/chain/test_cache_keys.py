"""Machines that share a cache may differ in whether their CPUs compute in bfloat16."""

from dataclasses import replace

import pytest
import torch
from method_inputs import calibration_for

from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.run import fit_plan, split_off
from quantlab.fitting.chain.steps import resolve
from quantlab.weights.schemes import parse_scheme


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_bfloat16_changes_the_entries_that_depend_on_it_and_not_the_study_key(
    llama_package, texts, tmp_path, monkeypatch
):
    whole = calibration_for(llama_package, texts / "calibration.txt", samples=4)
    fitted_on, validation = split_off(whole.data)
    site, scheme = whole.sites[1], parse_scheme("int4")
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path))

    def fit(has_bfloat16):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
        calibration, keys = replace(whole, data=fitted_on), []
        for step in resolve(["gptq", "fisher", "gptq"], []):
            (candidates := Candidates(step, calibration)).build({site: [scheme]})
            keys.append(candidates.key)
        fit_plan(calibration, validation, resolve("rtn", []), {site: scheme})
        kinds = "gradients", "candidates", "steps"
        return keys, [len(list(tmp_path.glob(f"{kind}/**/*.npz"))) for kind in kinds]

    (keys, first), (same_keys, second), (_, third) = fit(False), fit(True), fit(False)
    assert keys == same_keys
    # Plain gptq takes no gradients, so both machines share its candidates.
    assert (first, second, third) == ([1, 2, 1], [2, 3, 2], [2, 3, 2])
