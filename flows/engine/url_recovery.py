"""Recovery of whole URLs. Records hold only redacted ones, so these come from the sources again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from fastpyr.errors import InputError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import is_http_url, redact_url
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.pyramid_store import catalog
from fastpyr.storage.sources import identity
from fastpyr.storage.sources.discovery import expand_braces
from fastpyr.storage.sources.formats import get_reader
from fastpyr.storage.sources.manifests import read_manifest
from fastpyr.storage.sources.resolution import MANIFEST, PATTERN, Source


def read_recorded_sources(output: str) -> list[Source]:
    """Return the sources of the job at `output`, without credentials; none if there is no job."""
    header = JobJournal(output).read_header()
    return [] if header is None else list(map(Source.from_record, header["sources"]))


def is_cached_pyramid(ref: ImageRef) -> bool:
    return get_reader(ref.kind).reads_pyramids


class UrlResolver:
    """Finds the whole URL of a recorded reference, by the address digest in its key."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._store_resolvers: dict[str, UrlResolver] = {}

    @cached_property
    def _urls(self) -> dict[str, str]:
        """The URLs that redaction shortens, by each of the identifiers that records may hold."""
        urls: dict[str, str] = {}
        for source in self._sources:
            # If a manifest has become unreadable, only the images that depend on it fail.
            with suppress(InputError, OSError):
                for url in _list_urls(source):
                    if is_http_url(url) and (redacted_url := redact_url(url)) != url:
                        urls.setdefault(identity.compute_address_digest(url), url)
                        urls.setdefault(identity.compute_exact_address_digest(url), url)
                        urls.setdefault(redacted_url, url)
                        urls.setdefault(identity.add_name_suffix(redacted_url, url), url)
        return urls

    def find_url(self, ref: ImageRef) -> str | None:
        """Return the URL to read `ref` from; None if no source has it any longer."""
        if not is_http_url(ref.url):
            return ref.url
        digest = identity.get_address_digest(ref.key)
        if not digest:  # format version 1 distinguished URLs only by a suffix of the name
            suffix = identity.get_name_suffix(identity.get_file_name(ref, None))
            return self._urls.get(ref.url + suffix, None if suffix else ref.url)
        if digest in self._urls:
            return self._urls[digest]
        # Without a query, or with only a signature, the server gives this resource or refuses.
        return ref.url if digest == identity.compute_address_digest(ref.url) else None

    def attach_origin_url(self, ref: ImageRef) -> ImageRef:
        """Give a cached pyramid the whole URL of its pixels, if they came over HTTP."""
        if not is_cached_pyramid(ref) or not is_http_url(ref.location[1]):
            return ref
        if ref.url not in self._store_resolvers:
            sources = [*self._sources, *read_recorded_sources(ref.url)]
            self._store_resolvers[ref.url] = UrlResolver(sources)
        origin_url = self._store_resolvers[ref.url].find_url(catalog.get_original_ref(ref))
        return ref._replace(origin_url=origin_url)


def _list_urls(source: Source) -> Iterator[str]:
    if source.table is not None:
        return (url for _, url, _ in source.table.iterate_entries())
    if source.kind == MANIFEST:
        return (url for _, url in read_manifest(source.root, Counter()))
    if source.kind == PATTERN and is_http_url(source.root):
        return (f"{source.root}/{path}" for path in expand_braces(source.pattern))
    return iter([source.root])
