"""`fastpyr detect`."""

from typing import Any

import click

import fastpyr
from fastpyr.cli import options


@click.command()
@options.source_argument
@options.output_option("The directory or URL for the results.")
@options.model_option(multiple=True)
@options.detector_options
@options.min_probability_option
@click.option(
    "--region", type=click.Path(), metavar="MASK.png", help="Detect only where this image is white."
)
@click.option("--start", type=float, metavar="SECONDS", help="Skip earlier video frames.")
@click.option("--end", type=float, metavar="SECONDS", help="Skip video frames from this time on.")
@click.option(
    "--cache", type=click.Path(), metavar="STORE", help="Keep pyramids in this store; reuse them."
)
@options.job_options
@options.json_option
def detect(as_json: bool, **arguments: Any) -> None:
    """Find objects in images, and write their boxes as Parquet.

    A SOURCE is a directory, an image, a pattern, a tar or zip file, a video, a manifest, a
    Parquet file of images or a pyramid store, at a path or a URL. A rerun processes only new and
    changed images.
    """
    options.print_result(fastpyr.detect(**arguments), as_json)
