import pytest

from quantlab.fitting.chain.steps import candidate_step, checked_methods, resolve
from quantlab.support.errors import InputError
from quantlab.weights.schemes import parse_scheme

OWN = {"mine": lambda layer: layer}


def names(methods, scheme="int4"):
    return [step.name for step in resolve(methods, [parse_scheme(scheme)], OWN)]


@pytest.mark.parametrize(
    ("methods", "steps"),
    [
        ("gptq", ["gptq"]),
        (["upstream"], ["upstream"]),
        (["fisher", "awq", "gptq", "distill"], ["awq", "fisher+gptq", "distill"]),
        (["mine", "gptq", "mine"], ["mine+gptq", "mine"]),
        (["upstream", "distill"], ["upstream", "distill"]),
    ],
)
def test_a_step_ends_where_the_weights_get_their_codes(methods, steps):
    assert names(methods) == steps


def test_best_spends_less_on_8_bits():
    assert names("best", "int8") == ["fisher+tied+gptq"]
    assert names("best", "lut3-g16")[-2:] == ["fisher+tied+upstream+gptq", "distill"]


def test_candidates_leave_out_what_depends_on_other_sites():
    steps = resolve(["awq", "mine", "fisher", "upstream", "gptq", "distill"], [], OWN)
    assert candidate_step(steps).name == "fisher+gptq"
    assert candidate_step(resolve("distill", [])).name == "rtn"


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (["gptq", "awq"], "list it first"),
        (["gptq", "fisher"], r"\[fisher, gptq\]"),
        (["tied", "distill"], r"\[tied, gptq\]"),
        ("distil", "did you mean 'distill'"),
    ],
)
def test_a_list_that_cannot_work_is_refused(methods, message):
    with pytest.raises(InputError, match=message):
        names(methods)


@pytest.mark.parametrize("own", [{"GPTQ": print}, {"mine": "gptq"}, [print]])
def test_own_methods_are_functions_with_new_names(own):
    with pytest.raises(InputError):
        checked_methods(own)
