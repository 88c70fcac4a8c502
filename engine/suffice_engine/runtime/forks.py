"""Runs probes and complete answers in forks of a response."""

from collections.abc import Callable, Sequence
from itertools import repeat

from suffice_engine.core.events import Finish
from suffice_engine.core.probes import Observation, Probe, ProbeOutputParser
from suffice_engine.core.reasoning_format import TokenizerAdapter
from suffice_engine.runtime.backend import Backend, Chunk, Stream


class GenerationError(RuntimeError):
    """The engine aborted or failed a request."""


async def run_probe(
    backend: Backend, tokenizer_adapter: TokenizerAdapter, prefix: Sequence[int], probe: Probe
) -> Observation:
    """Run `probe` after `prefix`."""
    parser = ProbeOutputParser(probe, tokenizer_adapter)
    decoded_count, has_eos = 0, False

    def handle_chunk(chunk: Chunk) -> bool:
        nonlocal decoded_count, has_eos
        check_finish(chunk.finish)
        decoded_count += len(chunk.tokens)
        steps = zip(chunk.tokens, chunk.logprobs or (), strict=True)
        for step, attributions in zip(steps, chunk.attributions or repeat({}), strict=False):
            if not parser.is_complete:
                parser.add_token(*step, attributions)
        if chunk.finish and chunk.finish.ends_with_stop_token:
            has_eos = chunk.tokens[-1] not in parser.stop_tokens
        return parser.is_complete

    stream = backend.create_probe_stream(
        prefix, parser.prompt_tokens, probe.max_tokens, parser.stop_tokens, probe.until == "verdict"
    )
    unconsumed_count = await run_stream(stream, handle_chunk)
    return parser.build_observation(len(prefix), decoded_count + unconsumed_count, has_eos)


async def collect_tokens(stream: Stream, output_tokens: list[int]) -> None:
    """Run `stream` to its end. `output_tokens` keeps what was generated if this is cancelled."""

    def handle_chunk(chunk: Chunk) -> bool:
        output_tokens.extend(chunk.tokens)
        check_finish(chunk.finish)
        return False

    await run_stream(stream, handle_chunk)


def check_finish(finish: Finish | None) -> None:
    if finish and finish.is_failure:
        raise GenerationError(f"the engine ended a request with finish reason {finish.reason!r}")


async def run_stream(stream: Stream, handle_chunk: Callable[[Chunk], bool]) -> int:
    """Submit, consume and close `stream`. Return the number of unconsumed tokens."""
    try:
        await stream.submit()
        await stream.consume(handle_chunk)
    finally:
        unconsumed_count = await stream.close()
    return unconsumed_count
