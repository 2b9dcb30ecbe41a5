"""`fastpyr sweep`."""

from typing import Any

import click

from fastpyr.cli import options
from fastpyr.cli.commands import train
from fastpyr.cli.options import label_option, labels_option
lazy from fastpyr.flows.studies.sweep.study import sweep


def _parse_assignments(assignments: tuple[str, ...]) -> dict[str, str]:
    """Return the text of each NAME=VALUE by the name's Python spelling."""
    texts = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        name = name.strip().lstrip("-").replace("-", "_")
        if not separator or name in texts:
            raise click.BadParameter(f"set each option once, as NAME=VALUE; got {assignment!r}")
        texts[name] = text
    return texts


def _parse_value(name: str, text: str) -> Any:
    """Convert `text` as the option `name` of `train` does."""
    types: dict[Any, Any] = {option.name: option.type for option in train.run_train.params}
    types["lambda"] = click.FLOAT
    types |= dict.fromkeys(["root_rounds", "final_rounds", "batch"], click.INT)  # Python only
    return types.get(name, click.STRING).convert(text.strip(), None, None)


def _parse_varied_options(
    _ctx: click.Context, _option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, list[Any]]:
    return {
        name: [_parse_value(name, item) for item in text.split(",")]
        for name, text in _parse_assignments(assignments).items()
    }


def _parse_fixed_options(
    _ctx: click.Context, _option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, Any]:
    texts = _parse_assignments(assignments)
    return {name: _parse_value(name, text) for name, text in texts.items()}


def _define_sources_option(name: str, help: str, required: bool = False) -> options.Decorator:
    return click.option(
        name, multiple=True, required=required, type=click.Path(), metavar="SOURCE", help=help
    )


@click.command("sweep")
@options.source_argument
@labels_option(required=True)
@label_option
@_define_sources_option("--negatives", "Images without the object. May be repeated.")
@_define_sources_option("--test", "The images to evaluate on. May be repeated.", required=True)
@click.option("--test-labels", required=True, type=click.Path(), metavar="L", help="Their labels.")
@options.output_option("The directory for models, detections, the table and the plot.", "DIR")
@click.option(
    "--vary",
    multiple=True,
    callback=_parse_varied_options,
    metavar="NAME=A,B,...",
    help="Values for an option of `train`, or for `lambda`. May be repeated.",
)
@click.option(
    "--set",
    "fixed",
    multiple=True,
    callback=_parse_fixed_options,
    metavar="NAME=VALUE",
    help="An option of `train` that stays fixed. May be repeated.",
)
@train.kind_option
@train.preset_option
@click.option("--seeds", type=options.COUNT, default=3, show_default=True, metavar="N")
@click.option("--separately", is_flag=True, help="Vary one option at a time, not all combined.")
@click.option("--retrain", is_flag=True, help="Train again even where only the pyramid differs.")
@click.option("--metric", type=click.Choice(["miss-rate", "ap"]), default="miss-rate")
@options.cluster_options
@options.json_option
def run_sweep(as_json: bool, fixed: dict[str, Any], **arguments: Any) -> None:
    """Train and evaluate over a grid of options and seeds.

    The same command again computes only what is missing, even with more values or seeds.
    """
    for name in sorted(fixed.keys() & arguments.keys()):
        if name not in ("kind", "preset") or arguments[name] is not None:
            raise click.BadParameter(f"{name} is an option of its own", param_hint="--set")
    options.print_result(sweep(**arguments | fixed), as_json)
