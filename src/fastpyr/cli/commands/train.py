"""`fastpyr train`."""

import json
from typing import Any

import click

from fastpyr.cli import options
from fastpyr.cli.channels import channels_option, lambdas_option
from fastpyr.flows.training.registry import (
    DEFAULT_KIND,
    DEFAULT_PRESET,
    DETECTOR_TRAINERS,
    RESCORER_TRAINERS,
)
lazy from fastpyr.flows.training.train import train
lazy from fastpyr.flows.training.validation import format_validation_table
lazy from fastpyr.storage.models.files import describe_model

# Their default is None, so that `sweep` can tell whether the user set them.
kind_option = click.option(
    "--kind",
    type=click.Choice(list(DETECTOR_TRAINERS)),
    help=f"The kind of detector.  [default: {DEFAULT_KIND}]",
)
preset_option = click.option(
    "--preset",
    type=click.Choice(list(RESCORER_TRAINERS)),
    help=f"The named set of defaults.  [default: {DEFAULT_PRESET}]",
)


def _define_count_option(name: str, help: str, minimum: int = 1) -> options.Decorator:
    return click.option(name, type=click.IntRange(min=minimum), metavar="N", help=help)


def _define_float_option(name: str, metavar: str, help: str) -> options.Decorator:
    return click.option(name, type=float, metavar=metavar, help=help)


def _define_size_option(name: str, help: str) -> options.Decorator:
    return click.option(name, type=options.parse_size, metavar="WxH", help=help)


def _define_flag(name: str, help: str) -> options.Decorator:
    return click.option(name, is_flag=True, default=None, help=help)


@click.command("train")
@options.source_argument
@click.option(
    "--labels",
    multiple=True,
    type=click.Path(),
    metavar="L",
    help="Labels, an output of detect, or a review. Repeat it to join several.",
)
@options.output_option("The model file to write.", "MODEL")
@click.option(
    "--label",
    multiple=True,
    metavar="NAME",
    help="A class to train. May be repeated.  [default: all]",
)
@click.option(
    "--negatives",
    multiple=True,
    type=click.Path(),
    metavar="SOURCE",
    help="Images without the object, a store, or a mined set. May be repeated.",
)
@click.option(
    "--init", metavar="MODEL", help="Adapt this model. Without --labels, the images are background."
)
@kind_option
@preset_option
@_define_count_option("--seed", "The random seed.  [default: 0]", minimum=0)
@_define_float_option(
    "--held-out", "FRACTION", "The images that form the validation set.  [default: 0.1]"
)
@_define_float_option(
    "--false-per-image", "RATE", "False positives at the model's threshold.  [default: best F1]"
)
@_define_flag(
    "--complete-labels/--incomplete-labels", "Whether to skip the search for unlabeled objects."
)
@_define_size_option("--object-size", "The smallest object, in pixels.")
@_define_size_option("--window", "The object with its context, in pixels.")
@_define_float_option(
    "--overhang", "FRACTION", "How far objects may leave the image; 0.2 suits people."
)
@_define_flag("--half-resolution/--full-resolution", "Compute channels at half the image size.")
@channels_option
@lambdas_option
@_define_flag("--exact", "Approximate no pyramid level.")
@_define_flag("--decorrelate", "Train LDCF; best with --cell 2.")
@_define_count_option("--cell", "A cell's side, in pixels.")
@_define_count_option("--per-octave", "Pyramid levels per octave.")
@_define_count_option("--approximated", "Levels between two computed ones.", minimum=0)
@click.option(
    "--across-scale", type=click.Choice(["pyramid", "detector"]), help="What ICF rescales."
)
@_define_count_option("--trees", "Trees of the last round.")
@_define_count_option("--depth", "Depth of each tree.")
@click.option(
    "--loss", type=click.Choice(["discrete", "real", "gentle"]), help="The variant of AdaBoost."
)
@_define_float_option("--feature-share", "FRACTION", "The features that each node searches.")
@_define_float_option("--shrinkage", "FACTOR", "Multiply every leaf value by this.")
@_define_count_option("--second-trees", "Trees of the second stage; 0 for none.", minimum=0)
@_define_float_option("--curve-end", "RATE", "False positives per image that the cascade keeps.")
@_define_float_option("--cascade-recall", "FRACTION", "Validation recall that the cascade keeps.")
@_define_float_option("--early-rejection", "FRACTION", "Detections that early trees may reject.")
@_define_float_option("--nms-threshold", "FRACTION", "The overlap that suppresses a box.")
@_define_flag("--mirror-trees/--no-mirror-trees", "Add mirrored copies of the trees.")
@_define_count_option("--aspects", "DPM: root shapes, each with its mirror image.")
@_define_count_option("--parts", "DPM: parts per root.", minimum=0)
@_define_float_option("--cost", "C", "DPM: the SVM's C.")
@click.option("--backbone", metavar="NAME", help="Neural: the pretrained timm MobileNet.")
@click.option(
    "--backbone-weights",
    type=click.Path(),
    metavar="FILE",
    help="Neural: its weights, in place of the Hugging Face hub.",
)
@_define_count_option("--backbone-blocks", "Neural: blocks of the backbone to keep.")
@_define_size_option("--crop-size", "Neural: the network's input, in pixels.")
@_define_count_option("--candidates", "Neural: first-stage candidates per 640x480 image.")
@_define_count_option("--network-pool", "Neural: maximum crops to learn from.")
@_define_count_option("--network-steps", "Neural: optimizer steps.")
@_define_count_option("--network-batch", "Neural: crops per step.")
@_define_count_option("--rounds", "Rounds of mining and learning.")
@_define_count_option("--new-negatives", "Negatives to mine per round.")
@_define_count_option("--pool", "Negatives to learn from per round.")
@_define_count_option("--per-image", "Maximum negatives from one image per round.")
@_define_count_option(
    "--misplaced", "Labeled images per round to search for windows of the wrong scale.", minimum=0
)
@_define_count_option("--jitter", "Augmented copies of each positive.", minimum=0)
@_define_flag("--voting/--no-voting", "Average each box with the boxes that it suppresses.")
@_define_flag("--mirror/--no-mirror", "Learn from horizontally flipped positives too.")
@options.every_option
@options.cluster_options
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an existing model, and the checkpoint of a different training.",
)
@options.json_option
def run_train(as_json: bool, **arguments: Any) -> None:
    """Train a detector for the classes of labeled objects.

    Options that are not set come from the preset, and sizes from the labels. A killed training
    resumes after its last finished round.
    """
    model = train(**{name: value for name, value in arguments.items() if value is not None})
    if as_json:
        click.echo(json.dumps(describe_model(model), indent=2))
        return
    if table := format_validation_table(model):
        click.echo(table)
    click.echo(f"Saved {model!r}")
