"""A fake model that generates the script encoded in its prompt.

A probe answers with the last `surely X` (p = 0.999), `likely X` (0.85) or `maybe X` (0.5).
`{claim}` in an answer is replaced by the same value, with the same probability.
"""

import json
import math
import re
from dataclasses import asdict, dataclass
from itertools import chain, count

from suffice_engine.core.reasoning_format import ReasoningDelimiters

THINK_DELIMITERS = ReasoningDelimiters()
EOS = "<|im_end|>"
CLAIM_PROBABILITIES = {"surely": 0.999, "likely": 0.85, "maybe": 0.5}
TURN = "<|im_start|>assistant\n"
FILLER = (
    "Let us go over the numbers in the problem one more time, "
    "and see that each step of the work holds. "
)
_TURN_START = re.compile(
    r"<\|im_start\|>assistant\n|<\|start\|>assistant(?!<\|channel\|>final)|<\|end_of_role\|>"
)


def build_reasoning(*claims):
    """Return one paragraph per claim, long enough to be probed and numbered to avoid a loop."""
    paragraphs = (
        f"{FILLER}{chr(ord('A') + index % 26)}{FILLER.removeprefix('Let')}It is {claim} then.\n\n"
        for index, claim in enumerate(claims)
    )
    return "".join(paragraphs) + "Done.\n"


@dataclass(frozen=True)
class Script:
    think: str = build_reasoning("maybe 7", *["surely 42"] * 8)
    answer: str = "\nThe answer is \\boxed{42}."
    early: str | None = None
    """The answer after a forced end of reasoning, if it differs."""
    constrained: str = '{"answer": 42}'
    """The answer under a grammar."""
    loop: bool = False
    """Whether `think` repeats forever. `{index}` in it is replaced by the cycle's index."""
    probe_tail: str = ""
    """The text that a probe generates between its box and EOS."""
    probes_fail: bool = False
    skips_reasoning: bool = False
    """Whether the model answers without a reasoning block, unless the prompt opened one."""
    prefers_eos: bool = False
    """Whether the model generates EOS after the end delimiter unless `min_tokens` forbids it."""

    def __str__(self):
        fields, defaults = asdict(self), asdict(Script())
        overrides = {name: value for name, value in fields.items() if value != defaults[name]}
        return json.dumps({"loop": self.loop, **overrides}).encode().hex()

    @classmethod
    def from_prompt(cls, text):
        matches = re.findall(r"7b22[0-9a-f]+7d", text)
        return cls(**json.loads(bytes.fromhex(matches[-1]))) if matches else cls()


def generate_fake_tokens(
    text,
    encode,
    delimiters=THINK_DELIMITERS,
    *,
    is_probe=False,
    has_grammar=False,
    is_grammar_active=False,
    banned_tokens=(),
    min_tokens=0,
):
    """Return the (token, logprob) pairs that follow `text`, the prompt and the output so far."""
    script, output_text = Script.from_prompt(text), _TURN_START.split(text)[-1]

    def to_pairs(text):
        return [(token, -0.001) for token in encode(text)]

    def to_claim_pairs(reasoning):
        claims = re.findall(r"(surely|likely|maybe) (.+?) then", reasoning) or [("maybe", "0")]
        qualifier, value = claims[-1]
        first_token, *other_tokens = encode(value)
        first_pair = first_token, math.log(CLAIM_PROBABILITIES[qualifier])
        return [first_pair, *((token, 0.0) for token in other_tokens)]

    def to_answer_pairs(text, reasoning):
        head, placeholder, tail = text.partition("{claim}")
        return to_pairs(head) + (to_claim_pairs(reasoning) if placeholder else []) + to_pairs(tail)

    if is_probe:
        brace_pairs = to_pairs("{") if output_text.endswith("\\boxed") else []
        tail_tokens = encode("}") + encode(script.probe_tail) + encode(EOS)
        tail_pairs = [(token, 0.0) for token in tail_tokens]
        return iter(brace_pairs + to_claim_pairs(output_text) + tail_pairs)
    if is_grammar_active:
        return iter(to_answer_pairs(script.constrained + EOS, output_text))
    suffix = "" if has_grammar else delimiters.answer_suffix
    if delimiters.end in output_text or output_text == delimiters.answer_prefix != "":
        if script.prefers_eos and not min_tokens:
            return iter(to_pairs(EOS))
        answer = script.answer if script.early is None else script.early
        prefix = delimiters.answer_prefix if output_text.rstrip().endswith(delimiters.end) else ""
        answer = script.constrained if has_grammar else answer
        pairs = to_answer_pairs(prefix + answer + suffix + EOS, output_text)
        return iter([pair for pair in pairs if pair[0] not in banned_tokens])
    answer = script.constrained if has_grammar else script.answer
    start_text = "" if delimiters.start in output_text else delimiters.start + "\n"
    if start_text and script.skips_reasoning:
        return iter(to_pairs(answer + EOS))
    if script.loop:
        cycles = (to_pairs(script.think.replace("{index}", str(index))) for index in count())
        return chain(to_pairs(start_text), chain.from_iterable(cycles))
    previous_reasoning = output_text.partition(delimiters.start)[2].removeprefix("\n")
    reasoning = start_text + script.think.removeprefix(previous_reasoning)
    answer = "" if script.prefers_eos else answer
    output = reasoning + delimiters.forced_end + answer + suffix + EOS
    return iter(to_answer_pairs(output, script.think))
