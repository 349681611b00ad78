"""The command line. Each command imports what it needs, as torch alone takes seconds."""

import errno
import json
import os as operating_system
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantlab import progress
from quantlab.errors import InputError, QuantlabWarning, recorded_warnings, unknown
from quantlab.files import check_apart, check_package_out, user_path

if TYPE_CHECKING:
    from quantlab.mil.package import Package

_BAD_PATH = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR)
_HOW_TO_FORCE = "replace it with --force"

app = typer.Typer(
    help="Calibrate, search, quantize and score Core ML packages on any machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .mlpackage, a .mlmodelc, a folder of them, a model folder or a hub id.",
    ),
]
PackageOut = Annotated[
    Path, typer.Option("--out", help="The .mlpackage to write; a folder, for a model of several.")
]
OsOption = Annotated[
    str | None, typer.Option("--os", help="The oldest OS to run on, such as ios18.")
]
TaskOption = Annotated[
    str | None,
    typer.Option("--task", help="causal-lm, speech, embedding, image or tensors; else inferred."),
]
Force = Annotated[bool, typer.Option("--force", help="Replace what is at --out.")]


@app.command("run")
def run_command(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe's name.")
    ],
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder; runs/RECIPE by default.")
    ] = None,
    force: Force = False,
) -> None:
    """Calibrate, search, write a package and score it, as a recipe says."""
    from quantlab.pipeline import run
    from quantlab.recipe.document import parse_setting
    from quantlab.reports.summary import print_summary

    result = run(recipe, out, overrides=dict(map(parse_setting, settings or [])), force=force)
    print_summary(list(result.rows.values()), result.samples)
    print(f"Wrote {result.package} and {result.folder / 'results.csv'}")


@app.command("quantize")
def quantize_command(
    model: ModelArgument,
    scheme: Annotated[str, typer.Option(help="How weights are stored, such as int8 or int4-b32.")],
    out: PackageOut,
    os: OsOption = None,
    force: Force = False,
) -> None:
    """Quantize every weight by rounding, with no data."""
    from quantlab.mil.versions import parse_os
    from quantlab.plan import warn_of_surprises
    from quantlab.quantize import prepare, write_plan
    from quantlab.reports.summary import print_summary
    from quantlab.reports.tables import size_columns
    from quantlab.schemes import parse_scheme

    parsed, target = parse_scheme(scheme), None if os is None else parse_os(os)
    source, out = _open_for_writing(model, out, force, os=target)
    prepared = prepare(source, [parsed], [], target)
    plan = prepared.uniform(parsed)
    warn_of_surprises(plan, None)
    packages = {"float": source, "quantized": write_plan(prepared.package, plan, out)}
    count = prepared.survey.weight_count
    print_summary([{"variant": name} | size_columns(p, count) for name, p in packages.items()])
    print(f"Wrote {out} for iOS {prepared.package.os}")


@app.command("eval")
def eval_command(
    model: ModelArgument,
    data: Annotated[str, typer.Option(help="A path, a Hugging Face data set, or a named set.")],
    tokenizer: Annotated[str | None, typer.Option(help="A hub id or a folder.")] = None,
    reference: Annotated[str | None, typer.Option(help="The float model to compare with.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="How many; all by default.")] = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="A window shorter than the model's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    task: TaskOption = None,
    function: Annotated[str | None, typer.Option(help="A function or a pipeline's stage.")] = None,
    precision: Annotated[
        str, typer.Option(help="fp32, or fp16 to round as a device would.")
    ] = "fp32",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or mps.")] = "auto",
    split: Annotated[str | None, typer.Option(help="A Hugging Face data set's split.")] = None,
    config: Annotated[
        str | None, typer.Option(help="A Hugging Face data set's configuration.")
    ] = None,
    column: Annotated[
        str | None, typer.Option(help="The text's column: a name, or a position.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=COLUMN", help="Which column holds what, such as audio=path."),
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="The language that is spoken; English by default.")
    ] = None,
    streaming: Annotated[bool, typer.Option("--streaming", help="Stream the data set.")] = False,
    rows: Annotated[int | None, typer.Option(min=1, help="Read only the first rows.")] = None,
) -> None:
    """Score a package by running that very file."""
    from quantlab.data.source import DataSource
    from quantlab.evaluate import evaluate
    from quantlab.reports.summary import print_summary
    from quantlab.reports.tables import sample_row, version_columns

    roles = _columns(columns) if columns else None
    scored: list[dict[str, Any]] = []
    with recorded_warnings() as issued:
        row = evaluate(
            model,
            DataSource(data, split, config, column and _column(column), streaming, rows, roles),
            reference=reference,
            samples=samples,
            context=context,
            task=task,
            tokenizer=tokenizer,
            language=language,
            function=function,
            precision=precision,
            device=device,
            report=lambda _, *rest: scored.append(sample_row(Path(model).name, *rest)),
        )
    if as_json:
        print(json.dumps(row | version_columns() | {"warnings": issued}, allow_nan=False))
    else:
        print_summary([{"variant": Path(model).name} | row], scored)


@app.command("inspect")
def inspect_command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_DUMP",
            help="A .mlpackage, a .mlmodelc, MIL text, or a printed torch graph.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    as_recipe: Annotated[
        bool, typer.Option("--recipe", help="Print a recipe that reproduces the scheme.")
    ] = False,
) -> None:
    """Show a model's functions, ops and weights, how it is quantized, and what looks wrong."""
    from quantlab.inspection import inspect_model
    from quantlab.inspection.recipe import write_recipe
    from quantlab.inspection.summary import summarize

    if as_json and as_recipe:
        raise InputError("--json and --recipe each replace the summary; give one of them.")
    report = inspect_model(model)
    if as_json:
        print(json.dumps(report.to_json(), allow_nan=False))
    else:
        print(write_recipe(report).rstrip() if as_recipe else summarize(report))


@app.command("convert")
def convert_command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub id, a model folder, a .pt2 file or a .mlmodelc."
        ),
    ],
    out: PackageOut,
    layout: Annotated[
        str | None,
        typer.Option(
            help="prefill (a whole window a call; the default), step (a token a call, with the "
            "cache as inputs and outputs) or stateful (the cache as iOS 18 state)."
        ),
    ] = None,
    length: Annotated[
        int | None, typer.Option(help="The input's length; 512 tokens for a language model.")
    ] = None,
    task: TaskOption = None,
    os: OsOption = None,
    force: Force = False,
) -> None:
    """Convert a Hugging Face model or a .pt2 file to a float package, or unpack a compiled one."""
    from quantlab.convert import is_hugging_face
    from quantlab.mil.versions import parse_os
    from quantlab.mil.write import write_package
    from quantlab.quantize import raised_to

    if task is not None:
        from quantlab.tasks import TASKS

        if task not in TASKS:
            raise unknown("task", task, TASKS)
    if not is_hugging_face(model) and (layout is not None or length is not None):
        raise InputError(
            f"{model} is not a Hugging Face model, so --layout and --length cannot apply."
        )
    target = None if os is None else parse_os(os)
    package, out = _open_for_writing(
        model, out, force, layout=layout, length=length, os=target, task=task
    )
    written = write_package(raised_to(package, target or package.os), out)
    print(f"Wrote {out} for iOS {written.os}")


@app.command("rebuild")
def rebuild_command(
    dump: Annotated[str, typer.Argument(metavar="DUMP", help="MIL text that has its types.")],
    out: PackageOut,
    as_float: Annotated[bool, typer.Option("--float", help="Undo the quantization.")] = False,
    force: Force = False,
) -> None:
    """Make a runnable package from a dump, with stand-in weights: for structure and speed only."""
    from quantlab.rebuild import rebuild

    out = _checked_output(out, dump, force)
    package = rebuild(user_path(dump), out, as_float)
    print(f"Wrote {out} for iOS {package.os}, with stand-in weights that say nothing of quality")


def _checked_output(out: Path, model: str, force: bool, has_parts: bool = False) -> Path:
    from quantlab.mil.parts import packages_in

    out, source = user_path(out), user_path(model)
    # A package may go in a Hugging Face model's folder, where it replaces nothing of the model's.
    if source.exists():
        check_apart(out, source / "config.json" if (source / "config.json").exists() else source)
    if not has_parts:
        check_package_out(out, force, _HOW_TO_FORCE)
    elif out.suffix == ".mlpackage" or out.is_file():
        raise InputError(
            f"{model} is a model of several packages, so --out must be a folder for them, such as "
            f"{out.with_suffix('') if out.suffix else 'a new one'}."
        )
    else:
        for package in packages_in(out).values():
            if package.suffix == ".mlpackage":
                check_package_out(package, force, _HOW_TO_FORCE)
    return out


def _open_for_writing(model: str, out: Path, force: bool, **options: Any) -> "tuple[Package, Path]":
    """The float model, and a place that it may be written to."""
    from quantlab.convert import has_parts, open_model
    from quantlab.mil.parts import check_no_other_packages, file_names

    out = _checked_output(out, model, force, has_parts(model, options.get("task")))
    package = open_model(model, **options)
    if len(package.parts) > 1:
        check_no_other_packages(out, file_names(package))
    return package, out


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _columns(settings: list[str]) -> dict[str, str | int]:
    pairs = [setting.partition("=") for setting in settings]
    if odd := ["".join(pair) for pair in pairs if not all(pair)]:
        raise InputError(f"--columns {odd[0]}: write ROLE=COLUMN, as in --columns text=sentence.")
    return {role.strip(): _column(column) for role, _, column in pairs}


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, QuantlabWarning):
        progress.say(f"warning: {message}")


def main() -> None:
    operating_system.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    operating_system.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with warnings.catch_warnings(), progress.shown():
            warnings.simplefilter("default", QuantlabWarning)
            warnings.showwarning = _show_warning
            app(prog_name="quantlab")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if error.errno in _BAD_PATH else 1)
