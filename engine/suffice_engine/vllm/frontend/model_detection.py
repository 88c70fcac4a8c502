"""Detects whether a model reasons, and which reasoning parser and delimiters it uses."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from vllm.config import ReasoningConfig, VllmConfig
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.tokenizers import TokenizerLike, get_tokenizer
from vllm.transformers_utils.config import get_config

from suffice_engine.core.reasoning_format import ReasoningDelimiters, TokenizerAdapter
from suffice_engine.core.template_switch import build_switch_arguments
from suffice_engine.core.tokenizer_adapter import create_tokenizer_adapter
from suffice_engine.errors import SufficeError
from suffice_engine.vllm.frontend.chat_template import ENABLING_PARSER_KWARGS, ChatTemplate
from suffice_engine.vllm.frontend.model_families import (
    DELIMITER_OVERRIDES,
    FIXED_DELIMITERS,
    GRANITE_PARSER,
    HARMONY_PARSER,
    MULTI_TOKEN_PARSERS,
    OPTIONAL_THINK_PARSER,
    PARSERS_BY_MODEL_TYPE,
    TEXT_PARSER,
    TEXT_PARSER_DELIMITERS,
    Evidence,
)

logger = logging.getLogger("vllm.suffice")  # A child of vLLM's logger shares its handlers.

_PARSER_PLUGINS = {
    OPTIONAL_THINK_PARSER: f"{__package__}.optional_think",
    **dict.fromkeys(TEXT_PARSER_DELIMITERS, f"{__package__}.text_parser"),
}
_DEEPSEEK_ASSISTANT_TOKEN = "<｜Assistant｜>"  # noqa: RUF001


class _SamplePrompts(NamedTuple):
    """One conversation under each setting of the template's switch. Empty if it fails to render."""

    source: str
    default: str
    enabled: str
    disabled: str


def load_model_type(args: Namespace) -> str:
    try:
        return get_config(
            args.hf_config_path or args.model,
            args.trust_remote_code,
            args.revision,
            config_format=args.config_format,
            token=args.hf_token,
        ).model_type
    except (OSError, ValueError) as error:
        raise SufficeError(f"cannot load the model {args.model}: {error}") from None


def detect_reasoning_flags(args: Namespace, model_type: str) -> dict[str, Any]:
    """Return the vLLM flags that select a reasoning parser, or {} for a non-reasoning model."""
    if parser_name := args.reasoning_parser or args.structured_outputs_config.reasoning_parser:
        return _build_parser_flags(parser_name)
    if args.skip_tokenizer_init:
        return {}
    try:
        tokenizer = get_tokenizer(
            args.tokenizer or args.model,
            tokenizer_mode=args.tokenizer_mode,
            trust_remote_code=args.trust_remote_code,
            revision=args.tokenizer_revision or args.revision,
        )
    except (OSError, ValueError) as error:
        raise SufficeError(f"cannot load the model {args.model}: {error}") from None
    template = ChatTemplate.from_tokenizer(tokenizer, getattr(args, "chat_template", None))
    prompts = _render_sample_prompts(tokenizer, template.source)
    for parser_name, evidence in _list_candidate_parsers(model_type, tokenizer, prompts):
        delimiters = _validate_parser(parser_name, tokenizer)
        if delimiters and _has_evidence(evidence, delimiters, prompts):
            flags = _build_parser_flags(parser_name)
            if parser_name == "qwen3" and prompts.default == prompts.disabled != prompts.enabled:
                # The parser would assume that reasoning is on, and never apply a grammar.
                flags["default_chat_template_kwargs"] = {"enable_thinking": False}
            return flags
    return {}


def load_tokenizer_adapter(
    vllm_config: VllmConfig, tokenizer: TokenizerLike | None
) -> TokenizerAdapter | None:
    """Return None if the model has no reasoning parser, or its parser defines no delimiters."""
    name = vllm_config.structured_outputs_config.reasoning_parser
    if not name or tokenizer is None or not (delimiters := _load_delimiters(name, tokenizer)):
        return None
    adapter = create_tokenizer_adapter(delimiters, tokenizer, name == GRANITE_PARSER)
    if delimiters.is_harmony:  # vLLM renders these prompts without the template.
        return adapter
    return replace(adapter, template_source=ChatTemplate.from_tokenizer(tokenizer, None).source)


def does_tool_call_end_reasoning(
    vllm_config: VllmConfig, tokenizer: TokenizerLike, tokenizer_adapter: TokenizerAdapter
) -> bool:
    """Return True if the reasoning parser treats the start of a tool call as the end delimiter."""
    name = vllm_config.structured_outputs_config.reasoning_parser
    if name == HARMONY_PARSER:
        return False
    delimiters, encode = tokenizer_adapter.delimiters, tokenizer_adapter.encode
    call_token = tokenizer.get_vocab().get(delimiters.call_start)
    call_tokens = encode(delimiters.call_start) if call_token is None else [call_token]
    parser = _build_parser(name, tokenizer)
    return parser.is_reasoning_end([*encode(delimiters.start), *encode("a"), *call_tokens])


def _build_parser_flags(parser_name: str) -> dict[str, Any]:
    flags: dict[str, Any] = {"reasoning_parser": parser_name}
    if parser_name in _PARSER_PLUGINS:
        flags["reasoning_parser_plugin"] = _PARSER_PLUGINS[parser_name]
    if parser_name == "deepseek_v3":  # vLLM builds it with reasoning off, and gets no delimiters.
        flags["reasoning_config"] = ReasoningConfig(
            reasoning_start_str=ReasoningDelimiters.start, reasoning_end_str=ReasoningDelimiters.end
        )
    return flags


def _render_sample_prompts(tokenizer: TokenizerLike, source: str | None) -> _SamplePrompts:
    def render_prompt(arguments: dict[str, Any]) -> str:
        if source is None:
            return ""
        try:
            return tokenizer.apply_chat_template(
                [{"role": "user", "content": "Hello"}],
                chat_template=source,
                add_generation_prompt=True,
                tokenize=False,
                **arguments,
            ).rstrip()
        except Exception as error:  # A template can raise any type.
            logger.warning("Suffice: the chat template failed with %s: %r", arguments, error)
            return ""

    return _SamplePrompts(
        source or "",
        default=render_prompt({}),
        enabled=render_prompt(build_switch_arguments(source, True)),
        disabled=render_prompt(build_switch_arguments(source, False)),
    )


def _list_candidate_parsers(
    model_type: str, tokenizer: TokenizerLike, prompts: _SamplePrompts
) -> Iterator[tuple[str, Evidence]]:
    """Yield the parser of `model_type`, and then those that fit the chat template."""
    if model_type in PARSERS_BY_MODEL_TYPE:
        yield PARSERS_BY_MODEL_TYPE[model_type]
    if "[THINK]" in tokenizer.get_vocab():
        yield "mistral", Evidence.MODEL_TYPE
    start, end = ReasoningDelimiters.start, ReasoningDelimiters.end
    granite = TEXT_PARSER_DELIMITERS[GRANITE_PARSER]
    if all(text in prompts.enabled for text in (start, end, granite.answer_prefix)):
        name = GRANITE_PARSER
    elif prompts.enabled.endswith(start):
        name = "deepseek_r1" if prompts.disabled == prompts.enabled else "qwen3"
    elif start in prompts.disabled:
        name = OPTIONAL_THINK_PARSER
    elif prompts.enabled.endswith(_DEEPSEEK_ASSISTANT_TOKEN) and end in prompts.source:
        name = "deepseek_r1"  # R1-0528 and its distillation generate the start delimiter.
    else:
        return
    yield name, Evidence.DELIMITER
    yield TEXT_PARSER, Evidence.DELIMITER


def _has_evidence(
    evidence: Evidence, delimiters: ReasoningDelimiters, prompts: _SamplePrompts
) -> bool:
    if evidence is Evidence.SWITCH:
        return prompts.enabled.endswith(delimiters.start) and prompts.disabled != prompts.enabled
    has_delimiter = any(delimiters.start in text or delimiters.end in text for text in prompts)
    return has_delimiter or evidence is Evidence.MODEL_TYPE


def _validate_parser(name: str, tokenizer: TokenizerLike) -> ReasoningDelimiters | None:
    """Return the delimiters of parser `name`, or None if it cannot be used with `tokenizer`."""
    try:
        delimiters = _load_delimiters(name, tokenizer)
    except Exception as error:  # It is not in this vLLM release, or a token that it needs is not.
        logger.info("Suffice: the reasoning parser %s cannot be built: %r", name, error)
        return None
    if delimiters and (name in MULTI_TOKEN_PARSERS or delimiters.end in tokenizer.get_vocab()):
        return delimiters
    return None


def _load_delimiters(name: str, tokenizer: TokenizerLike) -> ReasoningDelimiters | None:
    if name in FIXED_DELIMITERS:
        return FIXED_DELIMITERS[name]
    parser = _build_parser(name, tokenizer)
    if not (parser.reasoning_start_str and parser.reasoning_end_str):
        return None
    fields = {"start": parser.reasoning_start_str, "end": parser.reasoning_end_str}
    return ReasoningDelimiters(**fields | DELIMITER_OVERRIDES.get(name, {}))


def _build_parser(name: str, tokenizer: TokenizerLike) -> ReasoningParser:
    if name in _PARSER_PLUGINS:
        ReasoningParserManager.import_reasoning_parser(_PARSER_PLUGINS[name])
    parser_class = ReasoningParserManager.get_reasoning_parser(name)
    return parser_class(tokenizer, chat_template_kwargs=dict(ENABLING_PARSER_KWARGS))
