"""The YAML files that come with quantlab: `recipes` and `evals`."""

from pathlib import Path


def shipped(kind: str) -> dict[str, Path]:
    """Each file by its name. They lie in the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / kind if (package / kind).is_dir() else package.parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
