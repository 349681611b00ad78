"""Outputs appear whole, and scratch outlives no one but is never taken from its owner."""

import errno
import sqlite3
from itertools import count

import numpy as np
import pytest
import torch
from faults import at_step, forked, kill, limit_file_size, tree

from quantlab.support.errors import DiskFullError, InputError, writing
from quantlab.support.files import scratch_folder, staged, staged_together
from quantlab.support.scratch import clear_abandoned, discard

pytestmark = pytest.mark.slow

PARTS = ("encoder", "decoder")


def write(out, names, text):
    """A folder for each name, or `out` itself if there are none."""
    with staged_together(out) if names else staged(out) as draft:
        for folder in [draft / name for name in names] or [draft]:
            folder.mkdir()
            for file in "ab":
                (folder / file).write_text(text)


@pytest.mark.parametrize("names", [(), PARTS])
@pytest.mark.parametrize("earlier", [True, False])
def test_a_kill_at_any_step_leaves_the_old_output_or_the_new(tmp_path, names, earlier):
    for step in count():
        out = tmp_path / str(step) / "out"
        out.parent.mkdir()
        if earlier:
            write(out, names, "old")
        status = forked(lambda: (at_step(step, kill), write(out, names, "new")))  # noqa: B023
        shown = {k: v for k, v in tree(out.parent).items() if "quantlab-" not in k}
        assert len(set(shown.values())) <= 1
        assert len(shown) % 2 == 0

        clear_abandoned(out.parent)
        clear_abandoned(out)
        settled = tree(out.parent)
        assert len(settled) == 2 * max(len(names), 1) or not (earlier or settled)
        assert len(set(settled.values())) <= 1
        assert not list(out.parent.rglob("*quantlab-*"))
        if status == 0:
            assert step > 8
            assert set(settled.values()) == {b"new"}
            break


def test_an_error_leaves_the_old_output_and_no_scratch(tmp_path):
    write(tmp_path / "out", PARTS, "old")
    before = tree(tmp_path)
    with pytest.raises(FileExistsError):
        write(tmp_path / "out", ("encoder", "encoder"), "new")
    assert tree(tmp_path) == before


def test_scratch_is_cleared_only_once_its_owner_is_gone(tmp_path):
    def die():
        with scratch_folder(tmp_path) as folder:
            (folder / "left").write_text("left")
            kill()

    for name in ("quantlab-notes", ".quantlab-0123.tmp"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text("the user's")
    before = tree(tmp_path)
    with scratch_folder(tmp_path) as own:
        (own / "live").write_text("live")
        forked(die)
        assert b"left" in tree(tmp_path).values()
        with scratch_folder(tmp_path):
            assert b"left" not in tree(tmp_path).values()
            assert (own / "live").exists()
    assert tree(tmp_path) == before


def test_discarding_a_link_spares_what_it_points_to(tmp_path):
    write(tmp_path / "kept", (), "kept")
    (tmp_path / "link").symlink_to(tmp_path / "kept")
    discard(tmp_path / "link")
    assert sorted(tree(tmp_path)) == ["kept/a", "kept/b"]


def test_a_file_in_place_of_a_folder_is_named(tmp_path):
    (tmp_path / "text").write_text("")
    with pytest.raises(InputError, match="text is a file, not a folder"):
        write(tmp_path / "text" / "out", (), "new")


@pytest.mark.parametrize(
    "save",
    [
        lambda path: path.write_bytes(bytes(100_000)),
        lambda path: np.save(path, np.zeros(100_000)),
        lambda path: np.savez(path, a=np.zeros(100_000)),
        lambda path: torch.save(torch.from_numpy(np.zeros(100_000)), path),
    ],
)
def test_each_librarys_failed_write_gives_one_message(tmp_path, save):
    def attempt():
        limit_file_size(10_000)
        with pytest.raises(DiskFullError, match="no space left"), staged(tmp_path / "a.npy") as out:
            save(out)

    assert forked(attempt) == 0
    assert not list(tmp_path.iterdir())


def test_a_full_database_is_a_full_disk_but_other_errors_pass(tmp_path):
    database = sqlite3.connect(tmp_path / "study.db")
    database.execute("pragma max_page_count = 1")
    with pytest.raises(DiskFullError), writing(tmp_path):
        database.execute("create table trials (number)")
    database.close()
    with pytest.raises(PermissionError), writing(tmp_path):
        raise OSError(errno.EACCES, "Permission denied")
