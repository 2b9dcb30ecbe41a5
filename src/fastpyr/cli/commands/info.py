"""`fastpyr info`."""

import json

import click

from fastpyr.cli import options
lazy from fastpyr.flows.reports.info import info as describe_path


@click.command()
@click.argument("path", type=click.Path(readable=False))
@options.json_option
def info(path: str, as_json: bool) -> None:
    """Describe a pyramid store, a result, a mined set, a model or labels."""
    # Not `options.print_result`: a job's failed images must not change this command's exit status.
    description = describe_path(path)
    click.echo(json.dumps(description.to_dict(), indent=2) if as_json else str(description))
