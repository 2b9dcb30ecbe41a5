"""Options that several commands share, named like the parameters of the Python functions."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import click

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
COUNT = click.IntRange(min=1)
POSITIVE = click.FloatRange(min=0, min_open=True)


def combine_options(*decorators: Decorator) -> Decorator:
    """Combine decorators, so that their options are listed in the given order."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def parse_size(text: str) -> tuple[int, int]:
    """Parse `64x128`, which has the width first, as (height, width)."""
    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal()):
        raise ValueError(f"{text!r} is not WIDTHxHEIGHT, such as 64x128")
    return int(height), int(width)


def _parse_threshold(text: str) -> float | str:
    return "none" if text.lower() == "none" else float(text)


source_argument = click.argument("source", nargs=-1, required=True, type=click.Path(readable=False))


def output_option(help: str, metavar: str = "OUT") -> Decorator:
    return click.option(
        "-o", "--output", required=True, type=click.Path(), metavar=metavar, help=help
    )


def labels_option(*, required: bool = True, help: str = "") -> Decorator:
    return click.option(
        "--labels",
        required=required,
        type=click.Path(),
        metavar="L",
        help=help or "A file, directory or URL of labels: COCO, VOC, YOLO, CSV and others.",
    )


label_option = click.option(
    "--label", metavar="NAME", help="The class in the labels, if they hold several."
)


def model_option(*, multiple: bool = False, fallback: str = "pedestrian-v2") -> Decorator:
    description = "A bundled name, a model file or a reference .mat."
    default = f"[default: that of an existing output or store, else {fallback}]"
    return click.option(
        "--model",
        multiple=multiple,
        callback=lambda _context, _parameter, value: None if value == () else value,
        type=click.Path(),
        metavar="M",
        help=f"{description}{' May be repeated.' if multiple else ''}  {default}",
    )


threshold_option = click.option(
    "--threshold",
    type=_parse_threshold,
    metavar="T|none",
    help="Keep boxes that score above this.  [default: the model's own]",
)
min_probability_option = click.option(
    "--min-probability",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="P",
    help="Keep boxes with at least this probability of being correct.",
)
calibration_option = click.option(
    "--calibration",
    type=float,
    default=0.0,
    metavar="C",
    help="Add this to every leaf value: a higher one finds more, and takes longer.",
)
exact_option = click.option(
    "--exact", is_flag=True, help="Compute every pyramid level; approximate none."
)
height_options = combine_options(
    click.option("--min-height", type=POSITIVE, metavar="PX", help="The smallest object to find."),
    click.option("--max-height", type=POSITIVE, metavar="PX", help="The largest object to find."),
)
detector_options = combine_options(
    threshold_option, calibration_option, exact_option, height_options
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")

every_option = click.option(
    "--every", type=COUNT, default=1, metavar="N", help="Take every Nth video frame."
)
cluster_options = combine_options(
    click.option(
        "--workers", type=COUNT, metavar="N", help="Worker processes.  [default: all cores]"
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler."),
    click.option(
        "--cluster",
        type=click.Path(exists=True, dir_okay=False),
        metavar="FILE",
        help="Start the SLURM, Kubernetes or other cluster that this file describes.",
    ),
)
run_options = combine_options(
    cluster_options,
    click.option("--overwrite", is_flag=True, help="Delete an earlier output; do not resume it."),
    click.option(
        "--prune",
        is_flag=True,
        help="Remove the results of images that the sources no longer have.",
    ),
    click.option("--dry-run", is_flag=True, help="Estimate the job from a sample; write nothing."),
    click.option(
        "--shard-size", type=COUNT, metavar="N", help="Images per task.  [default: sized by time]"
    ),
    click.option(
        "--timeout",
        type=POSITIVE,
        default=600.0,
        show_default=True,
        metavar="SECONDS",
        help="Fail an image that hangs its worker for this long.",
    ),
)
job_options = combine_options(every_option, run_options)


class CommandResult(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


def print_result(result: CommandResult, as_json: bool) -> None:
    """Print a command's result. If it counts failed images, exit with status 1."""
    summary = result.to_dict()
    click.echo(json.dumps(summary, indent=2) if as_json else str(result))
    if summary.get("failed"):
        raise click.exceptions.Exit(1)
