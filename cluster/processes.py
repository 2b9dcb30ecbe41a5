"""Child interpreters that run a module of fastpyr, and never the user's main script."""

import os
import subprocess
import sys
from collections.abc import Mapping


def start_module(
    module: str, *arguments: str, environment: Mapping[str, str] = {}, stdout: int | None = None
) -> subprocess.Popen[bytes]:
    """Run `module` with this interpreter's module search path, and with a pipe as its stdin."""
    creation_flags = 0
    if sys.platform == "win32":  # otherwise Ctrl-C reaches every process of the console
        creation_flags = subprocess.CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=stdout,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **environment},
        creationflags=creation_flags,
    )
