"""Formats a replay as JSON: each arm's summary, and its result on each problem."""

import json
from dataclasses import asdict
from typing import Any

from suffice_analysis.evaluation.comparison import Comparison, Evaluation
from suffice_analysis.evaluation.replay import ReplayResult
from suffice_analysis.evaluation.summary import Summary
from suffice_engine.core.drafts import DraftResult


def format_evaluation_json(evaluation: Evaluation) -> str:
    pooled = evaluation.pool_sources()
    return json.dumps(
        {
            "format": "suffice-replay",
            "version": 1,
            "model": evaluation.corpus.header.identity.model,
            "comparisons": list(map(_serialize_comparison, evaluation.comparisons)),
            "pooled": list(map(_serialize_summary, pooled.summaries)),
        },
        indent=1,
    )


def _serialize_comparison(comparison: Comparison) -> dict[str, Any]:
    arms = []
    for summary in comparison.summaries:
        replayed_keys = {result.trace.key for result in summary.results}
        missing_keys = [trace.key for trace in comparison.traces if trace.key not in replayed_keys]
        rows = list(map(_serialize_result, summary.results))
        arms.append({**_serialize_summary(summary), "missing_problems": missing_keys, "rows": rows})
    return {"title": comparison.title, "source": comparison.traces[0].source, "arms": arms}


def _serialize_summary(summary: Summary) -> dict[str, Any]:
    grade_counts = {
        "correct": summary.correct_count,
        "baseline_correct": summary.baseline_correct_count,
        "regressed": summary.regressed_count,
        "improved": summary.improved_count,
    }
    return {
        "policy": summary.arm.label,
        "partial": bool(summary.missing_counts),
        "replayed": len(summary.results),
        "missing": summary.missing_counts.total(),
        "stopped": summary.stopped_count,
        "token_ratio": asdict(summary.estimate_token_ratio()) if summary.results else None,
        "graded": summary.graded_count,
        **(grade_counts if summary.graded_count else dict.fromkeys(grade_counts)),
        "changed": summary.changed_count,
        "incomparable": summary.incomparable_count,
    }


def _serialize_result(result: ReplayResult) -> dict[str, Any]:
    baseline, is_same = result.trace.baseline, result.is_same_answer
    return {
        "problem": result.trace.key,
        "stopped": result.is_stopped,
        "stop_position": result.stop_position,
        "tokens": result.total_token_count,
        "baseline_tokens": baseline.token_count,
        "probes": len(result.observations),
        "drafts": list(map(_serialize_draft, result.drafts)),
        "correct": result.response.is_correct,
        "baseline_correct": baseline.is_correct,
        "changed": None if is_same is None else not is_same,
        "answer": result.response.text,
        "baseline_answer": baseline.text,
    }


def _serialize_draft(draft: DraftResult) -> dict[str, Any]:
    return {
        "position": draft.position,
        "format": draft.answer_format,
        "accepted": draft.rejection is None,
        "rejection": draft.rejection,
        "tokens": draft.token_count,
        "confidence": draft.confidence,
        "text": draft.text,
    }
