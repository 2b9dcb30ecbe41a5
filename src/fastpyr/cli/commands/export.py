"""The `export` command."""

from typing import Any

import click

from fastpyr.cli.options import json_option, print_result
lazy from fastpyr.flows.exports.export import export as write_export


@click.command()
@click.argument("source", type=click.Path(), metavar="OUT")
@click.argument("output", type=click.Path(), metavar="FILE")
@click.option(
    "--format",
    type=click.Choice(["coco", "csv", "mot", "yolo", "voc", "mat"]),
    help="YOLO and VOC write a directory.  [default: by FILE's name: .json, .csv, .txt, .mat]",
)
@click.option(
    "--labels", type=click.Path(), metavar="L", help="The COCO labels whose ids the results take."
)
@click.option("--label", metavar="NAME", help="Export only this class.")
@click.option("--threshold", type=float, metavar="T", help="Export only scores above this.")
@click.option(
    "--scores/--no-scores",
    default=True,
    help="Omit the scores to get labels that training tools load.",
)
@click.option(
    "--copy-images/--no-copy-images",
    default=True,
    help="Whether a YOLO data set without scores gets copies of the images.",
)
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@json_option
def export(as_json: bool, **options: Any) -> None:
    """Write detections, or a model, in another tool's format.

    OUT is an output of `detect` or a Parquet file of detections; or an ACF model, if FILE is a
    .mat for the MATLAB toolbox.
    """
    print_result(write_export(**options), as_json)
