"""Reading a job's images again: the same bytes as the job read, or an error for that image."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import islice

from fastpyr.flows.engine.url_recovery import UrlResolver, is_cached_pyramid
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.retries import format_error
from fastpyr.storage.io.urls import Location, is_http_url
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.pyramid_store import catalog
from fastpyr.storage.results.detections import Results
from fastpyr.storage.results.table_results import TableResults
from fastpyr.storage.sources import identity
from fastpyr.storage.sources.discovery import FileState, stat_file
from fastpyr.storage.sources.resolution import Source, get_unprefixed_url
from fastpyr.storage.sources.signatures import SAMPLE_BYTES, Signature, read_signature

_CHANGED = "the file has changed since the job read it"
_UNKNOWN_URL = "its URL has a query, which is not stored and is no longer in the job's sources"


def resolve_recorded_images(output: Location, names: Collection[str]) -> dict[str, ImageRef]:
    """Return a reference to the pixels of each named image of a job's output, for `read_images`.

    A reference has an `error` if its file has changed or its whole URL is unknown.
    """
    refs = resolve_recorded_refs(JobJournal(output), names)
    return {ref.name: _get_pixel_ref(ref) for ref in refs}


def resolve_images(results: Results, names: Collection[str]) -> dict[str, ImageRef]:
    """Return a reference to the pixels of each named image of an output or a table."""
    if not isinstance(results, TableResults):
        return resolve_recorded_images(results.url, names)
    return resolve_images(results.base, names) if results.base else results.find_refs(names)


def _get_pixel_ref(ref: ImageRef) -> ImageRef:
    # The catalog's pixel checksum is verified when the image is read.
    return catalog.get_original_ref(ref) if is_cached_pyramid(ref) else ref


def resolve_recorded_refs(
    journal: JobJournal, names: Collection[str], sources: Sequence[Source] = ()
) -> list[ImageRef]:
    """Return readable references to the named images, in planning order; stored ones stay so.

    Whole URLs are taken from `sources`, or else from the sources that the job recorded.
    """
    header = journal.read_header()
    if header is None:
        return []
    recorded_sources = list(map(Source.from_record, header["sources"]))
    unprefixed_url = get_unprefixed_url(recorded_sources)
    resolver = UrlResolver([*sources, *recorded_sources])
    find_change = cache(_find_change)  # once for all members of a container

    def resolve_ref(ref: ImageRef, signature: Signature | None) -> ImageRef:
        if is_cached_pyramid(ref):
            return resolver.attach_origin_url(ref)
        url = resolver.find_url(ref)
        if url is None:
            return ref._replace(error=_UNKNOWN_URL)
        if is_http_url(url) and not identity.is_container_member(ref):
            return ref._replace(url=url, checksum=signature.checksum if signature else None)
        file_name = identity.get_file_name(ref, unprefixed_url)
        file_ref = ImageRef(file_name, url, ref.kind.partition("/")[0], key=ref.key)
        change = find_change(file_ref, header["every"], signature)
        return ref._replace(url=url, error=ref.error or change)

    requested_names = set(names)
    matches = islice(_find_refs(journal, requested_names), len(requested_names))
    return [resolve_ref(ref, signature) for ref, signature in matches]


def _find_refs(journal: JobJournal, names: set[str]) -> Iterator[tuple[ImageRef, Signature | None]]:
    for commit in journal.read_commits():
        for ref in journal.read_committed_refs(commit):
            if ref.name in names:
                yield ref, commit.signatures.get(ref.key)


def _find_change(file_ref: ImageRef, every: int, signature: Signature | None) -> str | None:
    """Return the cause if a file is not as recorded. An unreadable one fails when it is read."""
    file = stat_file(file_ref.name, file_ref.url)
    if file.state is not FileState.PRESENT or not file_ref.key:
        return None
    address_digest = identity.get_address_digest(file_ref.key)
    key = identity.compute_key(file.name, file, file_ref.kind, every, address_digest)
    is_unchanged = key == identity.remove_columns_digest(file_ref.key)
    if signature is None or signature.status == file.status:
        return None if is_unchanged else _CHANGED
    if is_http_url(file.url) and not signature.has_validator:
        return None if is_unchanged else _CHANGED
    try:
        current_signature = read_signature(file.url)
    except OSError as error:
        return format_error(error)
    # A checksum of the whole file is conclusive, whatever its modification time.
    is_unchanged = is_unchanged or (file.byte_count <= SAMPLE_BYTES and not is_http_url(file.url))
    if is_unchanged and current_signature and current_signature.has_same_content(signature):
        return None
    return _CHANGED
