"""The YAML files that come with quantlab: `recipes` and `evals`."""

from pathlib import Path


def shipped(kind: str) -> dict[str, Path]:
    """Map names to files. A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / kind if (package / kind).is_dir() else package.parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
