"""`fastpyr extract`."""

from typing import Any

import click

import fastpyr
from fastpyr.cli import options


@click.command()
@click.argument("result", type=click.Path(readable=False))
@options.output_option("The directory or URL for the files and their index.", "DIR")
@click.option("--crops", is_flag=True, help="Write a JPEG of each box.")
@click.option("--images", is_flag=True, help="Copy each image that has a box.")
@click.option("--draw", is_flag=True, help="Write images and videos with the boxes drawn.")
@click.option(
    "--top", type=options.COUNT, metavar="N", help="Take the N images with the best boxes."
)
@click.option("--threshold", type=float, metavar="T", help="Take boxes that score above this.")
@click.option(
    "--label", multiple=True, metavar="NAME", help="Take boxes of this class. May be repeated."
)
@options.run_options
@options.json_option
def extract(as_json: bool, **arguments: Any) -> None:
    """Write crops, matching images, or copies with the boxes drawn.

    RESULT is an output of `detect` or `mine`, or a Parquet file of detections. Give one of
    --crops, --images and --draw. A rerun writes only what is new, changed or lost.
    """
    options.print_result(fastpyr.extract(**arguments), as_json)
