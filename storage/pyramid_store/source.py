"""A store as the source of a job."""

from collections.abc import Iterator, Sequence

from fastpyr.errors import InputError
from fastpyr.storage.io.formats import translate_format_errors
from fastpyr.storage.io.refs import ImageRef, RequiredLevels
from fastpyr.storage.io.urls import Location, redact_url, to_absolute_url
from fastpyr.storage.pyramid_store import catalog
from fastpyr.storage.pyramid_store.blocks import Row
from fastpyr.storage.pyramid_store.layout import FORMAT, StoreLayout
from fastpyr.storage.zarr.hierarchy import MANIFEST_FILE, read_manifest, verify_manifest


def read_layout(store: Location) -> StoreLayout:
    """Return the layout of a store, whether or not it is finished."""
    url = to_absolute_url(store)
    manifest = read_manifest(url, FORMAT, finished=False)
    with translate_format_errors(
        redact_url(f"{url}/{MANIFEST_FILE}"), f"the manifest of a {FORMAT}"
    ):
        return StoreLayout.from_dict(manifest)


def check_finished(url: str) -> None:
    """Raise InputError unless `url` is a finished store with an intact manifest."""
    verify_manifest(url, read_manifest(url, FORMAT))


def check_required_levels(url: str, required_levels: RequiredLevels) -> None:
    """Raise InputError if the store lacks any of `required_levels`."""
    layout = read_layout(url)
    for spec, level_range in required_levels:
        if mismatches := layout.find_mismatches(spec, level_range):
            raise InputError(
                f"the store {redact_url(url)} lacks the levels that the model needs: its "
                f"{'; its '.join(mismatches)}. Cache the images for this model, "
                "with the same options"
            )


def list_store(url: str, required_levels: RequiredLevels = ()) -> Iterator[ImageRef]:
    """Return the images of a store, in the order in which they are fastest to read."""
    check_finished(url)
    check_required_levels(url, required_levels)
    entries = catalog.iterate_entries(catalog.read_catalog(url))
    return (catalog.build_stored_ref(url, entry) for entry in entries)


def get_row(ref: ImageRef) -> Row:
    """Return the row that a reference to a store points to."""
    assert ref.size is not None, "an image that failed has no row"
    return Row(ref.size, ref.location[0])


def get_original_refs(refs: Sequence[ImageRef]) -> list[ImageRef]:
    """Replace each reference to a store by a reference to the original image."""
    return [catalog.get_original_ref(ref) if ref.is_stored else ref for ref in refs]
