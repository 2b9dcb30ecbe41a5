"""`fastpyr demo`."""

from typing import Any

import click

from fastpyr.cli import options
lazy from fastpyr.flows.demo import demo


@click.command("demo")
@click.option(
    "-o",
    "--output",
    default="fastpyr-demo",
    show_default=True,
    metavar="DIR",
    type=click.Path(),
    help="The directory to write.",
)
@options.cluster_options
@options.json_option
def run_demo(as_json: bool, **arguments: Any) -> None:
    """Draw labeled scenes, then cache, train, mine, detect and evaluate."""
    options.print_result(demo(**arguments), as_json)
