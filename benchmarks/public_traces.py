"""Replays the server's default policy, without a profile, on published reasoning traces.

Run from the repository root: python -m benchmarks.public_traces FILE [--json]

FILE is JSON Lines, optionally xz-compressed, with one Trace per line. Its probes are DEER's, at
each of the first 30 `Wait` tokens. It holds no answer generated after a stop, so a stop is graded
by its forced answer and is assumed to be followed by an answer of the baseline's length.

Target, on MATH-500: each family loses at most 1 point of accuracy, at 0.80 of the tokens or less.
"""

import argparse
import json
import lzma
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from suffice_analysis.evaluation.summary import estimate_ratio
from suffice_engine.answers.boxed_math import BOX_COMMAND
from suffice_engine.core.events import (
    Action,
    ProbeCompleted,
    RestartGeneration,
    RunProbe,
    TokensGenerated,
)
from suffice_engine.core.limits import estimate_discarded_tokens
from suffice_engine.core.probes import Observation, Probe, ProbeOutputParser
from suffice_engine.core.reasoning_format import ReasoningDelimiters, TokenizerAdapter
from suffice_engine.core.scanner import Boundary, Phase, Point, Scanner
from suffice_engine.core.state_machine import ChoiceConfig, ChoiceStateMachine
from suffice_engine.errors import SufficeError, format_validation_error
from suffice_engine.policies.auto import Auto
from suffice_engine.policies.base import Plan, PolicyContext
from suffice_engine.policies.deer import Deer
from suffice_engine.policies.fallback import MODEL_FAMILIES
from suffice_engine.policies.math_only import MathOnlyPolicy

MAX_TOKEN_RATIO = 0.80
RESAMPLE_COUNT = 9999
SELECTION_DATASET = "math500"
SELECTION_THRESHOLDS = (0.95, 0.98, 0.99, 0.995, 0.998, 0.999)
SELECTION_PROBE_LIMITS = (10, 30)

RECORDED_PROMPT = "\n**Final Answer**\n" + BOX_COMMAND
RECORDED_MAX_TOKENS = 20
FORCED_TOKENS = {
    RECORDED_PROMPT: ("\n", "**", "Final", " Answer", "**\n", "\\", "boxed"),
    "\n</think>\n\n": ("\n", "</think>", "\n\n"),
}
"""The tokens of each text that the fallback forces, since the traces come without a tokenizer."""


class RecordedProbe(BaseModel):
    position: int
    decoded_tokens: int
    tokens: list[str]
    probabilities: list[float]
    correct: bool
    answer: str | None = None
    same: bool | None = None
    """Whether `answer` equals the trace's final answer."""


class Trace(BaseModel):
    model: str
    dataset: str
    problem_id: int | str
    reasoning_tokens: int = Field(ge=1)
    answer_tokens: int = Field(ge=0)
    finished: bool
    correct: bool
    probes: list[RecordedProbe]


class Totals(NamedTuple):
    """Sums over one or more replayed traces."""

    token_count: int
    baseline_token_count: int
    correct_count_change: int
    trace_count: int
    stop_count: int
    regression_count: int


@dataclass(frozen=True)
class Summary:
    problems: int
    traces: int
    stops: int
    regressions: int
    token_ratio: float
    token_ratio_interval: tuple[float, float] | None
    accuracy_change: float
    """In percentage points."""
    accuracy_change_interval: tuple[float, float] | None
    """The 95% interval, or None for a single problem."""


def load_traces(path: Path) -> list[Trace]:
    open_file = lzma.open if path.suffix == ".xz" else open
    try:
        with open_file(path, "rt", encoding="utf-8") as file:
            lines = list(file)
    except (OSError, EOFError, UnicodeError, lzma.LZMAError) as error:
        raise SufficeError(f"cannot read {path}: {error}") from None
    traces = []
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                traces.append(Trace.model_validate_json(line))
        except ValidationError as error:
            raise SufficeError(f"{path}:{line_number}: {format_validation_error(error)}") from None
    if not traces:
        raise SufficeError(f"{path} contains no traces")
    return traces


def select_half(traces: Sequence[Trace], half: Literal["selection", "holdout"]) -> list[Trace]:
    """Return the traces of alternate problems of each dataset, in order of `problem_id`."""
    problems = {(trace.dataset, trace.problem_id) for trace in traces}
    selected_problems = set()
    for dataset in {dataset for dataset, _ in problems}:
        ordered_problems = sorted(problem for problem in problems if problem[0] == dataset)
        selected_problems.update(ordered_problems[half == "holdout" :: 2])
    return [trace for trace in traces if (trace.dataset, trace.problem_id) in selected_problems]


def parse_recorded_probe(recorded: RecordedProbe, probe: Probe) -> Observation:
    """Return the observation that the server's parser makes of the recorded tokens."""
    if (probe.cue, probe.max_tokens) != (RECORDED_PROMPT, RECORDED_MAX_TOKENS):
        raise SufficeError(f"the traces do not record {probe}")
    token_texts = dict(enumerate(recorded.tokens))
    tokenizer_adapter = TokenizerAdapter(
        ReasoningDelimiters(),
        token_texts,
        encode=lambda text: [-1] * len(FORCED_TOKENS.get(text, ())),
        decode=lambda tokens: "".join(token_texts[token] for token in tokens),
    )
    parser = ProbeOutputParser(probe, tokenizer_adapter)
    for token, probability in enumerate(recorded.probabilities[: len(token_texts)]):
        if not parser.is_complete:
            parser.add_token(token, {token: math.log(max(probability, sys.float_info.min))}, {})
    return parser.build_observation(recorded.position, recorded.decoded_tokens, has_eos=False)


def run_state_machine(trace: Trace, plan: Plan) -> tuple[ChoiceStateMachine, list[Action]]:
    """Return the machine at its stop or at the end of the reasoning, and its last actions."""
    recorded_probes = {probe.position: probe for probe in trace.probes}
    scanner = Scanner(ReasoningDelimiters(), {}, Phase.REASONING)
    scanner.position = trace.reasoning_tokens
    scanner.candidates += [
        Point(position, Boundary.SENTENCE, ".", " Wait") for position in sorted(recorded_probes)
    ]
    # A plan in shadow mode stops nothing. The traces do not record its probes.
    config = ChoiceConfig(plan.policy, plan.is_shadow, allows_probes=not plan.is_shadow)
    machine = ChoiceStateMachine(config, scanner)
    actions = machine.step(TokensGenerated([0] * trace.reasoning_tokens))
    while actions and isinstance(action := actions[-1], RunProbe):
        observation = parse_recorded_probe(recorded_probes[action.position], action.probe)
        actions = machine.step(ProbeCompleted(observation))
    return machine, actions


def replay_trace(trace: Trace, plan: Plan, default_answer_tokens: int) -> Totals:
    """`default_answer_tokens` is the answer length after a stop if the baseline did not finish."""
    machine, actions = run_state_machine(trace, plan)
    recorded_probes = {probe.position: probe for probe in trace.probes}
    token_count = baseline_token_count = trace.reasoning_tokens + trace.answer_tokens
    is_correct = trace.correct
    if actions and isinstance(restart := actions[-1], RestartGeneration):
        token_count = restart.position + len(FORCED_TOKENS[restart.forced_text])
        token_count += trace.answer_tokens if trace.finished else default_answer_tokens
        token_count += estimate_discarded_tokens(restart.position, machine.observations)
        is_correct = recorded_probes[restart.position].correct
    return Totals(
        token_count + sum(observation.token_count for observation in machine.observations),
        baseline_token_count,
        correct_count_change=is_correct - trace.correct,
        trace_count=1,
        stop_count=machine.stop is not None,
        regression_count=trace.correct and not is_correct,
    )


def compute_ratio_interval(
    numerators: NDArray[np.int64], denominators: NDArray[np.int64]
) -> tuple[float, float] | None:
    """Return the 95% bootstrap interval of the ratio of sums. Each element is one problem."""
    if len(numerators) < 2:
        return None
    estimate = estimate_ratio(list(zip(numerators, denominators, strict=True)), RESAMPLE_COUNT)
    return estimate.low, estimate.high


def evaluate_plan(traces: Sequence[Trace], plan: Plan) -> Summary:
    """Replay `plan` on the traces of one dataset. A problem's traces are resampled together."""
    answer_lengths = [trace.answer_tokens for trace in traces if trace.finished]
    default_answer_tokens = statistics.median_high(answer_lengths or [0])
    problem_totals = defaultdict(list)
    for trace in traces:
        problem_totals[trace.problem_id].append(replay_trace(trace, plan, default_answer_tokens))
    rows = np.array([np.sum(totals, axis=0) for totals in problem_totals.values()])
    token_counts, baseline_token_counts, correct_count_changes, trace_counts, *_ = rows.T
    totals = Totals(*rows.sum(axis=0).tolist())
    return Summary(
        len(rows),
        totals.trace_count,
        totals.stop_count,
        totals.regression_count,
        totals.token_count / totals.baseline_token_count,
        compute_ratio_interval(token_counts, baseline_token_counts),
        100 * totals.correct_count_change / totals.trace_count,
        compute_ratio_interval(100 * correct_count_changes, trace_counts),
    )


def evaluate_default_policy(traces: Iterable[Trace]) -> dict[tuple[str, str], Summary]:
    """Return a summary for each model and dataset."""
    groups = defaultdict(list)
    for trace in traces:
        groups[trace.model, trace.dataset].append(trace)
    return {
        (model, dataset): evaluate_plan(group, Auto().build_plan(PolicyContext(model)))
        for (model, dataset), group in sorted(groups.items())
    }


def select_fallback(summaries: dict[Deer, Summary]) -> Deer | None:
    """Return the candidate within MAX_TOKEN_RATIO whose accuracy has the highest lower bound."""
    ranks = {
        candidate: (summary.accuracy_change_interval[0], -summary.token_ratio)
        for candidate, summary in summaries.items()
        if summary.accuracy_change_interval and summary.token_ratio <= MAX_TOKEN_RATIO
    }
    return max(ranks, key=ranks.__getitem__, default=None)


def print_selection(traces: Sequence[Trace]) -> None:
    """Evaluate every candidate on the selection half, and print each family's best."""
    traces = [trace for trace in traces if trace.dataset == SELECTION_DATASET]
    traces = select_half(traces, "selection")
    for family in MODEL_FAMILIES:
        family_traces = [trace for trace in traces if family.includes_model(trace.model)]
        if not family_traces:
            print(f"{family.name}: no {SELECTION_DATASET} traces")
            continue
        # Only Qwen3's probes were recorded up to the end delimiter.
        variants = ["qwen3"] if family.fallback_policy.variant == "qwen3" else ["mean", "min"]
        summaries = {}
        for variant, max_probes, threshold in product(
            variants, SELECTION_PROBE_LIMITS, SELECTION_THRESHOLDS
        ):
            settings = {"variant": variant, "max_probes": max_probes, "threshold": threshold}
            candidate = Deer.model_validate(settings)
            summary = evaluate_plan(family_traces, Plan(MathOnlyPolicy(inner_policy=candidate)))
            summaries[candidate] = summary
            print(f"{family.name}, {format_candidate(candidate)}: {format_summary(summary)}")
        selected = select_fallback(summaries)
        print(f"{family.name}: selected {format_candidate(selected) if selected else 'none'}")


def format_candidate(candidate: Deer) -> str:
    return f"{candidate.variant} > {candidate.threshold}, {candidate.max_probes} probes"


def format_summary(summary: Summary) -> str:
    def format_estimate(value: float, interval: tuple[float, float] | None, spec: str) -> str:
        bounds = f" [{interval[0]:{spec}}, {interval[1]:{spec}}]" if interval else ""
        return f"{value:{spec}}{bounds}"

    token_ratio = format_estimate(summary.token_ratio, summary.token_ratio_interval, ".3f")
    accuracy = format_estimate(summary.accuracy_change, summary.accuracy_change_interval, "+.2f")
    return (
        f"token ratio {token_ratio}, accuracy change {accuracy} points; {summary.problems} "
        f"problems, {summary.traces} traces, {summary.stops} stops, "
        f"{summary.regressions} regressions"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="a .jsonl or .jsonl.xz file")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.add_argument(
        "--half", choices=["selection", "holdout"], help="use only this half of the problems"
    )
    parser.add_argument(
        "--select", action="store_true", help="compare fallback candidates on the selection half"
    )
    args = parser.parse_args(arguments)
    if args.select and (args.json or args.half):
        parser.error("--select cannot be combined with --json or --half")
    try:
        traces = load_traces(args.file)
        if args.select:
            return print_selection(traces)
        summaries = evaluate_default_policy(select_half(traces, args.half) if args.half else traces)
    except SufficeError as error:
        parser.error(str(error))
    if args.json:
        rows = [
            {"model": model, "dataset": dataset, **asdict(summary)}
            for (model, dataset), summary in summaries.items()
        ]
        print(json.dumps(rows, indent=2))
    else:
        for (model, dataset), summary in summaries.items():
            print(f"{model}, {dataset}: {format_summary(summary)}")


if __name__ == "__main__":
    main()
