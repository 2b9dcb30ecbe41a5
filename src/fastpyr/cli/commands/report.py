"""The `report` command."""

from typing import Any

import click

from fastpyr.cli.options import json_option, label_option, labels_option, print_result
lazy from fastpyr.flows.reports.report import report as write_report


@click.command()
@click.argument("source", type=click.Path())
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False),
    metavar="PAGE.html",
    help="Where to write.  [default: SOURCE's name with .html, in the working directory]",
)
@labels_option(required=False, help="For a result: add curves, false positives and misses.")
@label_option
@click.option(
    "--images",
    type=click.Path(),
    metavar="SOURCE",
    help="For labels: their images.  [default: searched beside the labels]",
)
@click.option("--overwrite", is_flag=True, help="Replace a file that is not an earlier report.")
@json_option
def report(as_json: bool, **options: Any) -> None:
    """Make one HTML page about a result, a mined set, a model, a store or labels."""
    print_result(write_report(**options), as_json)
