"""Serves a directory on loopback, and delays each response.

python benchmarks/latency_server.py DIRECTORY PORT
"""

import asyncio
import sys
from functools import cache
from pathlib import Path

from aiohttp import web

LATENCY_SECONDS = 0.03


@cache
def read_file(path):
    return path.read_bytes()


def serve_directory(directory, port):
    # aiohttp's own file responses take a thread and several system calls for each request.
    original_paths = {}
    paths = {
        f"/{path.relative_to(directory).as_posix()}": original_paths.setdefault(
            path.stat().st_ino, path
        )
        for path in directory.rglob("*")
    }

    async def respond(request):
        await asyncio.sleep(LATENCY_SECONDS)
        if request.path not in paths:
            raise web.HTTPNotFound
        body = read_file(paths[request.path])[request.http_range]
        status = 206 if "Range" in request.headers else 200
        return web.Response(body=body, status=status, headers={"ETag": '"1"'})

    application = web.Application()
    application.router.add_get("/{path:.*}", respond)
    web.run_app(application, host="127.0.0.1", port=port, access_log=None)


if __name__ == "__main__":
    serve_directory(Path(sys.argv[1]), int(sys.argv[2]))
