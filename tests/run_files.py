"""Writing recipes and reading a run's files."""

import csv
import json


def write_recipe(path, **keys):
    path.write_text(json.dumps(keys, default=str, indent=1))
    return path


def read_csv(path, key=None):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return rows if key is None else {row[key]: row for row in rows}


def weight_file(folder):
    return folder / "model.mlpackage/Data/com.apple.CoreML/weights/weight.bin"


def load_study(folder):
    import optuna

    return optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/study.db")
