"""Runs the circuit experiments over the traces of a recording."""

from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm
from transformers import AutoTokenizer

from suffice_analysis.circuit.experiments import ExperimentCase, run_experiments
from suffice_analysis.circuit.findings import Findings
from suffice_analysis.circuit.instrumented_model import InstrumentedModel
from suffice_analysis.circuit.summary import COLUMNS, build_summary_rows
from suffice_analysis.datasets.problems import Problem, load_problems
from suffice_analysis.datasets.prompts import compute_prompt_digest, render_prompt
from suffice_analysis.evaluation.corpus import Corpus
from suffice_analysis.evaluation.table import format_table
from suffice_analysis.frost.variants import load_variant
from suffice_analysis.models import prepare_for_inference
from suffice_engine.calibration.profile import find_profile
from suffice_engine.core.tokenizer_adapter import create_tokenizer_adapter
from suffice_engine.errors import SufficeError
from suffice_engine.frost.checkpoint import Checkpoint
from suffice_engine.vllm.identity import compute_fingerprint


def run_study(
    recording_path: Path,
    sources: Sequence[str],
    trace_count: int,
    output_path: Path,
    profile_path: Path | None,
) -> None:
    """Update the circuit file at `output_path` and print its summary.

    If `profile_path` is given, store the circuit's layers in that profile.
    """
    corpus = Corpus.load([recording_path])
    # Loaded first, so that a mismatched profile is rejected before the experiments run.
    profile = find_profile(corpus.header.identity, profile_path) if profile_path else None
    problems = [
        problem for source in sources for problem in load_problems(source, is_text_only=True)
    ]
    findings = update_findings(corpus, problems, trace_count, output_path)
    print(format_table([COLUMNS, *build_summary_rows(findings)]))
    if profile and profile_path:
        layers = tuple(findings.select_circuit_layers())
        profile.model_copy(update={"layers": layers}).save(profile_path)
    print(f"Plot the results with: suffice report {recording_path} --circuit {output_path}")


def update_findings(
    corpus: Corpus, problems: Sequence[Problem], trace_count: int, path: Path
) -> Findings:
    """Run the experiments on those of the first `trace_count` eligible traces that `path` lacks.

    The file is saved after each trace, so an interrupted run can resume.
    """
    header, identity = corpus.header, corpus.header.identity
    max_reasoning_tokens = header.settings.max_reasoning_tokens
    if identity.adapter or identity.quantization or Checkpoint.load_if_present(identity.model):
        raise SufficeError(
            "the circuit experiments do not support a recording that was made with "
            "a LoRA adapter, quantization or a FROST checkpoint"
        )
    findings = Findings.load(path, identity) if path.exists() else Findings(identity=identity)
    tokenizer = AutoTokenizer.from_pretrained(identity.model)
    tokenizer_adapter = create_tokenizer_adapter(header.delimiters, tokenizer)
    end_token_id, *extra_token_ids = tokenizer_adapter.encode(header.delimiters.forced_end)
    if extra_token_ids:
        raise SufficeError(
            f"the end delimiter {header.delimiters.forced_end} must be a single token"
        )

    messages_by_key = {problem.key: problem.messages for problem in problems}
    cases = [
        case
        for trace in corpus.traces
        if trace.key in messages_by_key
        and (case := ExperimentCase.from_trace(trace, end_token_id, max_reasoning_tokens))
    ]
    if not cases:
        raise SufficeError(
            "none of the problems has a recorded trace with a sufficiency point, "
            "a model-generated end delimiter and a numeric answer"
        )
    pending_cases = [case for case in cases[:trace_count] if case.trace.key not in findings.traces]
    if not pending_cases:
        return findings

    prompts = [
        render_prompt(tokenizer, messages_by_key[case.trace.key], header.date)
        for case in pending_cases
    ]
    for case, prompt in zip(pending_cases, prompts, strict=True):
        if compute_prompt_digest(prompt) != case.trace.prompt_digest:
            raise SufficeError(f"{case.trace.key} was recorded with a different prompt")
    base_model = prepare_for_inference(load_variant(identity.model, identity.attention).model)
    if identity.revision not in (None, compute_fingerprint(identity.model)):
        raise SufficeError(f"the weights of {identity.model} have changed since the recording")
    max_token_count = max(map(len, prompts)) + max_reasoning_tokens + 1
    model = InstrumentedModel(base_model, end_token_id, max_token_count)

    progress_bar = tqdm(pending_cases, "Running experiments", unit="trace")
    for case, prompt in zip(progress_bar, prompts, strict=True):
        other_answer = _find_other_answer(cases, case)
        previous_results = list(findings.traces.values())
        findings.traces[case.trace.key] = run_experiments(
            model, tokenizer_adapter, prompt, case, other_answer, previous_results
        )
        findings.save(path)
    return findings


def _find_other_answer(cases: list[ExperimentCase], case: ExperimentCase) -> str | None:
    """Return the first answer that differs from `case.answer`, searching cyclically from `case`."""
    index = cases.index(case)
    answers = (other_case.answer for other_case in cases[index:] + cases[:index])
    return next((answer for answer in answers if answer != case.answer), None)
