import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"llama", "architecture", "postgres"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def _absent(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models and data that lies beside the checkout."""
    if not SHARED.is_dir():
        _absent("../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def postgres():
    """The URL of a throwaway server. All tests share it, so each must name its own study."""
    if not (url := os.environ.get("QUANTLAB_TEST_POSTGRES")):
        _absent("QUANTLAB_TEST_POSTGRES is not set; run the tests with scripts/with_postgres.sh")
    return url


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("QUANTLAB_DATA", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_core_ml():
    """On a Mac too, no test calls Core ML; `make check-device` does. coremltools would load each
    pipeline that it builds, which can hang a virtual Mac."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "darwin":
            from coreml_stand_in import pretend_to_be_no_mac

            pretend_to_be_no_mac(patch)
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """coremltools collects garbage after every conversion. Searching all that torch and the rest
    have imported would take longer than the tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Hugging Face model with a tied embedding."""
    from language_models import save_model

    return save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def llama_package(llama, private_cache):
    from language_models import LENGTH

    from quantlab.models.convert import open_model

    return open_model(str(llama), length=LENGTH).path


@pytest.fixture(scope="session")
def architecture(tmp_path_factory, private_cache):
    """Gives the tiny model of a class, its folder and its package."""
    from architectures import converted

    return lambda name: converted(tmp_path_factory.getbasetemp(), name)


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """A folder with `calibration.txt`, of 24 windows, and `test.txt`, of 10."""
    from language_models import random_text

    folder = tmp_path_factory.mktemp("texts")
    (folder / "calibration.txt").write_text(random_text(1, 24))
    (folder / "test.txt").write_text(random_text(2, 10))
    return folder


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process; returns its exit status, output and errors."""
    from quantlab.cli import main

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["quantlab", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
