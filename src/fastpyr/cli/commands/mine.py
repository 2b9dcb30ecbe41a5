"""`fastpyr mine`."""

from typing import Any

import click

import fastpyr
from fastpyr.cli import options


@click.command()
@options.source_argument
@options.output_option("The directory or URL for the negatives.", "NEGATIVES.zarr")
@click.option(
    "--top",
    type=options.COUNT,
    required=True,
    metavar="K",
    help="Negatives to keep, of each class.",
)
@options.model_option(fallback="pedestrian")
@click.option(
    "--labels",
    multiple=True,
    type=click.Path(),
    metavar="L",
    help="Objects to stay away from: labels, an output of `detect` or a review. May be repeated.",
)
@click.option(
    "--label",
    metavar="NAME",
    help="The class in the labels; for a model of several classes, the only one to mine.",
)
@click.option(
    "--per-image",
    type=options.COUNT,
    default=25,
    show_default=True,
    metavar="N",
    help="The maximum number of negatives from one image.",
)
@click.option(
    "--overlap",
    type=float,
    help="With --labels, the limit on a negative's IoU with objects and on its fraction in ignore "
    "regions.  [default: 0.1]",
)
@options.calibration_option
@options.exact_option
@options.height_options
@options.job_options
@options.json_option
def mine(as_json: bool, **arguments: Any) -> None:
    """Keep the hardest negatives of a whole collection, for training.

    They are the model's highest-scoring windows, away from any labelled object.
    """
    options.print_result(fastpyr.mine(**arguments), as_json)
