"""The import graph of the core, and a digest of the source code that a module depends on."""

import ast
import hashlib
import time
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

_CORE_PACKAGE = __name__.rsplit(".", 2)[0]
_CORE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_TIME = time.time()


class SourceChangedError(OSError):
    """A source file is newer than this process, so it may differ from the imported code."""


def is_core_module(module: str) -> bool:
    return f"{module}.".startswith(f"{_CORE_PACKAGE}.")


@cache
def compute_source_digest(module: str) -> str:
    """Return a digest of a core module and of the core modules that it imports, transitively."""
    root = _find_source(module)
    if root is None:
        raise FileNotFoundError(f"module {module!r} has no source file")
    paths = {root}
    pending = [root]
    while pending:
        new_paths = _find_imported_sources(pending.pop()) - paths
        paths |= new_paths
        pending += new_paths
    digest = hashlib.sha256()
    for path in sorted(paths, key=str):
        digest.update(_read_source(path) + b"\0")
    return digest.hexdigest()


@cache
def _find_source(module: str) -> Path | None:
    """Return the source file of a core module or package, or None for any other name."""
    if not is_core_module(module):
        return None
    stem = _CORE_DIRECTORY.joinpath(*module.removeprefix(_CORE_PACKAGE).split("."))
    candidates = (stem / "__init__.py", stem.with_suffix(".py"))
    return next((path for path in candidates if path.is_file()), None)


@cache
def _read_source(path: Path) -> bytes:
    source = path.read_bytes()
    status = path.stat()
    # After an upgrade, a running process would save its old code under the new code's key.
    if _IMPORT_TIME < max(status.st_mtime, status.st_ctime) <= time.time():
        raise SourceChangedError(f"{path} changed after this process imported fastpyr")
    return source


@cache
def _find_imported_sources(path: Path) -> set[Path]:
    package = ".".join([_CORE_PACKAGE, *path.parent.relative_to(_CORE_DIRECTORY).parts])
    sources: set[Path] = set()
    for node in _iterate_import_nodes(_parse_imports(_read_source(path))):
        if isinstance(node, ast.Import):
            for alias in node.names:
                # `import a.b` binds the name `a`.
                bound_module = alias.name if alias.asname else alias.name.partition(".")[0]
                sources.update(_iterate_reachable_sources(bound_module))
            continue
        module = resolve_name("." * node.level + (node.module or ""), package)
        if source := _find_source(module):
            sources.add(source)
            if source.name != "__init__.py":
                continue  # only a package has submodules
        for alias in node.names:
            submodule = module if alias.name == "*" else f"{module}.{alias.name}"
            sources.update(_iterate_reachable_sources(submodule))
    return sources


def _iterate_import_nodes(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    """Yield the import statements below `node`. `ast.walk` would also visit every expression."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _iterate_import_nodes(child)


def _iterate_reachable_sources(module: str) -> Iterator[Path]:
    """Yield the source of `module` and, since they are its attributes, of all its submodules."""
    is_core_parent = _CORE_PACKAGE.startswith(f"{module}.")
    source = _find_source(_CORE_PACKAGE if is_core_parent else module)
    if source is None:
        return
    if source.name == "__init__.py":
        yield from source.parent.rglob("*.py")
    else:
        yield source


def _parse_imports(source: bytes) -> ast.Module:
    """Parse `source` as far as its last import. Parsing whole files would slow every start."""
    end = source.find(b"\n\n", max(source.rfind(b"import"), 0))
    try:
        return ast.parse(source if end < 0 else source[:end])
    except SyntaxError:  # `end` is inside a statement
        return ast.parse(source)
