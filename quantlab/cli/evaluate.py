"""`quantlab eval`."""

import json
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
        str, Option(help="A path, a Hugging Face data set, or a named set.", callback=not_empty)
    ],
    tokenizer: Annotated[str | None, Option(help="A hub id, id@revision or a folder.")] = None,
    reference: Annotated[
        str | None, Option(help="The float model to compare with.", callback=not_empty)
    ] = None,
    samples: Annotated[int | None, Option(min=1, help="How many samples; all by default.")] = None,
    context: Annotated[int | None, Option(min=2, help="A window shorter than the model's.")] = None,
    no_bos: Annotated[
        bool, Option("--no-bos", help="Do not start each window with the beginning-of-text token.")
    ] = False,
    as_json: options.JsonOption = False,
    task: options.TaskOption = None,
    function: Annotated[str | None, Option(help="A function or a pipeline's stage.")] = None,
    precision: Annotated[
        str, Option(help="fp32, or fp16 to round as a device would.", callback=any_case)
    ] = "fp32",
    device: Annotated[str, Option(help="auto, cpu, cuda or mps.", callback=any_case)] = "auto",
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
    """Score a package by running it on data."""
    from quantlab.runs.evaluate import evaluate
    from quantlab.runs.reports.summary import print_summary
    from quantlab.runs.reports.tables import sample_row, version_columns
    from quantlab.tasks.data.source import DataSource

    fields = _columns(columns) if columns else None
    chosen = column and _column(column)
    source = DataSource(data, split, config, chosen, streaming, rows, fields, bos=not no_bos)
    scored: list[dict[str, Any]] = []
    with recorded_warnings() as issued, trusting(trust_remote_code), limited_to(memory):
        row = evaluate(
            model,
            source,
            reference=reference,
            samples=samples,
            context=context,
            task=task,
            tokenizer=tokenizer,
            language=language,
            prompt=prompt,
            function=function,
            precision=precision,
            device=device,
            backend=backend,
            compute=compute,
            report=lambda _, *rest: scored.append(sample_row(Path(model).name, *rest)),
        )
    if as_json:
        print(json.dumps(row | version_columns() | {"warnings": issued}, allow_nan=False))
    else:
        print_summary([{"variant": Path(model).name} | row], scored)


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _columns(settings: list[str]) -> dict[str, str | int]:
    pairs = [setting.partition("=") for setting in settings]
    if odd := ["".join(pair) for pair in pairs if not all(pair)]:
        raise InputError(f"--columns {odd[0]}: write FIELD=COLUMN, as in --columns text=sentence.")
    return {field.strip(): _column(column) for field, _, column in pairs}
