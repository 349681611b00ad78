"""Build the wheel, install it outside the checkout, and run a tiny model through a search there.

The new environment holds only the wheel and what it declares that it needs. Those packages are
linked from this environment, since installing torch a second time would take minutes.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Iterable
from importlib.metadata import Distribution, PathDistribution, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
SHIPPED = {"quantlab": "quantlab", "recipes": "quantlab/recipes", "evals": "quantlab/evals"}
"""Each folder of the checkout, and where the wheel must hold it."""

TINY_DEMO = ("model=tiny", "convert.length=32", "search.budget.bits_per_weight=6.5")
RUN_FILES = (
    *("model.mlpackage", "results.csv", "layers.csv", "recipe.yaml"),
    *("trials.csv", "study.db", "report.html"),
)


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def check_contents(wheel: Path) -> None:
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        f"{place}/{file.relative_to(ROOT / folder).as_posix()}"
        for folder, place in SHIPPED.items()
        for file in (ROOT / folder).rglob("[!.]*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    if held != expected:
        sys.exit(f"The wheel lacks {sorted(expected - held)}, and adds {sorted(held - expected)}.")


def dependencies(wheel: Path) -> list[Distribution]:
    """All that installing the wheel would bring in, as it is installed here."""
    info = next(p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info"))
    found: dict[tuple[str, str], Distribution] = {}

    def follow(package: Distribution, extra: str) -> None:
        for needed in map(Requirement, package.requires or []):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                for its_extra in ("", *needed.extras):
                    if (key := (canonicalize_name(needed.name), its_extra)) not in found:
                        found[key] = distribution(needed.name)
                        follow(found[key], its_extra)

    follow(PathDistribution(info), "")
    return list(found.values())


def link(packages: Iterable[Distribution], environment: Path) -> None:
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    for package in packages:
        for name in {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(str(package.locate_file(name)))


def run_demo(environment: Path, folder: Path) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    from language_models import save_model

    save_model(folder / "tiny", "llama")
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "QUANTLAB"))}
    variables["QUANTLAB_CACHE"] = str(folder / "cache")
    settings = [word for setting in TINY_DEMO for word in ("--set", setting)]
    for command in (["run", "demo", *settings], ["verify", "runs/demo"]):
        program = environment / "bin" / "quantlab"
        subprocess.run([program, *command], cwd=folder, env=variables, check=True)
    if missing := [name for name in RUN_FILES if not (folder / "runs/demo" / name).exists()]:
        sys.exit(f"The run did not write {', '.join(missing)}.")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="quantlab-wheel-") as scratch:
        folder, environment = Path(scratch), Path(scratch, "environment")
        pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
        (wheel,) = folder.glob("*.whl")
        check_contents(wheel)
        venv.create(environment, symlinks=True)
        link(dependencies(wheel), environment)
        # With no index to turn to, this fails unless the linked packages meet every requirement.
        pip("--python", environment / "bin" / "python", "install", "--no-index", wheel)
        run_demo(environment, folder)
        print(f"{wheel.name} works outside the checkout.")


if __name__ == "__main__":
    main()
