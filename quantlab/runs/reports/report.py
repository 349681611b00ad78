"""Build `report.html` from the files in a run's folder."""

from pathlib import Path

from quantlab.runs.record import read_record
from quantlab.runs.reports.activations import quantized_activations
from quantlab.runs.reports.comparison import comparison_page, labels, merged, swept_keys
from quantlab.runs.reports.layers import by_layer
from quantlab.runs.reports.metrics import plain
from quantlab.runs.reports.origins import core_ml, provenance, repairs
from quantlab.runs.reports.page import render, write_page
from quantlab.runs.reports.quality import size_and_quality
from quantlab.runs.reports.reading import read_run
from quantlab.runs.reports.study import fitting_steps, front_of_study, study_progress
from quantlab.runs.reports.texts import generations, harness_table
from quantlab.runs.reports.verdict import on_set, verdict
from quantlab.runs.reports.worst import worst_samples
from quantlab.support.filenames import REPORT


def write_report(folder: Path) -> Path:
    """Write a run's report, or the comparison of a sweep's runs, into its folder."""
    write_page(folder / REPORT, report_page(folder))
    return folder / REPORT


def report_page(folder: Path) -> str:
    run, (name,) = read_run(folder, read_record(folder, force=True).files), labels([folder])
    if run.is_sweep:
        return comparison_page(name, merged({name: run.results}), swept_keys(run.results))
    row = run.row("quantized")
    facts = (row.get(column) for column in ("task", "method", "os"))
    subtitle = " · ".join(map(plain, filter(None, (row.get("model") and name, *facts))))
    sets = run.by_set
    sections = {
        "Verdict": verdict(run),
        **{f"On {name}": on_set(own) + size_and_quality(own) for name, own in sets.items() if name},
        "Size and quality": (size_and_quality(run) if "" in sets else []) + front_of_study(run),
        "Benchmarks": harness_table(run.results),
        "Texts": generations(run),
        "Core ML": core_ml(run),
        "Repairs": repairs(run),
        "Layers": by_layer(run),
        "Activations": quantized_activations(run),
        "Search": study_progress(run),
        "Fitting": fitting_steps(run),
        **{
            f"Worst samples{name and ' of '}{name}": worst_samples(own)
            for name, own in sets.items()
        },
        "Provenance": provenance(run),
    }
    return render(plain(row.get("model")) or name, subtitle, sections)
