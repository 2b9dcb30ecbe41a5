"""The `fastpyr` program: collects its commands, and maps errors to exit statuses."""

import atexit
import copy
import gc
import io
import logging
import pkgutil
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from fastpyr.cli import commands
from fastpyr.cli.channels import import_option
from fastpyr.cli.config import config_option
from fastpyr.errors import InputError

# Imports and plans allocate millions of objects; cycle collection is a fifth of a short run.
GC_THRESHOLD = 100_000
# Status 1 means only that a job finished with failed images.
EXIT_BAD_INPUT = 2
EXIT_INTERNAL_ERROR = 70  # EX_SOFTWARE
EXIT_SIGNAL_BASE = 128
EXIT_BROKEN_PIPE = EXIT_SIGNAL_BASE + 13  # SIGPIPE, which Windows does not define


class BadInputError(click.ClickException):
    exit_code = EXIT_BAD_INPUT


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Give each error its exit status, where Python and click would give 1."""
    try:
        yield
    except click.exceptions.Exit, click.UsageError, SystemExit:
        raise
    except BrokenPipeError:  # as in `fastpyr info | head`
        sys.stdout = io.StringIO()  # or the flush at exit would fail again
        raise click.exceptions.Exit(EXIT_BROKEN_PIPE) from None
    except (InputError, OSError, click.ClickException) as error:
        raise BadInputError(str(error)) from error
    except KeyboardInterrupt, click.Abort:
        click.echo("\nStopped. To resume a job, run it again without --overwrite.", err=True)
        raise click.exceptions.Exit(EXIT_SIGNAL_BASE + signal.SIGINT) from None
    except BaseException:
        traceback.print_exc()
        raise click.exceptions.Exit(EXIT_INTERNAL_ERROR) from None


def _reject_repeated_options(
    ctx: click.Context, command: click.Command, arguments: Sequence[str]
) -> None:
    """Refuse conflicting values of a single-valued option, of which click would keep the last."""
    parameters = [copy.copy(parameter) for parameter in command.get_params(ctx)]
    single_options = [
        option
        for option in parameters
        if isinstance(option, click.Option) and not option.multiple and not option.count
    ]
    for option in single_options:
        option.multiple = True
    probe = click.Command(command.name, params=parameters, add_help_option=False)
    # The group's own context would stop parsing at the first positional argument.
    parser = probe.make_parser(click.Context(probe, parent=ctx))
    try:
        values_by_name, _, _ = parser.parse_args(list(arguments))
    except click.UsageError:
        return  # the command's own parser reports it
    for option in single_options:
        values = values_by_name.get(str(option.name))
        if not isinstance(values, list) or len(set(values)) < 2:
            continue
        if not _are_equal_values(ctx, option, values):
            spellings = " / ".join([max(option.opts, key=len), *option.secondary_opts])
            listed = " and ".join(map(repr, dict.fromkeys(values)))
            raise BadInputError(f"{spellings} takes one value; got {listed}")


def _are_equal_values(ctx: click.Context, option: click.Option, values: list[Any]) -> bool:
    """Return whether different spellings, such as 2 and 2.0, give one valid value."""
    try:
        first, *others = option.type_cast_value(ctx, values)
    except click.BadParameter:
        return False
    return all(other == first for other in others)


class Program(click.Group):
    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _translate_errors():
            return super().make_context(*arguments, **options)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            _reject_repeated_options(ctx, command, arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        with _translate_errors():
            return super().invoke(ctx)


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fastpyr")
@import_option
def program() -> None:
    """Find objects in very large image collections, on CPUs.

    Exit status: 0 all done; 1 finished, but some images failed; 2 bad call or input; 70 a bug.
    """


def _add_commands() -> None:
    # In a function, because reading a global would resolve a command module's lazy imports.
    for module_info in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{module_info.name}")
        for value in vars(module).values():
            if isinstance(value, click.Command):
                program.add_command(config_option(value))


_add_commands()


def main() -> None:
    logger = logging.getLogger("fastpyr")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names need not be valid in its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # A batch system's SIGTERM stops a job as cleanly as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    # On Windows, click would expand patterns, which changes the names of their images.
    program(prog_name="fastpyr", windows_expand_args=False)
