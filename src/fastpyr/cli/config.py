"""`--config FILE`: a command's options in TOML."""

import tomllib
from pathlib import Path
from typing import Any

import click

MAX_FILE_BYTES = 16 << 20


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise click.BadParameter(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise click.BadParameter(f"{path} is not UTF-8 text, as TOML must be") from error
    except tomllib.TOMLDecodeError as error:
        raise click.BadParameter(f"{path} is not valid TOML: {error}") from error
    except RecursionError as error:
        raise click.BadParameter(f"{path} is nested too deeply") from error


def _format_value(key: str, value: Any, parameter: click.Parameter) -> str | list[str]:
    """Return the value as text, so that it passes the same checks as on the command line."""
    values = value if isinstance(value, list) else [value]
    if any(isinstance(element, dict | list) for element in values):
        raise click.BadParameter(f"{key} takes no table or nested list; got {value!r}")
    if parameter.multiple or parameter.nargs != 1:
        return [str(element) for element in values]
    if len(values) != 1:
        raise click.BadParameter(f"{key} takes one value; got {value!r}")
    if _is_negative_flag(key, parameter):
        return str(not click.BOOL.convert(str(values[0]), parameter, None))
    return str(values[0])


def _is_negative_flag(key: str, parameter: click.Parameter) -> bool:
    """Return whether the flag spelled `key` sets its parameter to False."""
    if not isinstance(parameter, click.Option) or not parameter.is_flag:
        return False
    is_secondary = _normalize_key(key) in map(_normalize_key, parameter.secondary_opts)
    return is_secondary or (parameter.flag_value is False and not parameter.secondary_opts)


def _normalize_key(spelling: str) -> str:
    return spelling.lstrip("-").replace("_", "-")


def _set_defaults(ctx: click.Context, option: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    parameters = {
        _normalize_key(spelling): parameter
        for parameter in ctx.command.params
        for spelling in (*parameter.opts, *parameter.secondary_opts)
        if parameter is not option
    }
    defaults: dict[str, str | list[str]] = {}
    for key, value in _read_toml(path).items():
        parameter = parameters.get(_normalize_key(key))
        if parameter is None:
            known_keys = ", ".join(name for name in parameters if len(name) > 1)
            raise click.BadParameter(f"{path} sets {key!r}; {ctx.info_name} has only {known_keys}")
        text = _format_value(key, value, parameter)
        previous_text = defaults.setdefault(str(parameter.name), text)
        if previous_text != text:
            raise click.BadParameter(f"{path} sets {key} twice: {previous_text!r} and {text!r}")
    ctx.default_map = defaults


config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    is_eager=True,
    expose_value=False,
    callback=_set_defaults,
    help="Take options from a TOML file. The command line overrides it.",
)
