"""Arguments of `suffice frost`."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from suffice import options
from suffice_kernels.attention_types import ATTENTION_TYPES

if TYPE_CHECKING:
    from suffice_analysis.datasets.problems import Problem
    from suffice_analysis.recording.store import SamplingSettings


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    frost_parser = commands.add_parser("frost", help="train and evaluate Softmax₁ checkpoints")
    actions = frost_parser.add_subparsers(required=True, metavar="ACTION")

    train_parser = actions.add_parser(
        "train",
        help="fine-tune a model with LoRA",
        description="Repeat the command to resume a run. Increase --steps to extend it.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    _add_training_arguments(train_parser)
    train_parser.set_defaults(run=run_train)

    grade_parser = actions.add_parser("grade", help="compare accuracy and response length")
    _add_comparison_arguments(grade_parser)
    grade_parser.set_defaults(run=run_grade)

    inspect_parser = actions.add_parser("inspect", help="compare activation outliers")
    _add_comparison_arguments(inspect_parser)
    inspect_parser.add_argument(
        "-o", "--output", type=Path, default=Path("attention.png"), help="default: attention.png"
    )
    inspect_parser.set_defaults(run=run_inspect)

    kernels_parser = actions.add_parser("kernels", help="validate and benchmark the GPU kernels")
    kernels_parser.set_defaults(run=run_kernels)


def _add_training_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="base model")
    parser.add_argument(
        "source", nargs="?", default="openr1", metavar="EXAMPLES", help="dataset name or file"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument(
        "--attention", choices=ATTENTION_TYPES, default="softmax1", help="attention in all layers"
    )
    for flag, number_type, default, description in (
        ("--steps", int, 5000, "total optimizer steps, including resumed ones"),
        ("--batch", int, 8, "examples per step, across all devices"),
        ("--rank", int, 8, "LoRA rank"),
        ("--alpha", float, 16, "LoRA alpha; the update is scaled by alpha / rank"),
        ("--learning-rate", float, 1e-5, "AdamW learning rate"),
        ("--max-tokens", int, 4096, "maximum example length; longer examples are skipped"),
    ):
        parse_value = _create_positive_parser(number_type)
        parser.add_argument(flag, type=parse_value, default=default, metavar="X", help=description)
    parser.add_argument("--seed", type=int, default=0, help="seed for shuffling and LoRA weights")


def _add_comparison_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="PROBLEMS", help=options.SOURCES_HELP)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="model or FROST checkpoint")
    options.add_sampling_options(parser)


def _create_positive_parser(number_type: Callable[[str], float]) -> Callable[[str], float]:
    # argparse reports a ValueError as "invalid positive_number value".
    def positive_number(text: str) -> float:
        if not 0 < (value := number_type(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive_number


def run_train(args: argparse.Namespace) -> None:
    from suffice_analysis.frost.examples import load_examples
    from suffice_analysis.frost.training import TrainingConfig, resolve_model_name, train_checkpoint

    config = TrainingConfig(
        base=resolve_model_name(args.model),
        attention=args.attention,
        rank=args.rank,
        alpha=args.alpha,
        learning_rate=args.learning_rate,
        batch=args.batch,
        max_tokens=args.max_tokens,
        seed=args.seed,
    )
    losses = train_checkpoint(config, load_examples(args.source), args.steps, args.output)
    print(f"{args.output}: {len(losses)} steps, loss {losses[0]:.3f} to {losses[-1]:.3f}.")


def run_grade(args: argparse.Namespace) -> None:
    from suffice_analysis.frost.comparison import grade_models

    print(grade_models(args.models, *_load_comparison_inputs(args)))


def run_inspect(args: argparse.Namespace) -> None:
    from suffice_analysis.frost.comparison import inspect_models
    from suffice_analysis.output_path import prepare_output_path

    problems, settings = _load_comparison_inputs(args)
    prepare_output_path(args.output, [])
    print(inspect_models(args.models, problems, settings, args.output))
    print(f"Wrote {args.output}.")


def run_kernels(args: argparse.Namespace) -> None:
    from suffice_analysis.frost.kernel_report import generate_kernel_report

    for section in generate_kernel_report():
        print(section, end="\n\n", flush=True)


def _load_comparison_inputs(args: argparse.Namespace) -> tuple[list["Problem"], "SamplingSettings"]:
    from suffice_analysis.datasets.problems import load_problems
    from suffice_analysis.recording.store import SamplingSettings

    return load_problems(args.source, is_text_only=True), SamplingSettings.from_options(
        options.get_sampling_options(args)
    )
