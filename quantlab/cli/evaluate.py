"""`quantlab eval`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from quantlab.cli import options
from quantlab.cli.options import any_case, not_empty
from quantlab.support.errors import InputError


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
    pipeline: options.PipelineOption = None,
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
        Option(
            help="Text to put before each sentence or source, or the name of an embedder's prompt."
        ),
    ] = None,
    streaming: Annotated[bool, Option("--streaming", help="Stream the data set.")] = False,
    rows: Annotated[int | None, Option(min=1, help="Read only the first rows.")] = None,
    memory: options.MemoryOption = None,
    trust_remote_code: options.TrustOption = False,
) -> None:
    """Score a package by running it on data, or on tasks of lm-eval."""
    from quantlab.runs.evaluation import evaluation
    from quantlab.runs.language import Opening
    from quantlab.runs.reports.summary import print_summary

    reading = {"split": split, "config": config, "column": column and _column(column)}
    found = evaluation(
        Opening(
            model, reference, tokenizer, function, precision, device, backend, compute, context
        ),
        data,
        {**reading, "columns": columns and _columns(columns), "rows": rows, "streaming": streaming},
        {"language": language, "prompt": prompt, "pipeline": pipeline},
        harness=harness,
        fewshot=fewshot,
        samples=samples,
        task=task,
        no_bos=no_bos,
        memory=memory,
        trust_remote_code=trust_remote_code,
    )
    if as_json:
        print(found.to_json())
    else:
        beside = [{"variant": "the reference"} | found.reference] if found.reference else []
        print_summary([{"variant": Path(model).name} | found.row, *beside], found.samples)


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _columns(settings: list[str]) -> dict[str, str | int]:
    pairs = [setting.partition("=") for setting in settings]
    if odd := ["".join(pair) for pair in pairs if not all(pair)]:
        raise InputError(f"--columns {odd[0]}: write FIELD=COLUMN, as in --columns text=sentence.")
    return {field.strip(): _column(column) for field, _, column in pairs}
