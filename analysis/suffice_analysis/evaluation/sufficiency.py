"""Finds the first scheduled point from which every forced answer is correct."""

from suffice_analysis.evaluation.replay import Missing, MissingProbe, ReplayResult, replay_stop
from suffice_analysis.recording.trace import Trace
from suffice_engine.core.events import RestartGeneration
from suffice_engine.core.probes import Probe
from suffice_engine.core.scanner import Point
from suffice_engine.core.stop import Stop, build_forced_text
from suffice_engine.policies.paragraphs import ParagraphProbes

DEFAULT_PROBE = Probe()
_DEFAULT_SCHEDULE = ParagraphProbes()


def get_scheduled_points(trace: Trace, max_reasoning_tokens: int) -> list[Point]:
    """Return the points that the default schedule probes if reasoning is never stopped."""
    points: list[Point] = []
    for point in trace.points:
        last_position = points[-1].position if points else 0
        if point.position < max_reasoning_tokens and _DEFAULT_SCHEDULE.is_probe_due(
            point, last_position
        ):
            points.append(point)
    return points


def find_sufficiency_point(trace: Trace, max_reasoning_tokens: int) -> Point | MissingProbe | None:
    sufficiency_point = None
    for point in reversed(get_scheduled_points(trace, max_reasoning_tokens)):
        record = trace.probe_records.get((point.position, DEFAULT_PROBE))
        if record is None:
            return MissingProbe(point.position, DEFAULT_PROBE)
        if not trace.is_sufficient(record):
            break
        sufficiency_point = point
    return sufficiency_point


def replay_oracle(trace: Trace, max_reasoning_tokens: int) -> ReplayResult | Missing:
    """Return the result of a stop at the sufficiency point, with no probe cost."""
    point = find_sufficiency_point(trace, max_reasoning_tokens)
    if point is None:
        return ReplayResult(trace, trace.baseline)
    if isinstance(point, MissingProbe):
        return point
    forced_text = build_forced_text(point, Stop("oracle"), trace.delimiters.forced_end)
    return replay_stop(trace, RestartGeneration(point.position, forced_text))
