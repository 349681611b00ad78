import sys
from functools import partial

import pytest

from quantlab import InputError
from quantlab.runs.recipe.sweeps import load_sweep
from quantlab.support.trust import trusting
from quantlab.tasks.pipeline.function import UserFunction

PROGRAM = """
import functools, json
import beside

LIMIT, LOG = 3, []

@functools.cache
def helper(x, scale=2):
    return helper(x - 1) if x else scale

class Judge:
    def rate(self, x):
        return x + 7

def run(models, sample):
    LOG.append(json.dumps(sample))
    return [Judge().rate(helper(x)) for x in range(LIMIT)][0] + beside.offset()

def unused():
    return 11
"""


@pytest.fixture
def load(tmp_path):
    def load(program=PROGRAM, offset=100, name="run"):
        (tmp_path / "mine.py").write_text(program)
        (tmp_path / "beside.py").write_text(f"def offset():\n    return {offset}\n")
        with trusting(True):
            return UserFunction(f"{tmp_path}/mine.py:{name}")

    yield load
    sys.modules.pop("beside", None)


def test_a_file_may_import_those_beside_it(load):
    path = list(sys.path)
    assert load()({}, "sample", 0, "here") == 109
    assert sys.path == path


def test_a_module_beside_it_is_never_an_older_one_or_another_folders(tmp_path):
    def offset_in(folder, offset):
        (tmp_path / folder / "my_tools").mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "my_tools/sums.py").write_text(f"OFFSET = {offset}\n")
        (tmp_path / folder / "mine.py").write_text(
            "def run(models, sample):\n    from my_tools import sums\n    return sums.OFFSET\n"
        )
        with trusting(True):
            return UserFunction(f"{tmp_path}/{folder}/mine.py:run")({}, None, 0, "here")

    assert [offset_in("a", 1), offset_in("b", 2), offset_in("b", 30)] == [1, 2, 30]


@pytest.mark.parametrize(
    ("old", "new", "is_noticed"),
    [
        ("= 3,", "= 4,", True),
        ("scale=2", "scale=5", True),
        ("x - 1", "x // 2", True),
        ("x + 7", "x + 8", True),
        ("[0] +", "[0] -", True),
        ("import beside", "import beside  # A comment.\n\n", False),
        ("return 11", "return 12", False),
    ],
)
def test_the_digest_follows_the_code_that_is_used(old, new, is_noticed, load):
    assert old in PROGRAM
    assert (load().digest != load(PROGRAM.replace(old, new)).digest) == is_noticed


def test_the_digest_follows_a_module_of_the_users_and_a_closure(load):
    def scaled(factor):
        return UserFunction(lambda models, sample: factor * sample).digest

    assert load().digest != load(offset=5).digest
    assert scaled(2) == scaled(2) != scaled(3)


@pytest.mark.parametrize(
    ("program", "name", "message"),
    [
        (PROGRAM, "rnu", "did you mean 'run'"),
        ("run = 1", "run", "has no function"),
        ("def run(:", "run", r"SyntaxError: .*mine.py, line 1"),
        ("\nimport absent_module", "run", r"\(mine.py, line 2\): ModuleNotFoundError"),
    ],
)
def test_a_bad_file_is_refused(program, name, message, load):
    with pytest.raises(InputError, match=message):
        load(program, name=name)


def test_a_sweep_tells_partials_apart_by_their_numbers():
    functions = [partial(print, beam=beam, token="private") for beam in (1, 4)]
    keys = {"model": "m", "pipeline": functions, "evaluate": {"data": "wikitext2-test"}}
    names = [own["function"] for own in load_sweep(keys).values["pipeline"]]
    assert names == [f"given in Python as print(beam={beam})" for beam in (1, 4)]


def test_a_module_needs_trust_too_and_a_file_must_exist():
    with pytest.raises(InputError, match="trust_remote_code"):
        UserFunction("operator:getitem")
    with trusting(True):
        assert UserFunction("operator:getitem")({"a": 5}, "a", 0, "here") == 5
        with pytest.raises(InputError, match=r"absent\.py does not exist"):
            UserFunction("absent.py:run")
