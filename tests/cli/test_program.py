import json
import logging
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from fastpyr.cli.config import config_option
from fastpyr.cli.main import program
from fastpyr.errors import InputError
from fastpyr.flows.engine import progress
from tests.helpers.sources import draw_people, read_result_table, write_directory

SINGLE_VALUED_OPTIONS = [
    (name, option)
    for name, command in program.commands.items()
    for option in command.params
    if isinstance(option, click.Option) and not option.multiple and not option.is_flag
]


def run_program(*arguments, **options):
    return CliRunner().invoke(program, list(map(str, arguments)), prog_name="fastpyr", **options)


@pytest.fixture
def detect_arguments(tmp_path):
    directory = write_directory(tmp_path / "in", draw_people(3))
    return "detect", directory, "--model", "pedestrian-fast", "-o", tmp_path / "out"


@pytest.fixture
def add_command(monkeypatch):
    return lambda command: monkeypatch.setitem(program.commands, "toy", config_option(command))


def get_loaded_modules(*arguments):
    script = (
        "import sys, fastpyr.cli.main as m; m.program(standalone_mode=False); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    return set(output.split())


def test_help_and_small_jobs_import_no_heavy_library(detect_arguments):
    assert not get_loaded_modules("--help") & {"numpy", "numba", "dask", "pyarrow"}
    unneeded = {"dask", "distributed", "pandas", "xarray", "matplotlib", "av", "pillow_heif"}
    assert not get_loaded_modules(*detect_arguments) & unneeded


def test_exit_statuses(detect_arguments, tmp_path):
    result = run_program(*detect_arguments, "--json")
    assert (result.exit_code, json.loads(result.stdout)["images"]) == (0, 3)
    (tmp_path / "in/bad.jpg").write_text("no image")
    result = run_program(*detect_arguments)
    assert result.exit_code == 1
    assert "'bad.jpg': not an image" in result.stdout
    result = run_program(*detect_arguments, "--exact")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "exact is False, not True" in result.stderr


@pytest.mark.parametrize(
    ("error", "exit_code"),
    [
        (InputError("cause"), 2),
        (OSError("cause"), 2),
        (click.ClickException("cause"), 2),
        (KeyError("cause"), 70),
        (EOFError("cause"), 70),
        (MemoryError("cause"), 70),
        (BaseException("cause"), 70),
        (KeyboardInterrupt(), 130),
        (BrokenPipeError(), 141),
    ],
    ids=repr,
)
def test_no_error_exits_with_1(add_command, error, exit_code):
    @click.command()
    def raise_error():
        raise error

    add_command(raise_error)
    result = run_program("toy")
    assert result.exit_code == exit_code
    assert ("Traceback" in result.stderr) == (exit_code == 70)
    assert str(error) in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        "--threshold high",
        "--threshold nan",
        "--workers 0",
        "--timeout nan",
        "--workers 2 --scheduler tcp://127.0.0.1:1",
        "--model absent.npz",
        "--scheduler pigeon://127.0.0.1",
        "nowhere://bucket/photos",
    ],
)
def test_bad_call_exits_with_2_and_writes_no_results(detect_arguments, options, tmp_path):
    assert run_program(*detect_arguments, *options.split()).exit_code == 2
    assert not (tmp_path / "out/images").exists()


def test_every_single_valued_option_rejects_two_values():
    assert len(SINGLE_VALUED_OPTIONS) > 50
    for name, option in SINGLE_VALUED_OPTIONS:
        flag = max(option.opts, key=len)
        repeated = option.opts[0], *["1"] * option.nargs, flag, *["2"] * option.nargs
        for positional_arguments in [], ["photos"]:
            result = run_program(name, *positional_arguments, *repeated)
            assert result.exit_code == 2
            assert f"{flag} takes one value; got " in result.stderr


@click.command()
@click.option("-r", "--rate", type=float)
@click.option("--voting/--no-voting", default=True)
@click.option("--no-scores", "scores", flag_value=False, default=True)
def echo_options(**options):
    click.echo(json.dumps(options))


def test_repeated_option_is_accepted_only_with_equal_values(monkeypatch):
    monkeypatch.setitem(program.commands, "toy", echo_options)
    result = run_program("toy", "-r", "2", "--rate=2.0", "--no-voting", "--no-voting")
    assert json.loads(result.stdout)["rate"] == 2
    assert run_program("toy", "--voting", "--no-voting").exit_code == 2


def test_negative_flags_in_config(add_command, tmp_path):
    add_command(echo_options)
    (tmp_path / "job.toml").write_text("no-voting = true\nno_scores = true")
    result = run_program("toy", "--config", tmp_path / "job.toml")
    assert json.loads(result.stdout) == {"rate": None, "voting": False, "scores": False}


def test_command_line_overrides_config(detect_arguments, tmp_path):
    _, directory, _, model, _, output = detect_arguments
    lines = f"source = '{directory}'", f"model = ['{model}']", f"output = '{output}'"
    options = "min_height = 100", "threshold = 1e6", "overwrite = true"
    config = tmp_path / "job.toml"
    config.write_text("\r\n".join([*lines, *options]), "utf-8-sig")
    assert run_program("detect", "--config", config).exit_code == 0
    assert len(read_result_table(output)) == 0
    assert run_program("detect", "--config", config, "--threshold", "none").exit_code == 0
    assert len(read_result_table(output)) > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("treshold = 1", "sets 'treshold'; detect has only"),
        ("workers = 1.5", "not a valid integer"),
        ("workers = [1, 2]", "takes one value"),
        ("min_height = 50\nmin-height = 60", "sets min-height twice"),
        ("workers: 2", "not valid TOML"),
        pytest.param("workers = " + "[" * 5000, "TOML|nested", id="nested"),
    ],
)
def test_config_error_names_cause(detect_arguments, text, message, tmp_path):
    (tmp_path / "job.toml").write_text(text)
    result = run_program(*detect_arguments, "--config", tmp_path / "job.toml")
    assert result.exit_code == 2
    assert any(phrase in result.stderr for phrase in message.split("|"))


def test_shell_completion():
    environment = {"COMP_WORDS": "fastpyr detect --thr", "COMP_CWORD": "2"}
    result = run_program(env=environment | {"_FASTPYR_COMPLETE": "bash_complete"})
    assert result.stdout == "plain,--threshold\n"


def test_progress_without_terminal_is_plain_lines(detect_arguments, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0)
    with caplog.at_level(logging.INFO, "fastpyr"):
        result = run_program(*detect_arguments, "--shard-size", 1)
    assert "\r" not in result.stderr
    assert caplog.messages[-1].startswith("detect: 3 of 3 images, 0 failed")
