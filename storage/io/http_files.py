"""The HTTP file system: its timeouts and proxies, and seekable files on any server."""

import tempfile
from contextlib import ExitStack, suppress
from io import BytesIO
from typing import IO, Any, cast
from urllib.request import getproxies, proxy_bypass

import aiohttp
import fsspec
from yarl import URL

from fastpyr.storage.io.block_cache import PrefetchingCache


async def _apply_proxy(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Use the environment's proxy for each request, including those that follow a redirect.

    aiohttp's `trust_env` would also send the default login of ~/.netrc to every host of a manifest.
    """
    proxy = getproxies().get(request.url.scheme)
    if proxy and not proxy_bypass(request.url.host_port_subcomponent or ""):
        request.update_proxy(URL(proxy if "://" in proxy else f"http://{proxy}"), None, None)
    return await send(request)


async def _create_session(**options: Any) -> aiohttp.ClientSession:
    # aiohttp's default timeout limits the whole transfer, which a large download exceeds.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120)
    return aiohttp.ClientSession(timeout=timeout, middlewares=[_apply_proxy], **options)


def get_http_filesystem() -> Any:
    # fsspec's own retries would multiply ours, and log each URL with its credentials.
    return fsspec.filesystem("http", encoded=True, get_client=_create_session, retries=0)


def open_http_file(url: str, block_size: int) -> IO[bytes]:
    """Use range requests if the server supports them; otherwise download to a temporary file."""
    filesystem = get_http_filesystem()
    size = filesystem.info(url)["size"]
    if size is not None and size <= block_size:
        return BytesIO(filesystem.cat_file(url))
    if size is not None:
        file = filesystem.open(
            url, "rb", block_size=block_size, size=size, cache_type=PrefetchingCache.name
        )
        with suppress(ValueError):  # the server ignored the Range header
            file.seek(size - 1)
            file.read(1)
            file.seek(0)
            return cast(IO[bytes], file)
    with ExitStack() as stack:
        download = stack.enter_context(tempfile.TemporaryFile())
        filesystem.get_file(url, download)
        download.seek(0)
        stack.pop_all()
        return download
