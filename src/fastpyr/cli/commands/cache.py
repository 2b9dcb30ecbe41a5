"""`fastpyr cache`."""

from typing import Any

import click

import fastpyr
from fastpyr.cli import options
from fastpyr.cli.channels import channels_option, lambdas_option


@click.command()
@options.source_argument
@options.output_option("The directory or URL for the store.", "STORE.zarr")
@options.model_option(multiple=True)
@options.exact_option
@click.option(
    "--octaves-only", is_flag=True, help="Keep only computed levels; readers derive the rest."
)
@options.height_options
@channels_option
@lambdas_option
@options.job_options
@options.json_option
def cache(as_json: bool, **arguments: Any) -> None:
    """Keep the images' feature pyramids in a Zarr store.

    The store holds every level that the models read, and is a SOURCE for other jobs. The same
    command again adds only what is missing or has changed.
    """
    options.print_result(fastpyr.cache(**arguments), as_json)
