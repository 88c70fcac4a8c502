"""Generates the items that replay reports as missing from a recording, each exactly once."""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

from tqdm import tqdm

from suffice_analysis.datasets.grading import is_correct
from suffice_analysis.datasets.problems import Problem
from suffice_analysis.datasets.prompts import build_template_arguments, compute_prompt_digest
from suffice_analysis.evaluation.arms import Arm
from suffice_analysis.evaluation.replay import (
    Missing,
    MissingArm,
    MissingDraft,
    MissingProbe,
    MissingResponse,
    ReplayResult,
)
from suffice_analysis.evaluation.sufficiency import (
    DEFAULT_PROBE,
    find_sufficiency_point,
    get_scheduled_points,
)
from suffice_analysis.recording.generation import generate_response
from suffice_analysis.recording.store import Recording
from suffice_analysis.recording.trace import (
    BASELINE_ARM,
    NO_REASONING_ARM,
    DraftRecord,
    ProbeRecord,
    Response,
    Trace,
    format_forced_answer,
)
from suffice_engine.answers.base import FormatName
from suffice_engine.circuit.statement import Statement
from suffice_engine.core.drafts import Draft, infer_prompt_format
from suffice_engine.core.probes import Observation, Probe, find_forced_answers
from suffice_engine.core.prompt_state import detect_initial_phase
from suffice_engine.core.scanner import Phase, Point
from suffice_engine.errors import SufficeError
from suffice_engine.runtime.backend import Backend
from suffice_engine.runtime.drafts import run_draft
from suffice_engine.runtime.forks import collect_tokens, run_probe

if TYPE_CHECKING:
    from suffice_engine.vllm.frontend.offline_engine import OfflineEngine, RenderedRequest

_SAVE_INTERVAL_TOKENS = 16
_FORCED_END_RESERVE_TOKENS = 128
"""Covers the grace tokens past the reasoning limit, and the forced end of reasoning."""
_PROGRESS_INTERVAL_SECONDS = 5


@dataclass(frozen=True)
class RecordingJob:
    problem: Problem
    arms: Sequence[Arm]
    probes_exhaustively: bool
    """Whether to probe every scheduled point, also after all arms have stopped."""
    has_control: bool


class ProblemRecorder:
    def __init__(
        self,
        engine: "OfflineEngine",
        recording: Recording,
        job: RecordingJob,
        request: "RenderedRequest",
    ) -> None:
        """Add the problem to `recording`, or check that it has not changed since it was added."""
        self.job = job
        self._engine = engine
        self._tokenizer_adapter = engine.tokenizer_adapter
        self._recording = recording
        self._request = request
        self._settings = settings = recording.header.settings
        self._max_tokens = (
            settings.max_reasoning_tokens + _FORCED_END_RESERVE_TOKENS + settings.max_answer_tokens
        )
        self._draft_lock = asyncio.Lock()
        self._tasks: dict[Missing, asyncio.Task[None]] = {}
        problem, prompt = job.problem, request.prompt_tokens
        if len(prompt) + self._max_tokens > engine.max_model_length:
            raise SufficeError(
                f"{problem.key}: {len(prompt)} prompt tokens and up to {self._max_tokens} output "
                f"tokens exceed the model's context length of {engine.max_model_length}; "
                "lower --max-thinking or --max-answer"
            )
        digest, features = compute_prompt_digest(prompt), (problem.has_tools, problem.has_grammar)
        answer_format = infer_prompt_format(
            prompt, self._tokenizer_adapter, problem.has_grammar, problem.has_tools
        )
        if problem.key not in recording.traces:
            is_reasoning = detect_initial_phase(prompt, self._tokenizer_adapter) is Phase.REASONING
            delimiters = recording.header.delimiters
            recording.add_prompt(
                Trace(problem.key, delimiters, {}, digest, is_reasoning, *features, answer_format)
            )
        self.trace = trace = recording.traces[problem.key]
        if trace.prompt_digest != digest or (trace.has_tools, trace.has_grammar) != features:
            raise SufficeError(
                f"{problem.key} was recorded in {recording.path} from a different request: "
                "the problem or the chat template has changed, so record into a new file"
            )
        trace.answer_format = trace.answer_format or answer_format  # Version 1 did not store it.
        trace.grade_responses(partial(is_correct, problem.answer))

    @classmethod
    async def from_job(
        cls, engine: "OfflineEngine", recording: Recording, job: RecordingJob
    ) -> Self:
        request = await _render_problem(engine, job.problem, recording.header.date, True)
        return cls(engine, recording, job, request)

    async def record_arms(self) -> None:
        if not self.trace.is_finished:
            await self._record_sampled_arm(BASELINE_ARM)
        points = get_scheduled_points(self.trace, self._settings.max_reasoning_tokens)
        missing_probes = [
            MissingProbe(point.position, DEFAULT_PROBE)
            for point in points
            if self.job.probes_exhaustively
            and (point.position, DEFAULT_PROBE) not in self.trace.probe_records
        ]
        if missing_probes:
            # The last probe loads the trace into the prefix cache. Concurrent probes would
            # otherwise each recompute it.
            await self._record_once(missing_probes.pop())
        async with asyncio.TaskGroup() as group:
            for missing_probe in reversed(missing_probes):
                group.create_task(self._record_once(missing_probe))
            for arm in self.job.arms:
                group.create_task(self._complete_arm(arm))

    async def record_control(self, other_trace: Trace) -> None:
        """Probe after the reasoning of `other_trace`, truncated at its sufficiency point."""
        max_reasoning_tokens = self._settings.max_reasoning_tokens
        point = find_sufficiency_point(other_trace, max_reasoning_tokens)
        if not isinstance(point, Point):
            point = next(iter(get_scheduled_points(other_trace, max_reasoning_tokens)), None)
        if point and self.trace.control_record is None:
            record = await self._run_probe(other_trace.tokens[: point.position], DEFAULT_PROBE)
            self._recording.add_probe_record(self.trace, None, record)

    async def _complete_arm(self, arm: Arm) -> None:
        while not isinstance(result := arm.replay(self.trace), ReplayResult):
            await self._record_once(result)

    async def _record_once(self, missing: Missing) -> None:
        """Arms that need the same item share one engine request."""
        if missing not in self._tasks:
            self._tasks[missing] = asyncio.create_task(self._record_item(missing))
        await self._tasks[missing]

    async def _record_item(self, missing: Missing) -> None:
        match missing:
            case MissingArm(name, inline):
                await self._record_sampled_arm(name, inline)
            case MissingProbe(position, probe):
                record = await self._run_probe(self.trace.tokens[:position], probe)
                self._recording.add_probe_record(self.trace, probe, record)
            case MissingResponse(position, forced_text, is_final):
                response = await self._generate_stopped_response(position, forced_text, is_final)
                self._recording.add_stopped_response(self.trace, position, forced_text, response)
            case MissingDraft():
                # Arms with different limits would otherwise replace each other's draft.
                async with self._draft_lock:
                    await self._record_draft(missing)

    async def _record_draft(self, missing: MissingDraft) -> None:
        trace, key = self.trace, (missing.position, missing.forced_text)
        record = trace.draft_records.get(key)
        if record is None and not missing.requires_probabilities:
            record = self._convert_stopped_response(*key)
        if record is None or not record.covers(missing.max_tokens, missing.requires_probabilities):
            record = await self._generate_draft(missing)
        if record is not trace.draft_records.get(key):
            self._recording.add_draft_record(
                trace, key, record, self._tokenizer_adapter.token_texts
            )

    def _convert_stopped_response(self, position: int, forced_text: str) -> DraftRecord | None:
        """An answer after the same stop is the same sample as a draft, without probabilities."""
        response = self.trace.stopped_responses.get((position, forced_text))
        encode = self._tokenizer_adapter.encode
        if response is None:
            return None
        forced_token_count = len(encode(forced_text))
        answer_token_count = response.token_count - position - forced_token_count
        has_eos = answer_token_count < self._settings.max_answer_tokens
        return DraftRecord(
            forced_token_count, tuple(encode(response.text)), None, has_eos, response
        )

    async def _generate_draft(self, missing: MissingDraft) -> DraftRecord:
        """Generate the draft with no threshold and no keywords, so that neither aborts it."""
        adapter, prefix = self._tokenizer_adapter, self.trace.tokens[: missing.position]
        draft = Draft(self.trace.answer_format or FormatName.MATH, missing.max_tokens)
        seed = self._compute_seed(BASELINE_ARM)
        backend = self._create_backend(self._request, seed, self._max_tokens + missing.max_tokens)
        _, output = await run_draft(backend, adapter, prefix, missing.forced_text, draft)
        sample = output.build_sample()
        text = adapter.decode(sample.tokens)
        token_count = len(prefix) + sample.forced_token_count + len(sample.tokens)
        return DraftRecord(
            sample.forced_token_count,
            sample.tokens,
            tuple(float(f"{probability:.6g}") for probability in output.probabilities),
            sample.has_eos,
            Response(text, token_count, is_correct(self.job.problem.answer, text)),
        )

    async def _record_sampled_arm(self, arm: str, inline: Statement | None = None) -> None:
        """An inline arm uses the baseline's seed. It is saved only when complete, because the
        engine forces no statements in a resumed request.
        """
        trace, tokenizer_adapter = self.trace, self._tokenizer_adapter
        token_texts = tokenizer_adapter.token_texts
        is_reasoning_disabled = arm == NO_REASONING_ARM
        request = await self._render_without_reasoning() if is_reasoning_disabled else self._request
        phase = detect_initial_phase(request.prompt_tokens, tokenizer_adapter)
        saved_tokens = trace.tokens_by_arm.get(arm, [])
        saved_count = len(saved_tokens)
        seed = self._compute_seed(BASELINE_ARM if inline else arm) + saved_count

        def save_progress(tokens: Sequence[int], end: int) -> None:
            nonlocal saved_count
            if end - saved_count >= _SAVE_INTERVAL_TOKENS and not inline:
                self._recording.add_tokens(trace, arm, tokens[saved_count:end], token_texts)
                saved_count = end

        backend = self._create_backend(request, seed, self._max_tokens, inline)
        tokens, answer_start = await generate_response(
            backend, tokenizer_adapter, self._settings, phase, saved_tokens, save_progress
        )
        if inline:
            observations = find_forced_answers(tokens[:answer_start], inline.cue, tokenizer_adapter)
            records = [self._grade_observation(observation) for observation in observations]
            self._recording.add_inline_records(trace, arm, records)
        text = tokenizer_adapter.decode(tokens[answer_start:])
        is_capped = answer_start > self._settings.max_reasoning_tokens
        response = Response(text, len(tokens), is_correct(self.job.problem.answer, text), is_capped)
        self._recording.add_tokens(trace, arm, tokens[saved_count:], token_texts, response)

    async def _render_without_reasoning(self) -> "RenderedRequest":
        """If the chat template cannot disable reasoning, append an empty reasoning block."""
        prompt_date, delimiters = self._recording.header.date, self._tokenizer_adapter.delimiters
        request = await _render_problem(self._engine, self.job.problem, prompt_date, False)
        phase = detect_initial_phase(request.prompt_tokens, self._tokenizer_adapter)
        if phase is Phase.ANSWERING:
            return request
        start_text = "" if phase is Phase.REASONING else delimiters.start
        block_tokens = self._tokenizer_adapter.encode(
            f"{start_text}\n\n{delimiters.forced_end}\n\n"
        )
        return replace(request, prompt_tokens=[*request.prompt_tokens, *block_tokens])

    async def _run_probe(self, prefix: Sequence[int], probe: Probe) -> ProbeRecord:
        backend = self._create_backend(self._request, 0, self._max_tokens)
        observation = await run_probe(backend, self._tokenizer_adapter, prefix, probe)
        return self._grade_observation(_round_observation(observation))

    def _grade_observation(self, observation: Observation) -> ProbeRecord:
        text = format_forced_answer(observation)
        return ProbeRecord(observation, is_correct(self.job.problem.answer, text))

    async def _generate_stopped_response(
        self, position: int, forced_text: str, is_final: bool
    ) -> Response:
        forced_tokens = self._tokenizer_adapter.encode(forced_text)
        prefix_length = position + len(forced_tokens)
        tokens: list[int] = []
        if not is_final:
            max_tokens = prefix_length + self._settings.max_answer_tokens
            seed = self._compute_seed(BASELINE_ARM)
            backend = self._create_backend(self._request, seed, max_tokens)
            stream = backend.create_answer_stream(self.trace.tokens[:position], forced_tokens)
            await collect_tokens(stream, tokens)
        forced_answer = forced_text.partition(self._tokenizer_adapter.delimiters.forced_end)[2]
        text = forced_answer + self._tokenizer_adapter.decode(tokens)
        token_count = prefix_length + len(tokens)
        return Response(text, token_count, is_correct(self.job.problem.answer, text))

    def _create_backend(
        self,
        request: "RenderedRequest",
        seed: int,
        max_tokens: int,
        inline: Statement | None = None,
    ) -> Backend:
        parameters = self._settings.get_sampling_parameters()
        parameters |= {"seed": seed, "max_tokens": max_tokens}
        return self._engine.create_backend(request, parameters, inline)

    def _compute_seed(self, arm: str) -> int:
        return zlib.crc32(f"{self._settings.seed}/{arm}/{self.job.problem.id}".encode())


async def record_jobs(
    engine: "OfflineEngine", recording: Recording, jobs: Sequence[RecordingJob], concurrency: int
) -> None:
    recorders = [await ProblemRecorder.from_job(engine, recording, job) for job in jobs]
    recording.save()  # The recorders may have added formats and grades.
    arm_steps = {recorder.trace.key: recorder.record_arms for recorder in recorders}
    await _run_steps("Recording", arm_steps, concurrency, recording)
    recorders_by_source = defaultdict(list)
    for recorder in recorders:
        if recorder.job.has_control:
            recorders_by_source[recorder.trace.source].append(recorder)
    control_steps = {
        recorder.trace.key: partial(recorder.record_control, source_recorders[index - 1].trace)
        for source_recorders in recorders_by_source.values()
        if len(source_recorders) > 1
        for index, recorder in enumerate(source_recorders)
    }
    if control_steps:
        await _run_steps("Controls", control_steps, concurrency, recording)


async def _render_problem(
    engine: "OfflineEngine", problem: Problem, prompt_date: str, enable_reasoning: bool
) -> "RenderedRequest":
    template_arguments = build_template_arguments(
        prompt_date, enable_reasoning, engine.tokenizer_adapter.template_source
    )
    try:
        return await engine.render_request(
            problem.build_request() | {"chat_template_kwargs": template_arguments}
        )
    except (ValueError, TypeError) as error:
        raise SufficeError(f"{problem.key} is not a valid chat request: {error}") from None


def _round_observation(observation: Observation) -> Observation:
    """Keep six digits, which exceeds the precision of bfloat16 and halves the file size."""
    return replace(
        observation,
        probabilities=tuple(float(f"{value:.6g}") for value in observation.probabilities),
        confidence=float(f"{observation.confidence:.6g}"),
        circuit={layer: round(value, 3) for layer, value in observation.circuit.items()},
    )


async def _run_steps(
    title: str,
    steps_by_key: Mapping[str, Callable[[], Awaitable[None]]],
    concurrency: int,
    recording: Recording,
) -> None:
    """Run one step per problem. The first failure cancels the rest and raises SufficeError."""
    semaphore = asyncio.Semaphore(concurrency)

    async def run_step(key: str) -> None:
        async with semaphore:
            try:
                await steps_by_key[key]()
            except Exception as error:
                cause = _get_first_exception(error)
                raise SufficeError(
                    f"recording {key} failed with {type(cause).__name__}: {cause}\n"
                    f"{recording.path} keeps the completed work; repeat the command to resume"
                ) from error
        progress_bar.update()

    with tqdm(total=len(steps_by_key), desc=title, unit="problem", smoothing=0) as progress_bar:
        try:
            async with asyncio.TaskGroup() as group:
                pending = {group.create_task(run_step(key)) for key in steps_by_key}
                while pending:  # A problem can take minutes, so the file size shows progress too.
                    _, pending = await asyncio.wait(pending, timeout=_PROGRESS_INTERVAL_SECONDS)
                    progress_bar.set_postfix_str(f"{recording.path.stat().st_size // 1000} kB")
        except ExceptionGroup as errors:
            raise _get_first_exception(errors) from None


def _get_first_exception(error: Exception) -> Exception:
    return _get_first_exception(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
