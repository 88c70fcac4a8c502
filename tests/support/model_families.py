"""The output format of each model family, with a small chat template that has its behavior."""

from dataclasses import dataclass

from suffice_engine.core.reasoning_format import ReasoningDelimiters

THINK = ReasoningDelimiters()
GRANITE = ReasoningDelimiters(answer_prefix="<response>", answer_suffix="</response>")
HUNYUAN = ReasoningDelimiters(answer_prefix="\n<answer>\n", answer_suffix="\n</answer>")
KIMI_K3 = ReasoningDelimiters(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    "<|open|>response<|sep|>",
    answer_suffix="<|close|>response<|sep|><|close|>message<|sep|>",
)
GEMMA = ReasoningDelimiters("<|channel>thought", "<channel|>")

_OPT_OUT = "enable_thinking is false"


@dataclass(frozen=True)
class Family:
    model_type: str
    parser: str
    enabled_text: str = ""
    """The end of the prompt if reasoning is on."""
    disabled_text: str = ""
    is_disabled: str = "false"
    """The Jinja condition under which reasoning is off."""
    delimiters: ReasoningDelimiters = THINK
    added_tokens: tuple[str, ...] | None = None
    """By default, the start and end delimiters."""
    header: str = ""
    """Jinja before the first message."""
    turn_text: str = "<|im_start|>assistant\n"

    @property
    def template(self):
        """Earlier assistant turns keep a closed reasoning block."""
        start, end = self.delimiters.start, self.delimiters.end
        return (
            f"{self.header}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
            f"{{% if m.role == 'assistant' and not loop.last %}}{start}{end}{{% endif %}}"
            "{{ m.content }}<|im_end|>\n{% endfor %}"
            f"{{{{ {self.turn_text!r} }}}}"
            f"{{{{ {self.disabled_text!r} if {self.is_disabled} else {self.enabled_text!r} }}}}"
        )


FAMILIES = {
    "qwen3.5-default-off": Family(
        "qwen3_5_text", "qwen3", "<think>\n", "<think>\n\n</think>\n\n", "not enable_thinking"
    ),
    "qwen3-next": Family("qwen3_next", "deepseek_r1", "<think>\n"),
    "qwen4": Family("qwen4_exp_text", "qwen4", "<think>\n", "<think>\n\n</think>\n\n", _OPT_OUT),
    "default-off-without-block": Family("llama", "qwen3", "<think>\n", "", "not enable_thinking"),
    "r1-0528": Family(
        "qwen3",
        "deepseek_r1",
        added_tokens=("<think>", "</think>", "<｜Assistant｜>"),  # noqa: RUF001
        turn_text="<|im_start|>assistant\n<｜Assistant｜>",  # noqa: RUF001
    ),
    "deepseek-v3.1": Family("deepseek_v3", "deepseek_v3", "<think>", "</think>", "not thinking"),
    "deepseek-v3.2": Family("deepseek_v32", "deepseek_v3", "<think>", "</think>", "not thinking"),
    "deepseek-v4": Family("deepseek_v4", "deepseek_v4", "<think>", "</think>", "thinking is false"),
    "glm-4.6": Family("glm4_moe", "glm45", "", "\n<think></think>", _OPT_OUT),
    "glm-4.7": Family("glm4_moe_lite", "glm45", "<think>", "</think>", _OPT_OUT),
    "kimi-k2": Family("kimi_k2", "kimi_k2"),
    "kimi-k3": Family(
        "kimi_k3",
        "kimi_k3",
        KIMI_K3.start,
        KIMI_K3.answer_prefix,
        "thinking is false",
        KIMI_K3,
        ("<|open|>", "<|close|>", "<|sep|>"),
    ),
    "minimax-m2": Family("minimax_m2", "minimax_m2", "<think>\n"),
    "minimax-m3": Family(
        "minimax_m3_vl_text",
        "minimax_m3",
        disabled_text="</mm:think>",
        is_disabled="thinking_mode == 'disabled'",
        delimiters=ReasoningDelimiters("<mm:think>", "</mm:think>"),
        header="{% if thinking_mode == 'enabled' %}Always reason.{% endif %}",
    ),
    "nemotron-3": Family("nemotron_h", "nemotron_v3", "<think>\n", "<think></think>", _OPT_OUT),
    "nemotron-nano-v2": Family("nemotron_h", "think_text", "<think>\n", added_tokens=()),
    "olmo-3": Family("olmo3", "olmo3", "<think>", added_tokens=()),
    "gemma-4": Family(
        "gemma4_text",
        "gemma4",
        disabled_text="<|channel>thought\n<channel|>",
        is_disabled="not enable_thinking",
        delimiters=GEMMA,
        added_tokens=("<|channel>", "<channel|>"),
    ),
    "seed-oss": Family(
        "seed_oss", "seed_oss", delimiters=ReasoningDelimiters("<seed:think>", "</seed:think>")
    ),
    "hy3": Family(
        "hy_v3",
        "hy_v3",
        "<think>",
        "<think></think>",
        "reasoning_effort | default('no_think') == 'no_think'",
        header="{% if reasoning_effort | default('low') not in ['no_think', 'low', 'high'] %}"
        "{{ raise_exception('unknown effort') }}{% endif %}",
    ),
    "hunyuan-a13b": Family(
        "hunyuan_v1_moe", "think_answer", "", "<think>\n\n</think>\n", _OPT_OUT, HUNYUAN, ()
    ),
    "granite-3.3": Family(
        "granite",
        "think_response",
        delimiters=GRANITE,
        added_tokens=(),
        header="{% if thinking %}Use <think></think>, then <response></response>.{% endif %}",
    ),
}
