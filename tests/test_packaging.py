"""The wheel holds the whole source tree, works outside it, and is typed."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import fastpyr
from fastpyr.flows.scenes import draw_collection

ROOT = Path(__file__).parents[1]
USER_SCRIPT = """
import fastpyr

reveal_type(fastpyr.detect)
reveal_type(fastpyr.load_model("pedestrian").detect)
reveal_type(fastpyr.train)
fastpyr.detect("photos", "out", worker_count=2)
"""


def build_and_extract_wheel(checkout, directory):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", directory]
    subprocess.run([*command, checkout], check=True, capture_output=True)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory / "site")
    return directory / "site"


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    return build_and_extract_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


def run_python(site_directory, working_directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    command = [sys.executable, *arguments]
    process = subprocess.run(
        command, cwd=working_directory, env=environment, capture_output=True, text=True
    )
    return process.stdout or process.stderr


def list_package_files(package_directory):
    return {
        (directory / name).relative_to(package_directory)
        for directory, _, names in package_directory.walk(follow_symlinks=True)
        if directory.name not in ("__pycache__", "deploy")
        for name in names
    }


def test_wheel_holds_every_source_file(site_directory):
    expected = list_package_files(ROOT / "src" / "fastpyr")
    assert list_package_files(site_directory / "fastpyr") == expected


def test_wheel_builds_from_a_checkout_without_symbolic_links(site_directory, tmp_path):
    """By default, Git on Windows writes each link as a file that holds its target."""
    checkout = tmp_path / "checkout"
    for name in "src", "fastpyr_core", "storage", "cluster", "flows":
        shutil.copytree(ROOT / name, checkout / name, symlinks=True)
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, checkout)
    for link in filter(Path.is_symlink, (checkout / "src" / "fastpyr").iterdir()):
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))
    other_site_directory = build_and_extract_wheel(checkout, tmp_path)
    expected = list_package_files(site_directory / "fastpyr")
    assert list_package_files(other_site_directory / "fastpyr") == expected


def test_wheel_detects_outside_the_checkout(site_directory, tmp_path):
    draw_collection(tmp_path, 3, seed=0)
    code = "import fastpyr; print(fastpyr.__file__, fastpyr.detect('images', 'out').images)"
    output = run_python(site_directory, tmp_path, "-c", code)
    assert output.split() == [str(site_directory / "fastpyr" / "__init__.py"), "3"]


def test_mypy_reveals_full_signatures_from_the_wheel(site_directory, tmp_path):
    (tmp_path / "script.py").write_text(USER_SCRIPT)
    output = run_python(site_directory, tmp_path, "-m", "mypy", "script.py")
    detect, model_detect, train = re.findall(r'Revealed type is "(.*)"', output)
    assert re.fullmatch(r"def \(source: .*threshold: float .*workers.*\) -> \S+Summary", detect)
    assert re.fullmatch(r"def \(rgb: numpy.ndarray.*\) -> \S+Detections", model_detect)
    assert re.fullmatch(r"def \(source: .*preset.*trees.*\) -> \S+Detector", train)
    assert 'Unexpected keyword argument "worker_count"' in output


def test_import_loads_no_heavy_dependency(site_directory, tmp_path):
    code = "import sys, fastpyr; print({'numpy', 'numba', 'dask'} & sys.modules.keys())"
    assert run_python(site_directory, tmp_path, "-c", code).strip() == "set()"


@pytest.mark.parametrize(
    "name", [name for name in fastpyr.__all__ if name.islower() and name != "__version__"]
)
def test_public_function_has_a_numpy_style_docstring(name):
    headings = set(re.findall(r"^(\w+)\n-+$", getattr(fastpyr, name).__doc__, re.MULTILINE))
    result_heading = "Yields" if name.startswith("iter_") else "Returns"
    assert {"Parameters", result_heading, "Examples"} <= headings
