"""`fastpyr context-study`."""

from typing import Any

import click

from fastpyr.cli import options
from fastpyr.cli.options import label_option, labels_option
lazy from fastpyr.flows.studies.context.study import context_study as run_context_study


@click.command("context-study")
@options.source_argument
@labels_option()
@label_option
@options.output_option("The directory or URL for the figures and the numbers.")
@click.option(
    "--max-objects",
    type=int,
    default=2000,
    show_default=True,
    metavar="N",
    help="Study a random sample of at most this many objects.",
)
@click.option(
    "--sequence-pattern",
    metavar="REGEX",
    help="Keep images whose names have the same match, such as a camera's, on one side of each "
    "split. By default, the frames of a video stay together.",
)
@click.option(
    "--seed", type=int, default=0, metavar="N", help="For negatives, splits and learning."
)
@options.cluster_options
@click.option("--overwrite", is_flag=True, help="Replace another study in the output.")
@options.json_option
def context_study(as_json: bool, **arguments: Any) -> None:
    """Find how much context helps to recognize an object.

    It measures equal error rate against field of view, for HoG and HMAX with gentleBoost and an
    SVM, and then for features that see several fields of view at once.
    """

    options.print_result(run_context_study(**arguments), as_json)
