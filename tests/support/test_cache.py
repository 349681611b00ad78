import os

import numpy as np
import pytest
from faults import forked, kill, start, tree, wait

from quantlab.support import cache
from quantlab.support.errors import InputError, QuantlabWarning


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
    plain = ["notes.txt", "steps/notes.txt", f"steps/{key}.txt", f"photos/{key}", "leases/a"]
    # Other programs, such as MongoDB, also name things by 24 hexadecimal digits.
    alike = [f"transcripts/{key}.json", f"gradients/{key}/a.npz", f"sensitivity/{key}.npy.lock"]
    for file in (*plain, *alike, f"conversions/{key}.mlpackage/a", f"candidates/{key}/mine.npz"):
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


def test_entries_of_the_release_are_cleared_or_made_again(root, cli):
    key = cache.fingerprint("x")
    for file in (name("a"), name("b"), f"candidates/{key}/one.npz"):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text("unchecked")
        (root / f"{file}.lock").touch()
    with cache.session(), pytest.warns(QuantlabWarning, match="no checksum"):
        assert add("a").read_bytes() == bytes(10**6)
    cli("cache", "clear")
    assert not [*root.glob("steps/*"), *root.glob("candidates/*")]


def _change_unseen(file):
    before = file.stat()
    file.write_bytes(b"!" + file.read_bytes()[1:])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inner", ["", "Data/weights"])
@pytest.mark.parametrize("of_seal", [False, True])
@pytest.mark.parametrize("damage", [_change_unseen, os.unlink, lambda file: os.truncate(file, 3)])
def test_a_damaged_entry_is_made_again_once(damage, of_seal, inner):
    made, key = [], f"gradients/{cache.fingerprint('a')}"

    def make(out):
        made.append(out)
        if inner:
            (out / inner).parent.mkdir(parents=True)
            (out / "manifest").write_text("two files")
        (out / inner).write_text("0123456789")

    entry = cache.cached(key, make)
    seal = entry.with_suffix(".quantlab")
    damage(seal if of_seal else entry / inner)
    assert not cache.is_cached(key)
    with pytest.warns(QuantlabWarning, match="cache .* is damaged"):
        assert (cache.cached(key, make) / inner).read_text() == "0123456789"
    if inner:
        (entry / ".DS_Store").touch()
    cache.cached(key, make)
    assert len(made) == 2


@pytest.mark.filterwarnings("error")
def test_a_killed_maker_is_no_damage():
    forked(lambda: cache.cached(name("a"), lambda out: (out.write_text("half"), kill())))
    assert add("a").stat().st_size == 10**6


def test_an_absent_cache_is_not_made_by_looking_at_it(root, cli):
    assert cli("cache")[0] == cli("cache", "clear")[0] == 0
    assert not root.exists()


@pytest.mark.slow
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
def test_an_entry_that_cannot_be_read_gives_the_remedy(content):
    entry = cache.cached(name("a"), lambda out: out.write_bytes(content))
    remedy = pytest.raises(InputError, match=r"damaged.*quantlab cache clear")
    with remedy, cache.reading(entry), entry.open("rb") as file:
        np.load(file)


@pytest.mark.parametrize("limit", ["20GB", "-1", "nan"])
def test_a_bad_limit_is_refused_before_any_work(monkeypatch, limit):
    monkeypatch.setenv("QUANTLAB_CACHE_GB", limit)
    with pytest.raises(InputError, match="number of gigabytes"):
        cache.cached(name("a"), pytest.fail)
