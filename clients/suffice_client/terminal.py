"""A terminal chat that writes answers to stdout, and reasoning and `early_stop` to stderr."""

import re
import sys
from collections.abc import Iterator
from time import monotonic

from openai import APIConnectionError, APIError
from openai.types.chat import ChatCompletionMessageParam

from suffice_client.client import StopPolicy, Suffice
from suffice_client.types import EarlyStop

# Removed from model output, because a terminal would interpret them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(client: Suffice, stop_policy: StopPolicy, question: str | None) -> int:
    """Send `question`, or the questions on standard input, and return the exit status."""
    history: list[ChatCompletionMessageParam] = []
    status = 0
    for text in [question] if question else _read_questions():
        user_message: ChatCompletionMessageParam = {"role": "user", "content": text}
        try:
            answer = _stream_answer(client, [*history, user_message], stop_policy)
        except APIConnectionError:
            _print_to_stderr(f"suffice: cannot connect to {client.openai.base_url}\n")
            return 1
        except APIError as error:
            _print_to_stderr(f"suffice: {error.message}\n")
            status = 1
        else:
            history += [user_message, {"role": "assistant", "content": answer}]
    return status


def _read_questions() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from filter(None, [sys.stdin.read().strip()])
        return
    while True:
        try:
            yield from filter(None, [input("> ").strip()])
        except EOFError:
            return


def _stream_answer(
    client: Suffice, messages: list[ChatCompletionMessageParam], policy: StopPolicy
) -> str:
    start_time, answer, early_stop = monotonic(), "", None
    for delta in client.stream(messages, policy):
        _print_to_stderr(delta.reasoning)
        print(_CONTROL_CHARACTERS.sub("", delta.content), end="", flush=True)
        answer += delta.content
        early_stop = delta.early_stop
    print()
    if early_stop:
        _print_to_stderr(f"[{_format_early_stop(early_stop)}, {monotonic() - start_time:.1f} s]\n")
    return answer


def _format_early_stop(early_stop: EarlyStop) -> str:
    outcome = "stopped" if early_stop.stopped else "not stopped"
    text = (
        f"{early_stop.policy}: {outcome} ({early_stop.reason}), "
        f"{early_stop.reasoning_tokens} reasoning tokens, "
        f"{early_stop.probes} probe{'s' * (early_stop.probes != 1)}, "
        f"{early_stop.overhead} tokens of overhead"
    )
    return f"{text}; {early_stop.note}" if early_stop.note else text


def _print_to_stderr(text: str) -> None:
    text = _CONTROL_CHARACTERS.sub("", text)
    styled_text = f"\x1b[2m{text}\x1b[0m" if text and sys.stderr.isatty() else text
    print(styled_text, end="", file=sys.stderr, flush=True)
