import os

import numpy as np
import pytest
from faults import forked, kill, start, tree, wait

from quantlab.support import cache
from quantlab.support.errors import InputError


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def name(key):
    return f"steps/{cache.fingerprint(key)}.npz"


def add(key, megabytes=1):
    return cache.cached(name(key), lambda out: out.write_bytes(bytes(megabytes * 10**6)))


def held(root):
    return "".join(key for key in "abcde" if (root / name(key)).exists())


def test_the_least_recently_used_entries_go_first(root, monkeypatch):
    monkeypatch.setenv("QUANTLAB_CACHE_GB", "0.003")
    with cache.session():
        for key in "abc":
            add(key)
    for time, key in enumerate("abc"):
        for path in root.glob(f"{name(key)}*"):
            os.utime(path, (time, time))
    with cache.session():
        add("a")
    with cache.session():
        add("d")
    assert held(root) == "acd"


def test_a_run_keeps_what_it_uses_past_the_limit_until_it_ends(root, monkeypatch):
    monkeypatch.setenv("QUANTLAB_CACHE_GB", "0")
    assert forked(lambda: add("e")) == 0
    with cache.session():
        with cache.session():
            add("a", 2)
        add("b", 2)
        assert held(root) == "ab"
    assert held(root) == ""


def test_clearing_spares_what_another_process_uses_until_that_is_killed(root, cli):
    with cache.session():
        add("a")
        add("b")
    (asked, ask), (heard, tell) = os.pipe(), os.pipe()

    def use():
        cache.entry_path(name("a"))
        os.write(tell, b".")
        os.read(asked, 1)
        kill()

    child = start(use)
    os.read(heard, 1)
    status, output, _ = cli("cache", "clear")
    spared = held(root)
    os.write(ask, b".")
    wait(child)
    assert (status, spared) == (0, "a")
    assert "Kept 1.00 MB" in output
    cli("cache", "clear")
    assert held(root) == ""


def test_clearing_removes_only_what_quantlab_made(root, cli):
    key = cache.fingerprint("x")
    for file in ("notes.txt", "steps/notes.txt", f"steps/{key}.txt", f"photos/{key}", "leases/a"):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text("the user's")
    before = tree(root)

    def die_while_writing():
        add("a")
        cache.cached(f"candidates/{key}/one.npz", lambda out: out.write_text("whole"))
        cache.cached(f"candidates/{key}/two.npz", lambda out: (out.write_text("half"), kill()))

    forked(die_while_writing)
    assert "1.00 MB used" in cli("cache")[1]
    assert cli("cache", "clear")[0] == 0
    assert {file: data for file, data in tree(root).items() if data} == before


def test_an_absent_cache_is_not_made_by_looking_at_it(root, cli):
    assert cli("cache")[0] == cli("cache", "clear")[0] == 0
    assert not root.exists()


def test_two_processes_make_each_entry_once_while_a_third_clears(root, tmp_path):
    names = [f"candidates/{cache.fingerprint(n % 4)}/{n}" for n in range(40)]

    def make(out):
        with (tmp_path / "made").open("a") as log:
            log.write(f"{out.name}\n")
        out.write_text(out.name)

    def work():
        for entry in [cache.cached(name, make) for name in names]:
            assert entry.read_text() == entry.name

    with cache.session():
        for entry in names:
            cache.entry_path(entry)
        children = [start(work), start(work), start(lambda: [cache.trim(0) for _ in range(20)])]
        assert list(map(wait, children)) == [0, 0, 0]
    assert sorted(map(int, (tmp_path / "made").read_text().split())) == list(range(40))


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04", b"not an archive"])
def test_a_damaged_entry_gives_the_remedy(content):
    entry = cache.cached(name("a"), lambda out: out.write_bytes(content))
    remedy = pytest.raises(InputError, match=r"damaged.*quantlab cache clear")
    with remedy, cache.reading(entry), entry.open("rb") as file:
        np.load(file)


@pytest.mark.parametrize("limit", ["20GB", "-1", "nan"])
def test_a_bad_limit_is_refused_before_any_work(monkeypatch, limit):
    monkeypatch.setenv("QUANTLAB_CACHE_GB", limit)
    with pytest.raises(InputError, match="number of gigabytes"):
        cache.cached(name("a"), pytest.fail)
