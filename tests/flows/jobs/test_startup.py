import subprocess
import sys

from tests.helpers.sources import draw_people, write_directory

# Each adds tens of milliseconds or more to the start of a command.
SLOW_MODULES = {"dask", "distributed", "numcodecs", "pandas", "tensorstore", "xarray"}


def test_detect_on_one_photo_does_not_import_slow_modules(tmp_path):
    source = write_directory(tmp_path / "images", draw_people(1))
    script = "import sys, fastpyr; fastpyr.detect(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, source, tmp_path / "results"]
    imported_modules = set(subprocess.check_output(command, text=True).split())
    assert "numba" in imported_modules
    assert not imported_modules & SLOW_MODULES
