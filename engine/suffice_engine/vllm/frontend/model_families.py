"""The reasoning parser of each model family, and the delimiters that vLLM does not report."""

from enum import Enum, auto

from suffice_engine.core.reasoning_format import HARMONY_DELIMITERS, ReasoningDelimiters

HARMONY_PARSER = "openai_gptoss"
OPTIONAL_THINK_PARSER = "optional_think"
TEXT_PARSER = "think_text"
GRANITE_PARSER = "think_response"
HUNYUAN_PARSER = "think_answer"


class Evidence(Enum):
    """What shows that a checkpoint reasons. Most model types also have ones that do not."""

    MODEL_TYPE = auto()
    DELIMITER = auto()  # The chat template or its output contains a delimiter.
    SWITCH = auto()  # The chat template starts reasoning only if an argument enables it.


_FAMILIES = (
    (HARMONY_PARSER, Evidence.MODEL_TYPE, "gpt_oss"),
    ("deepseek_v3", Evidence.SWITCH, "deepseek_v3"),
    ("deepseek_v3", Evidence.MODEL_TYPE, "deepseek_v32"),
    ("deepseek_v4", Evidence.MODEL_TYPE, "deepseek_v4"),
    ("deepseek_v41", Evidence.MODEL_TYPE, "deepseek_v41"),
    ("gemma4", Evidence.DELIMITER, "gemma4 gemma4_text gemma4_unified gemma4_unified_text"),
    ("glm45", Evidence.DELIMITER, "glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa"),
    (HUNYUAN_PARSER, Evidence.DELIMITER, "hunyuan hunyuan_v1_dense hunyuan_v1_moe"),
    ("hy_v3", Evidence.DELIMITER, "hy_v3"),
    ("kimi_k2", Evidence.DELIMITER, "kimi_k2 kimi_k25"),
    ("kimi_k3", Evidence.MODEL_TYPE, "kimi_k3 kimi_k31"),
    ("minimax_m2", Evidence.DELIMITER, "minimax_m2"),
    ("minimax_m3", Evidence.DELIMITER, "minimax_m3_vl minimax_m3_vl_text"),
    ("nemotron_v3", Evidence.DELIMITER, "nemotron_h"),
    ("olmo3", Evidence.DELIMITER, "olmo3 olmo_hybrid"),
    ("qwen4", Evidence.MODEL_TYPE, "qwen4_exp qwen4_exp_text"),
    ("seed_oss", Evidence.DELIMITER, "seed_oss"),
)
PARSERS_BY_MODEL_TYPE = {
    model_type: (parser_name, evidence)
    for parser_name, evidence, model_types in _FAMILIES
    for model_type in model_types.split()
}
"""The other families, Qwen3 among them, are identified by their chat template."""

TEXT_PARSER_DELIMITERS = {
    TEXT_PARSER: ReasoningDelimiters(),
    GRANITE_PARSER: ReasoningDelimiters(answer_prefix="<response>", answer_suffix="</response>"),
    HUNYUAN_PARSER: ReasoningDelimiters(answer_prefix="\n<answer>\n", answer_suffix="\n</answer>"),
}
"""By the name under which `text_parser.py` registers a parser for them."""

FIXED_DELIMITERS = {HARMONY_PARSER: HARMONY_DELIMITERS, **TEXT_PARSER_DELIMITERS}
"""By the name of a parser that reports no delimiters."""

DELIMITER_OVERRIDES = {
    "deepseek_v4": {"call_start": "<｜DSML｜tool_calls>", "call_end": "</｜DSML｜tool_calls>"},  # noqa: RUF001
    "deepseek_v41": {"call_start": "<｜DSML｜ calls>", "call_end": "</｜DSML｜ calls>"},  # noqa: RUF001
    "gemma4": {
        "start": "<|channel>thought",
        "call_start": "<|tool_call>",
        "call_end": "<tool_call|>",
    },
    "kimi_k2": {
        "call_start": "<|tool_calls_section_begin|>",
        "call_end": "<|tool_calls_section_end|>",
    },
    "kimi_k3": {
        "answer_prefix": "<|open|>response<|sep|>",
        "answer_suffix": "<|close|>response<|sep|><|close|>message<|sep|>",
    },
    "minimax_m2": {"call_start": "<minimax:tool_call>", "call_end": "</minimax:tool_call>"},
    "mistral": {"call_start": "[TOOL_CALLS]"},
    "seed_oss": {"call_start": "<seed:tool_call>", "call_end": "</seed:tool_call>"},
}
"""By parser name: fields of ReasoningDelimiters, beyond the start and end that it reports."""

MULTI_TOKEN_PARSERS = {"kimi_k3", "olmo3", *FIXED_DELIMITERS}
"""The other parsers need an end delimiter that is one token, and not all of them check that."""

MAMBA_HYBRID_MODEL_TYPES = {
    "nemotron_h",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
}
"""Models with only recurrent and full-attention layers. vLLM rejects `--prefix-match-unit` with
some other combinations of layers."""
