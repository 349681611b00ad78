import pytest

from quantlab.support.hub import split_revision


@pytest.mark.parametrize("revision", ["main", "v1.0", "refs/pr/3", "0123456789abcdef" * 2])
@pytest.mark.parametrize("repository", ["owner/name", "gpt2"])
def test_a_revision_is_split_from_an_id(repository, revision):
    assert split_revision(f"{repository}@{revision}") == (repository, revision)


@pytest.mark.parametrize("name", ["owner/name", "owner/name@", "models/a@b", "/a/b@c", "./a@b"])
def test_a_plain_id_or_a_path_has_no_revision(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models" / "a@b").mkdir(parents=True)
    assert split_revision(name) == (name, None)
