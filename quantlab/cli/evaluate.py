"""`quantlab eval`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from quantlab.cli import options
from quantlab.cli.options import any_case, not_empty
from quantlab.support.errors import InputError, recorded_warnings
from quantlab.support.memory import limited_to
from quantlab.support.trust import trusting


def eval_command(
    model: options.ModelArgument,
    data: Annotated[
        str | None,
        Option(help="A path, a Hugging Face data set, or a named set.", callback=not_empty),
    ] = None,
    harness: Annotated[
        str | None,
        Option(metavar="TASK[,TASK]", help="Tasks of lm-eval, by name or as YAML files."),
    ] = None,
    fewshot: Annotated[
        int | None, Option(min=0, help="With --harness: how many solved examples go first.")
    ] = None,
    tokenizer: options.TokenizerOption = None,
    reference: options.ReferenceOption = None,
    samples: Annotated[int | None, Option(min=1, help="How many samples; all by default.")] = None,
    context: Annotated[int | None, Option(min=2, help="A window shorter than the model's.")] = None,
    no_bos: Annotated[
        bool, Option("--no-bos", help="Do not start each window with the beginning-of-text token.")
    ] = False,
    as_json: options.JsonOption = False,
    task: options.TaskOption = None,
    function: options.FunctionOption = None,
    precision: options.PrecisionOption = "fp32",
    device: options.DeviceOption = "auto",
    backend: Annotated[
        str, Option(help="torch, or coreml to score through Core ML on macOS.", callback=any_case)
    ] = "torch",
    compute: Annotated[
        str | None,
        Option(help="With --backend coreml: cpu, gpu or ane; all by default.", callback=any_case),
    ] = None,
    split: Annotated[str | None, Option(help="A Hugging Face data set's split.")] = None,
    config: Annotated[str | None, Option(help="A Hugging Face data set's configuration.")] = None,
    column: Annotated[str | None, Option(help="The text's column: a name, or a position.")] = None,
    columns: Annotated[
        list[str] | None,
        Option(metavar="FIELD=COLUMN", help="The column for a field, such as audio=path."),
    ] = None,
    language: Annotated[
        str | None, Option(help="The language that is spoken; English by default.")
    ] = None,
    prompt: Annotated[
        str | None,
        Option(help="Text to put before an embedder's sentences, or the name of its own prompt."),
    ] = None,
    streaming: Annotated[bool, Option("--streaming", help="Stream the data set.")] = False,
    rows: Annotated[int | None, Option(min=1, help="Read only the first rows.")] = None,
    memory: options.MemoryOption = None,
    trust_remote_code: options.TrustOption = False,
) -> None:
    """Score a package by running it on data, or on tasks of lm-eval."""
    from quantlab.runs.evaluate import evaluate
    from quantlab.runs.language import Opening, evaluate_harness
    from quantlab.runs.reports.summary import print_summary
    from quantlab.runs.reports.tables import sample_row, version_columns
    from quantlab.tasks.data.source import DataSource
    from quantlab.tasks.language.harness import load_harness

    of_data = {"split": split, "config": config, "column": column, "columns": columns, "rows": rows}
    of_data |= {"language": language, "prompt": prompt, "streaming": streaming, "no-bos": no_bos}
    _check_flags(data, harness, fewshot, of_data | {"task": task != "causal-lm" and task})
    opening = Opening(
        model, reference, tokenizer, function, precision, device, backend, compute, context
    )
    row: dict[str, Any] = {}
    scored: list[dict[str, Any]] = []
    theirs = None
    with recorded_warnings() as issued, trusting(trust_remote_code), limited_to(memory):
        tasks = harness and load_harness(_tasks(harness), None if data else samples, fewshot)
        if data is not None:
            fields, chosen = _columns(columns) if columns else None, column and _column(column)
            row = evaluate(
                source=DataSource(
                    data, split, config, chosen, streaming, rows, fields, bos=not no_bos
                ),
                samples=samples,
                task=task,
                language=language,
                prompt=prompt,
                report=lambda _, *rest: scored.append(sample_row(Path(model).name, *rest)),
                **asdict(opening),
            )
        if tasks:
            ours, theirs = evaluate_harness(opening, tasks)
            row = row | ours | row
    if as_json:
        row |= {"reference": theirs} if theirs else {}
        print(json.dumps(row | version_columns() | {"warnings": issued}, allow_nan=False))
    else:
        beside = [{"variant": "the reference"} | theirs] if theirs else []
        print_summary([{"variant": Path(model).name} | row, *beside], scored)


def _check_flags(
    data: str | None, harness: str | None, fewshot: int | None, of_data: Mapping[str, object]
) -> None:
    if data is None and harness is None:
        raise InputError("give --data to score on, or tasks of lm-eval as --harness.")
    if harness is None and fewshot is not None:
        raise InputError("--fewshot is for --harness; remove it, or give that too.")
    if harness is not None and not all(_tasks(harness)):
        raise InputError("--harness has an empty name; write TASK[,TASK].")
    if data is None and (given := [flag for flag, value in of_data.items() if value]):
        raise InputError(f"--{given[0]} is for --data; remove it, or give that too.")


def _tasks(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _columns(settings: list[str]) -> dict[str, str | int]:
    pairs = [setting.partition("=") for setting in settings]
    if odd := ["".join(pair) for pair in pairs if not all(pair)]:
        raise InputError(f"--columns {odd[0]}: write FIELD=COLUMN, as in --columns text=sentence.")
    return {field.strip(): _column(column) for field, _, column in pairs}
