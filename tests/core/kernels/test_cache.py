"""The on-disk cache of machine code, and the import graph behind its key."""

import os
import pwd
import runpy
import stat
import sys
import tempfile
import time
from pathlib import Path

import pytest

import fastpyr.core
from fastpyr.core.kernels import compilation, dependencies

KERNEL_SOURCE = (
    "from fastpyr.core.kernels import compilation\n"
    "@compilation.kernel\n"
    "def get_value(): return {}\n"
)


def clear_source_caches():
    for member in vars(dependencies).values():
        if hasattr(member, "cache_clear"):
            member.cache_clear()


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Return a function that writes a module of a temporary core, as if before a process starts."""
    core_directory = tmp_path / "core"
    monkeypatch.setattr(dependencies, "_CORE_DIRECTORY", core_directory)

    def write(name, source):
        path = core_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        monkeypatch.setattr(dependencies, "_IMPORT_TIME", time.time())
        clear_source_caches()
        return path

    write("__init__.py", "")
    yield write
    clear_source_caches()


@pytest.fixture
def run_kernel(write_module, tmp_path, monkeypatch):
    """Return a function that imports a kernel afresh and returns (result, whether it compiled)."""
    path = write_module("toy.py", KERNEL_SOURCE.format(1))
    monkeypatch.setenv("FASTPYR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(compilation, "_compilation_callbacks", [])
    monkeypatch.setitem(sys.modules, "fastpyr.core.toy", fastpyr.core)

    def run(after_import=lambda: None):
        get_value = runpy.run_path(path, run_name="fastpyr.core.toy")["get_value"]
        after_import()
        result = get_value()
        return result, bool(get_value.stats.cache_misses)

    return run


@pytest.mark.parametrize(
    "statement",
    [
        "from fastpyr.core.lib.leaf import VALUE",
        "from fastpyr.core.lib import other, leaf",
        "from fastpyr.core.lib import (\n    other,  # (a comment)\n\n    leaf,\n)",
        "from ..lib.leaf import VALUE",
        "from . import sibling",
        "from .. import lib",
        "from ..exports import VALUE",
        "from ..exports import *",
        "lazy from fastpyr.core.lib.leaf import VALUE",
        "import os, fastpyr.core.lib.leaf as leaf",
        "import fastpyr.core.lib.leaf",
        "x = 1\n\n\nif x: from ..lib import leaf",
    ],
)
def test_digest_depends_on_imported_module(write_module, statement):
    write_module("lib/__init__.py", "")
    write_module("lib/other.py", "")
    write_module("exports/__init__.py", "from ..lib.leaf import VALUE")
    write_module("app/sibling.py", "from ..lib.leaf import VALUE")
    write_module("app/main.py", statement + "\n\n\ndef run(): pass\n")
    digests = set()
    for value in 1, 2:
        write_module("lib/leaf.py", f"VALUE = {value}")
        digests.add(dependencies.compute_source_digest("fastpyr.core.app.main"))
    assert len(digests) == 2


def test_digest_is_independent_of_unrelated_module(write_module):
    write_module("main.py", "from . import leaf")
    write_module("leaf.py", "")
    expected = dependencies.compute_source_digest("fastpyr.core.main")
    write_module("unrelated.py", "VALUE = 1")
    assert dependencies.compute_source_digest("fastpyr.core.main") == expected


def test_kernel_is_loaded_until_its_source_changes(run_kernel, write_module):
    assert run_kernel() == (1, True)
    assert run_kernel() == (1, False)
    write_module("toy.py", KERNEL_SOURCE.format(2))
    assert run_kernel() == (2, True)


def test_compilation_callback_runs_only_on_cache_miss(run_kernel):
    calls = []
    for _ in range(2):
        compilation.set_compilation_callback(lambda: calls.append(None))
        run_kernel()
    assert len(calls) == 1


def test_source_edited_after_import_does_not_poison_cache(run_kernel, write_module, tmp_path):
    def edit_source():
        time.sleep(0.05)  # file timestamps are coarser than time.time()
        (tmp_path / "core" / "toy.py").write_text(KERNEL_SOURCE.format(2))

    assert run_kernel(after_import=edit_source) == (1, True)
    write_module("toy.py", KERNEL_SOURCE.format(2))
    assert run_kernel() == (2, True)


def test_corrupt_file_is_recompiled(run_kernel, tmp_path):
    run_kernel()
    [path] = (tmp_path / "cache" / "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-20])
    assert run_kernel() == (1, True)


@pytest.mark.parametrize("pattern", ["kernels", "kernels/*"])
@pytest.mark.parametrize("permission", [stat.S_IWGRP, stat.S_IWOTH])
def test_cache_writable_by_others_is_not_loaded(run_kernel, tmp_path, pattern, permission):
    run_kernel()
    [path] = (tmp_path / "cache").glob(pattern)
    path.chmod(path.stat().st_mode | permission)
    assert run_kernel() == (1, True)
    assert run_kernel() == (1, False)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
@pytest.mark.parametrize("pattern", ["kernels", "kernels/*"])
def test_cache_owned_by_another_user_is_not_loaded(run_kernel, tmp_path, pattern):
    run_kernel()
    [path] = (tmp_path / "cache").glob(pattern)
    os.chown(path, 54321, -1)
    assert run_kernel() == (1, True)


def test_user_without_home_caches_in_temporary_directory(run_kernel, tmp_path, monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME", "FASTPYR_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert run_kernel() == (1, True)
    assert run_kernel() == (1, False)
    names = {path.name for path in Path().iterdir()}
    assert names == {"core", f"fastpyr-kernels-{os.geteuid()}"}


def test_kernel_runs_without_writable_directory(run_kernel, tmp_path, monkeypatch):
    regular_file = str(tmp_path / "core" / "toy.py")
    monkeypatch.setenv("FASTPYR_CACHE_DIR", regular_file)
    monkeypatch.setattr(tempfile, "tempdir", regular_file)
    assert run_kernel() == (1, True)
