"""Options that select channel types and import user-defined ones."""

from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import click

from fastpyr.core.channels.registry import CHANNEL_TYPES

channels_option = click.option(
    "--channels",
    metavar="NAME",
    help=f"A channel type, or several joined by +: {', '.join(CHANNEL_TYPES)}.",
)
lambdas_option = click.option(
    "--lambdas",
    metavar="X,Y,...|FILE",
    help="The power-law exponent of each channel group: numbers, or the output of `scaling`.",
)


def _import_files(
    _context: click.Context, _option: click.Parameter, paths: tuple[Path, ...]
) -> None:
    for path in paths:
        # The module is not in sys.modules, so cloudpickle sends its functions by value.
        module = ModuleType(f"<{path.name}>")
        module.__file__ = str(path)
        try:
            SourceFileLoader(module.__name__, str(path)).exec_module(module)
        except Exception as error:
            raise click.BadParameter(f"{path}: {type(error).__name__}: {error}") from error


import_option = click.option(
    "--import",
    "imports",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.py",
    expose_value=False,
    callback=_import_files,
    help="Run this Python file first, to define channel types with fastpyr.channel.",
)
