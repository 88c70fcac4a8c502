"""Collects the report's data and renders its template."""

from base64 import b64encode
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from statistics import median

from jinja2 import Environment, PackageLoader, StrictUndefined
from tqdm import tqdm

from suffice_analysis.circuit import summary as circuit_summary
from suffice_analysis.circuit.findings import Findings
from suffice_analysis.evaluation import table
from suffice_analysis.evaluation.comparison import Evaluation, ReplayConfig, replay_recordings
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.replay import MissingProbe
from suffice_analysis.evaluation.sufficiency import find_sufficiency_point
from suffice_analysis.output_path import prepare_output_path
from suffice_analysis.report import circuit_plots, plots
from suffice_analysis.report.trace_views import build_trace_views
from suffice_engine.calibration.savings import compute_wilson_interval
from suffice_engine.core.scanner import Point
from suffice_engine.storage import write_text_atomically


@dataclass(frozen=True)
class SufficiencyStatistics:
    fractions: list[float]
    """Each sufficiency point's position divided by the length of its reasoning."""
    no_point_count: int
    unprobed_count: int
    control_count: int
    original_correct_count: int
    """The traces with a control whose forced answer is correct after their original reasoning."""
    control_correct_count: int


def write_report(config: ReplayConfig, circuit_path: Path | None, output_path: Path) -> None:
    input_paths = [*config.recording_paths, *filter(None, [config.profile_path, circuit_path])]
    prepare_output_path(output_path, input_paths)
    evaluation = replay_recordings(config, includes_standard_arms=True)
    identity = evaluation.corpus.header.identity
    findings = Findings.load(circuit_path, identity) if circuit_path else None
    write_text_atomically(output_path, _render_page(evaluation, findings))


def _render_page(evaluation: Evaluation, findings: Findings | None) -> str:
    corpus = evaluation.corpus
    overview = evaluation.select_arms(evaluation.primary_arms)
    if len(overview) > 1:
        overview.insert(0, evaluation.pool_sources(evaluation.primary_arms))
    filter_script = files(__package__).joinpath("filter.js").read_text(encoding="utf-8")
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["data_url"] = _encode_data_url
    environment.globals.update(table=table, plots=plots, median=median, format_rate=_format_rate)
    return environment.get_template("page.html").render(
        header=corpus.header,
        trace_count=len(corpus.traces),
        capped_count=sum(trace.baseline.is_capped for trace in corpus.traces),
        filter_script=filter_script,
        filter_script_hash=b64encode(sha256(filter_script.encode()).digest()).decode(),
        overview=overview,
        comparisons=tqdm(evaluation.comparisons, desc="Plotting", unit="plot", leave=False),
        sufficiency_by_source={
            source: _compute_sufficiency_statistics(subset)
            for source, subset in corpus.group_by_source().items()
        },
        circuit_rows=findings
        and [circuit_summary.COLUMNS, *circuit_summary.build_summary_rows(findings)],
        circuit_figures=findings and circuit_plots.render_figures(findings),
        trace_views=build_trace_views(evaluation),
    )


def _encode_data_url(svg: str) -> str:
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"


def _format_rate(event_count: int, trial_count: int) -> str:
    return table.format_interval(compute_wilson_interval(event_count, trial_count))


def _compute_sufficiency_statistics(corpus: Corpus) -> SufficiencyStatistics:
    max_tokens = corpus.header.settings.max_reasoning_tokens
    points = [(trace, find_sufficiency_point(trace, max_tokens)) for trace in corpus.traces]
    controls = [
        (isinstance(point, Point), trace.is_sufficient(trace.control_record))
        for trace, point in points
        if trace.control_record
    ]
    return SufficiencyStatistics(
        fractions=[
            point.position / trace.reasoning_end
            for trace, point in points
            if isinstance(point, Point)
        ],
        no_point_count=sum(point is None for _, point in points),
        unprobed_count=sum(isinstance(point, MissingProbe) for _, point in points),
        control_count=len(controls),
        original_correct_count=sum(is_correct for is_correct, _ in controls),
        control_correct_count=sum(is_correct for _, is_correct in controls),
    )
