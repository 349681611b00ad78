"""Models as downloads leave them: in the hub's cache, without weights, or with a stray manifest."""

import hashlib
import json
import os
import shutil

import pytest
from feature_packages import SPEC, WEIGHTS, copy_of, package
from mil_printer import compile_package

from quantlab.mil.blobs import BlobStore
from quantlab.mil.parts import read_model
from quantlab.mil.read import read_package
from quantlab.mil.validate import validate
from quantlab.mil.write import write_package
from quantlab.models.inspect import inspect_model
from quantlab.models.rebuild.dump import read_weightless
from quantlab.support.errors import InputError

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def files_in(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def written_bytes(model, out):
    write_package(model, out)
    assert not any(path.is_symlink() for path in out.rglob("*"))
    return {path.relative_to(out): path.read_bytes() for path in files_in(out)}


def move_and_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.symlink_to(os.path.relpath(file.replace(target), file.parent))


def cached(source, hub, shares_blobs=False, repository="models--someone--tiny"):
    """A copy laid out as the hub's client does, which may keep the blobs of all in one store."""
    model = shutil.copytree(source, hub / repository / "snapshots" / ("a" * 40) / source.name)
    for file in files_in(model):
        name = hashlib.sha256(file.read_bytes()).hexdigest()
        move_and_link(file, blob := hub / repository / "blobs" / name)
        if shares_blobs:
            move_and_link(blob, hub / "blobs" / name[:2] / name)
    return model


def with_notes(folder):
    """A package whose manifest lists a folder that is neither the program nor the weights."""
    path = copy_of("plain", folder)
    (path / "Data/notes").mkdir()
    (path / "Data/notes/about.json").write_text("{}")
    manifest = json.loads((path / "Manifest.json").read_text())
    manifest["itemInfoEntries"]["N"] = {"name": "notes", "path": "notes"}
    (path / "Manifest.json").write_text(json.dumps(manifest))
    return path


def compiled(folder):
    return compile_package(package("plain"), folder)


def parts(folder):
    (folder / "parts").mkdir()
    shutil.copytree(package("stateful"), folder / "parts/decoder.mlpackage")
    compiled(folder / "parts")
    return folder / "parts"


@pytest.mark.parametrize("shares_blobs", [False, True])
@pytest.mark.parametrize("make", [with_notes, compiled, parts])
def test_a_cached_model_is_written_as_its_plain_copy_is(tmp_path, make, shares_blobs):
    source = make(tmp_path)
    model = read_model(cached(source, tmp_path / "hub", shares_blobs))
    for part in model.parts.values():
        validate(part)
        assert inspect_model(part.path).weight_bytes
    expected = written_bytes(read_model(source), tmp_path / "a.mlpackage")
    assert written_bytes(model, tmp_path / "b.mlpackage") == expected


@pytest.mark.parametrize(
    "target",
    [
        "elsewhere",
        "hub/models--someone--other/blobs/0",
        "hub/models--someone--tiny/refs/0",
        "hub/blobs/00/0",
    ],
)
@pytest.mark.parametrize("file", [WEIGHTS, SPEC])
def test_a_cached_link_to_any_other_place_is_refused(tmp_path, file, target):
    model = cached(package("plain"), tmp_path / "hub")
    (model / file).unlink()
    move_and_link(shutil.copyfile(package("plain") / file, model / file), tmp_path / target)
    for read in (read_package, inspect_model):
        with pytest.raises(InputError, match="leads outside"):
            read(model)


@pytest.mark.parametrize("moved", ["one blob", "all blobs"])
def test_blobs_that_lead_out_of_the_cache_are_refused(tmp_path, moved):
    model = cached(package("plain"), tmp_path / "hub")
    blob = (model / WEIGHTS).resolve()
    move_and_link(blob if moved == "one blob" else blob.parent, tmp_path / "elsewhere")
    with pytest.raises(InputError, match="leads outside"):
        read_package(model)


def test_a_folder_that_is_no_hub_repository_may_not_link_to_its_blobs(tmp_path):
    with pytest.raises(InputError, match="leads outside"):
        read_package(cached(package("plain"), tmp_path, repository="backups"))


@pytest.mark.parametrize("stray", ["empty", "copied", "with its data"])
def test_a_stray_manifest_changes_nothing(tmp_path, stray):
    path = compiled(tmp_path)
    report = inspect_model(path).to_json()
    expected = written_bytes(read_package(path), tmp_path / "a.mlpackage")
    manifest = "{}" if stray == "empty" else (package("plain") / "Manifest.json").read_text()
    (path / "Manifest.json").write_text(manifest)
    if stray == "with its data":
        shutil.copytree(package("stateful") / "Data", path / "Data")
    validate(read_package(path))
    assert inspect_model(path).to_json() == report
    assert written_bytes(read_package(path), tmp_path / "b.mlpackage") == expected


def test_a_compiled_model_with_a_stray_manifest_is_a_dump_to_rebuild(tmp_path):
    path = compiled(tmp_path)
    shutil.rmtree(path / "weights")
    (path / "Manifest.json").write_text("{}")
    assert read_weightless(path, BlobStore(path)).functions


def test_a_package_stays_one_whatever_its_name_or_stray_files(tmp_path):
    path, digest = copy_of("plain", tmp_path), read_package(package("plain")).digest
    assert read_package(shutil.copytree(path, tmp_path / "renamed.mlmodelc")).digest == digest
    (path / "model.mil").write_text("notes")
    assert read_package(path).digest == digest


@pytest.mark.parametrize(
    "lose",
    [
        lambda file: file.write_text(POINTER),
        lambda file: file.write_text(""),
        lambda file: file.unlink(),
        lambda file: shutil.rmtree(file.parent),
    ],
    ids=["pointer", "empty", "no file", "no folder"],
)
@pytest.mark.parametrize("name", ["silero_v6_palette_4bit", "yolov8n_pipeline"])
def test_a_package_without_its_weights_is_inspected_but_not_read(shared, tmp_path, name, lose):
    source = shared / "models/packages" / f"{name}.mlpackage"
    path = shutil.copytree(source, tmp_path / source.name, copy_function=shutil.copyfile)
    for folder in path.rglob(""):
        folder.chmod(0o700)
    for file in list(path.rglob("*.bin")):
        lose(file)
    whole, report = inspect_model(source).to_json(), inspect_model(path).to_json()
    assert report["weights"]
    for key in ("functions", "ops", "weights"):
        assert report[key] == whole[key]
    assert any("missing or a Git LFS pointer" in line for line in report["unknown"])
    with pytest.raises(InputError, match=r"is missing|cut off|Git LFS pointer"):
        read_package(path)


def test_inspect_still_refuses_damaged_weights(tmp_path):
    path = copy_of("plain", tmp_path)
    (path / WEIGHTS).write_bytes((path / WEIGHTS).read_bytes()[:200])
    with pytest.raises(InputError, match="cut off"):
        inspect_model(path)
