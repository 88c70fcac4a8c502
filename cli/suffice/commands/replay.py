"""Parses the arguments of `suffice replay`."""

import argparse

from suffice import options


def add_command(commands: options.Subparsers) -> None:
    parser = commands.add_parser(
        "replay",
        help="run policies over a recording, without a model",
        description="Print each policy's token cost and accuracy, compared with the baseline's.",
    )
    options.add_replay_options(parser, "the policy to replay instead of the standard set")
    parser.add_argument(
        "--json", action="store_true", help="print the summaries and per-problem rows as JSON"
    )
    parser.set_defaults(run=run_replay_command)


def run_replay_command(args: argparse.Namespace) -> None:
    from suffice_analysis.evaluation.comparison import replay_recordings
    from suffice_analysis.evaluation.json_output import format_evaluation_json
    from suffice_analysis.evaluation.table import format_summaries

    config = options.build_replay_config(args)
    evaluation = replay_recordings(config, includes_standard_arms=not args.policy)
    if args.json:
        print(format_evaluation_json(evaluation))
        return
    comparisons = evaluation.comparisons
    if len(evaluation.corpus.group_by_source()) > 1:
        comparisons = [*comparisons, evaluation.pool_sources()]
    tables = [
        format_summaries(comparison.title, comparison.summaries, allows_partial=True)
        for comparison in comparisons
    ]
    print("\n\n".join(tables))
