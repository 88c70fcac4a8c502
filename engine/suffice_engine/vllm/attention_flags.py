"""Resolves the attention type from a FROST checkpoint or from `--attention`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from suffice_engine.errors import SufficeError
from suffice_engine.frost.checkpoint import SERVABLE_ATTENTION_TYPES, Checkpoint

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_CONFIG_KEY = "suffice_frost"
"""Key in `additional_config`, which vLLM includes in its compilation cache key."""


def add_attention_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--attention",
        choices=SERVABLE_ATTENTION_TYPES,
        help="attention type of the weights (default: the FROST checkpoint's, or softmax)",
    )


def resolve_checkpoint(args: Namespace) -> dict[str, dict[str, str]]:
    """Return the `additional_config` entries that select the attention type and the checkpoint.

    If `args.model` is a FROST checkpoint, it is set to the checkpoint's base model.
    """
    checkpoint = Checkpoint.load_if_present(args.model)
    if checkpoint is None:
        return {_CONFIG_KEY: {"attention": "softmax1"}} if args.attention == "softmax1" else {}
    if checkpoint.attention not in SERVABLE_ATTENTION_TYPES:
        raise SufficeError(
            f"{args.model} was trained with attention {checkpoint.attention}, "
            "which cannot be served; evaluate it with `suffice frost grade`"
        )
    checkpoint.check_attention(args.attention, args.model)
    checkpoint_directory, args.model = str(Path(args.model).resolve()), checkpoint.base
    return {_CONFIG_KEY: {"attention": checkpoint.attention, "checkpoint": checkpoint_directory}}


def get_attention(vllm_config: "VllmConfig") -> str:
    return vllm_config.additional_config.get(_CONFIG_KEY, {}).get("attention", "softmax")


def get_checkpoint_directory(vllm_config: "VllmConfig") -> str | None:
    return vllm_config.additional_config.get(_CONFIG_KEY, {}).get("checkpoint")
