"""The `evaluate` command."""

from typing import Any

import click

from fastpyr.cli.options import (
    POSITIVE,
    json_option,
    label_option,
    labels_option,
    min_probability_option,
    print_result,
)
lazy from fastpyr.flows.evaluation.evaluate import evaluate as evaluate_detections

NONNEGATIVE = click.FloatRange(min=0)


def _parse_aspect(text: str) -> float | str:
    return "none" if text.lower() == "none" else float(text)


@click.command()
@click.argument("result", nargs=-1, required=True, type=click.Path())
@labels_option()
@label_option
@click.option(
    "--metric",
    type=click.Choice(["miss-rate", "ap"]),
    help="Log-average miss rate, or average precision.  [default: miss-rate]",
)
@click.option(
    "--ap",
    type=click.Choice(["11-point", "all-point", "coco"]),
    help="Which average precision comes first; implies --metric ap.  [default: 11-point]",
)
@click.option(
    "--aspect",
    type=_parse_aspect,
    metavar="A|none",
    help="For miss rate, reshape labels to this width over height.  [default: the model's]",
)
@min_probability_option
@click.option("--min-height", type=POSITIVE, metavar="PX", help="Ignore smaller objects.")
@click.option("--max-height", type=POSITIVE, metavar="PX", help="Ignore larger objects.")
@click.option(
    "--min-visibility",
    type=click.FloatRange(0, 1),
    metavar="FRACTION",
    help="Ignore objects with a smaller visible fraction.",
)
@click.option(
    "--margin", type=NONNEGATIVE, metavar="PX", help="Ignore objects nearer to the image's edge."
)
@click.option(
    "--bootstrap",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Give a 95% interval, from N resamplings of the images.",
)
@click.option(
    "--fppi",
    type=NONNEGATIVE,
    metavar="RATE",
    help="Give the threshold for this many false positives per image.",
)
@click.option(
    "--images",
    type=click.Path(),
    metavar="SOURCE",
    help="For a CSV: all the images that the detector processed.",
)
@click.option("--plot", type=click.Path(), metavar="FILE", help="Draw the curves: PNG, SVG or PDF.")
@click.option("--overwrite", is_flag=True, help="Replace a FILE that is not an earlier plot.")
@json_option
def evaluate(result: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score detections against labels.

    Each RESULT is an output of `detect`, or a CSV or Parquet file with image, x, y, width, height
    and score.
    """
    print_result(evaluate_detections(result if len(result) > 1 else result[0], **options), as_json)
