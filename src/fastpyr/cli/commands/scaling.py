"""`fastpyr scaling`."""

from typing import Any

import click

from fastpyr.cli import options
lazy from fastpyr.flows.studies.scaling.results import ScalingReport
lazy from fastpyr.flows.studies.scaling.study import PAPER_CHANNELS
lazy from fastpyr.flows.studies.scaling.study import scaling as run_scaling


@click.command()
@options.source_argument
@click.option(
    "-o", "--output", type=click.Path(), metavar="DIR", help="Write the report, data and plots."
)
@click.option(
    "--channels",
    multiple=True,
    metavar="NAME",
    help="A channel type. May be repeated.  [default: the paper's six]",
)
@click.option("--cell", type=options.COUNT, metavar="PX", help="[default: the type's default]")
@click.option("--octaves", type=int, default=3, show_default=True, help="Octaves to fit over.")
@click.option(
    "--window", type=options.parse_size, metavar="WxH", help="Measure random crops of this size."
)
@click.option(
    "--windows", type=options.COUNT, default=4, show_default=True, help="Crops per image."
)
@click.option(
    "--images", type=options.COUNT, default=2000, show_default=True, help="The sample size."
)
@click.option(
    "--min-gradient",
    type=float,
    metavar="G",
    help="Leave out flatter samples.  [default: 0.01 for windows, 0.002 for whole images]",
)
@click.option("--seed", type=int, default=0, help="Decides which images and crops are drawn.")
@options.every_option
@options.cluster_options
@options.json_option
def scaling(as_json: bool, channels: tuple[str, ...], **arguments: Any) -> None:
    """Check the power law on your images, and measure its lambdas.

    Give the output directory, or the JSON, to `cache` or `train` as --lambdas.
    """

    options.print_result(
        ScalingReport(run_scaling(channels=channels or PAPER_CHANNELS, **arguments)), as_json
    )
