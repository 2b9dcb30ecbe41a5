"""The file or directory that an export writes, at a path or a URL."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from fastpyr.storage.io import files, outputs
from fastpyr.storage.io.urls import escape_invalid_utf8, is_remote


@contextmanager
def stage_export(
    url: str, *, is_directory: bool, overwrite: bool, inputs: Iterable[object]
) -> Iterator[Path]:
    """Yield a local path to create, which is moved or uploaded to `url` if the block succeeds."""
    if not is_remote(url):
        with outputs.stage_output(
            url, is_directory=is_directory, overwrite=overwrite, inputs=inputs
        ) as path:
            yield path
        return
    inputs = list(inputs)

    def check_target() -> None:
        if is_directory:
            outputs.check_output_directory(url, uuid4().hex)  # an export has no marker file
        else:
            outputs.check_output_file(url, overwrite=overwrite, inputs=inputs)

    check_target()
    with TemporaryDirectory() as staging_directory:
        path = Path(staging_directory, "export")
        yield path
        check_target()  # it may have appeared since
        if is_directory:
            _upload_directory(path, url)
        else:
            files.upload_file(path, url)


def _upload_directory(directory: Path, url: str) -> None:
    paths = [path for path in directory.rglob("*") if path.is_file()]
    paths_by_name = {
        escape_invalid_utf8(path.relative_to(directory).as_posix()): path for path in paths
    }
    try:
        uploads = files.map_concurrently(
            lambda name: files.upload_file(paths_by_name[name], f"{url}/{name}"), paths_by_name
        )
        list(uploads)
    except BaseException:
        with suppress(OSError):  # a partial export would pass for a complete one
            outputs.delete_files(url, paths_by_name)
        raise
