"""The examples of the manual run as written. `make docs` checks its links."""

import doctest
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import chdir, suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from unittest import mock

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fastpyr
from fastpyr.cli.main import program
from fastpyr.core.channels.functions import user_channel_types
from fastpyr.core.channels.registry import CHANNEL_TYPES
from fastpyr.core.rescoring.registry import RESCORER_KINDS
from fastpyr.storage.sources.base import READERS_BY_SUFFIX
from fastpyr.storage.sources.formats import READERS
from tests.conftest import absent
from tests.helpers.doc_inputs import INPUT_WRITERS, write_docstring_inputs

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
TUTORIAL = "docs/tutorial.md"
BLOCK = re.compile(r"^```(sh|python|toml|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.\w+)\n")
COMMAND = re.compile(r"(?:^|`)fastpyr ([a-z][a-z-]+) ((?:.*\\\n)*[^`\n]*)", re.MULTILINE)
REGISTRIES = CHANNEL_TYPES, user_channel_types, RESCORER_KINDS, READERS, READERS_BY_SUFFIX
# These examples run trainings or studies at full size. Their own tests make smaller such calls.
SLOW_EXAMPLES = {"context_study", "demo", "sweep", "Sweep", "train"}


def read_docstring_example(name):
    examples = doctest.DocTestParser().get_examples(getattr(fastpyr, name).__doc__)
    return "".join(example.source for example in examples)


def save_files(page, directory):
    """Save each block of `page` that starts with a file name. Return the other blocks."""
    blocks = []
    for language, code in BLOCK.findall(PAGES[page]):
        if match := FILE_NAME.match(code):
            (directory / match[1]).write_text(code, encoding="utf-8")
        else:
            blocks.append((language, code))
    return blocks


def run_commands(code):
    """Run `fastpyr` commands and Python scripts in this process, to save a new one's imports."""
    for line in code.replace("\\\n", " ").splitlines():
        name, *arguments = shlex.split(line)
        if name == "python":
            runpy.run_path(*arguments)
        else:
            assert name == "fastpyr"
            assert not program.main(arguments, standalone_mode=False), line


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    save_files(TUTORIAL, directory)
    with chdir(directory):
        runpy.run_path("draw_samples.py")
    return directory


@pytest.fixture
def main_module(monkeypatch):
    """A fresh `__main__` for a page's Python blocks. What they register is removed afterward."""
    module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    for registry in REGISTRIES:
        mock.patch.dict(registry).start()
    yield module
    mock.patch.stopall()


def test_tutorial_runs_in_a_shell(tmp_path):
    script = "".join(
        code if language == "sh" else f"python -c {shlex.quote(code)}\n"
        for language, code in save_files(TUTORIAL, tmp_path)
    )
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (
        (tmp_path / "output.log").open("w") as log,
        subprocess.Popen(
            ["bash", "-ec", script.replace("8786", str(find_free_port()))],
            cwd=tmp_path,
            env=os.environ | {"PATH": search_path},
            stdout=log,
            stderr=log,
            process_group=0,
        ) as shell,
    ):
        try:
            shell.wait()
        finally:
            with suppress(ProcessLookupError):  # the cluster outlives a script that fails
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, (tmp_path / "output.log").read_text()
    bundled, trained, from_cluster = (
        fastpyr.evaluate(tmp_path / name, tmp_path / "test" / "labels.json", metric="ap").ap
        for name in ("bundled", "trained", "from-cluster")
    )
    assert trained > max(bundled, 0.9)
    assert from_cluster > 0.8


@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if page != TUTORIAL and BLOCK.search(text)]
)
def test_examples_run(page, sample_directory, main_module, tmp_path, monkeypatch):
    if "import torch" in PAGES[page] and find_spec("torch") is None:
        absent("the page's example needs PyTorch")
    directory = shutil.copytree(sample_directory, tmp_path / "work")
    monkeypatch.chdir(directory)
    if page in INPUT_WRITERS:
        INPUT_WRITERS[page](directory)
    for language, code in save_files(page, directory):
        if language == "sh":
            run_commands(code)
        else:
            exec(compile(code, page, "exec"), vars(main_module))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in fastpyr.__all__
        if name not in SLOW_EXAMPLES and read_docstring_example(name)
    ],
)
def test_docstring_example_runs(name, sample_directory, main_module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = read_docstring_example(name)
    write_docstring_inputs(code, sample_directory)
    modules = {"fastpyr": fastpyr, "np": np, "pandas": pd, "xarray": xr, "dask": dask}
    exec(code, modules | {"client": None, "image": fastpyr.read_image("photo.jpg")})


def test_commands_and_their_options_exist():
    for page, text in PAGES.items():
        for name, arguments in COMMAND.findall(text):
            if command := program.commands.get(name):
                flags = {"--help"}
                for option in command.params:
                    flags.update(option.opts, option.secondary_opts)
                assert set(re.findall(r"(?<!\S)--[a-z-]+", arguments)) <= flags, page


def test_api_reference_has_every_public_name():
    names = re.findall(r":: fastpyr\.(\w+)", PAGES["docs/reference/api.md"])
    assert sorted([*names, "__version__"]) == sorted(fastpyr.__all__)
