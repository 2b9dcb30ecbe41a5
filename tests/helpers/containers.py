"""Listing and reading of one container file."""

from fastpyr.storage.io.refs import Container
from fastpyr.storage.sources.formats import find_file_reader
from fastpyr.storage.sources.reading import list_container, read_images


def list_refs(location, every=1, skipped=None):
    url = str(location)
    container = Container("", url, find_file_reader(url).kind, "", 0)
    return list_container(container, every, skipped=skipped)


def read_container(location):
    """Return the pixels or the error of each image, by name."""
    refs = list_refs(location)
    return dict(zip((ref.name for ref in refs), read_images(refs), strict=True))
