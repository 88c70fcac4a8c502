"""Tool calls, and the decision to reply without one."""

import re
from collections.abc import Sequence

from suffice_engine.answers.base import AnswerFormat, FormatName
from suffice_engine.answers.boxed_math import BOX_OPEN, canonicalize_answer, extract_last_boxed
from suffice_engine.answers.json_schema import canonicalize_json, find_json_value_spans

_CALL_DELIMITERS = ("<tool_call>", "[TOOL_CALLS]")
_CALL = re.compile(
    r"(?:<tool_call>|\[TOOL_CALLS\])(?P<body>.*?)(?:</tool_call>\s*|(?=\[TOOL_CALLS\])|$)",
    re.DOTALL,
)
_NO_CALL = "no call"
_MAX_NO_CALL_LENGTH = 400
"""The content of a reply without a call is not scored, so only a brief one is accepted."""


class ToolCall(AnswerFormat):
    name = FormatName.TOOL_CALL

    def extract_answer(self, text: str) -> str | None:
        """Return the calls in sorted order. A reply without one is compared by its box, if any."""
        bodies = [match["body"].strip() for match in _CALL.finditer(text)]
        if not bodies:
            return f"{_NO_CALL} {canonicalize_answer(extract_last_boxed(text) or '')}"
        calls = [canonicalize_json(body) if body[:1] in "{[" else body for body in bodies]
        return None if None in calls else "\n".join(sorted(filter(None, calls)))

    def find_answer_spans(self, text: str, is_complete: bool) -> list[range]:
        first_index = len(text) - len(text.lstrip())
        spans = [range(first_index, first_index + 1)]  # Whether to call a tool.
        for match in _CALL.finditer(text):
            spans += find_json_value_spans(text, *match.span("body"))
            if match.end() > match.end("body"):  # Whether another call follows.
                spans.append(range(match.end(), match.end() + 1))
        return spans

    def is_valid_draft(self, text: str, is_complete: bool) -> bool:
        if any(delimiter in text for delimiter in _CALL_DELIMITERS):
            return super().is_valid_draft(text, is_complete)
        is_empty = is_complete and not text.strip()
        return len(text) <= _MAX_NO_CALL_LENGTH and BOX_OPEN not in text and not is_empty

    def compute_token_probability(
        self, preceding_text: str, token_text: str, alternatives: Sequence[tuple[str, float]]
    ) -> float:
        """The first token of a reply without a call has the probability of not calling."""
        if preceding_text.strip() or token_text.strip() in _CALL_DELIMITERS:
            return super().compute_token_probability(preceding_text, token_text, alternatives)
        return 1 - sum(
            probability for text, probability in alternatives if text.strip() in _CALL_DELIMITERS
        )
