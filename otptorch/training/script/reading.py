"""Reading a script, and the modules beside it that it imports, without running any of them."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from otptorch.training.workloads import Script

_FILES_REMEMBERED = 4096
_WRITES_ENVIRONMENT = re.compile(r"(environ\.(update|setdefault|pop)|putenv)$")


class SourceFile(NamedTuple):
    path: Path
    # What it imports, by full dotted names. `from a import b` counts as `a.b`.
    imports: tuple[str, ...]
    # Every word in it that may be the name of an environment variable that it sets.
    variables: tuple[str, ...]


def source_files(script: Script) -> Iterator[SourceFile]:
    if script.kind == "module":
        folder = Path.cwd()
        queue = [*_sources(folder, script.target), *_sources(folder, f"{script.target}.__main__")]
    else:
        path = Path(script.target).resolve()
        folder, queue = (path, [path / "__main__.py"]) if path.is_dir() else (path.parent, [path])
    seen = set(queue)
    for path in queue:
        try:
            source = _parse(path, path.parent.relative_to(folder).parts, path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            continue  # Python will say what is wrong with it, in its own words.
        yield source
        for module in source.imports:
            found = [other for other in _sources(folder, module) if other not in seen]
            queue += found
            seen.update(found)


def imported(script: Script, candidates: list[str]) -> list[str]:
    """Those of the modules that the script imports, or imports anything from."""
    names = {f"{name}." for source in source_files(script) for name in source.imports}
    return [module for module in candidates if any(name.startswith(f"{module}.") for name in names)]


@lru_cache(_FILES_REMEMBERED)
def _parse(path: Path, package: tuple[str, ...], text: bytes) -> SourceFile:
    """Several questions are asked about one script. The text is in the key, so an edit is always seen."""
    nodes = list(ast.walk(ast.parse(text)))
    return SourceFile(path, tuple(_imports(nodes, package)), tuple(_variables(nodes)))


def _variables(nodes: list[ast.AST]) -> Iterator[str]:
    """The names in a source that writes to the environment at all, except where it only reads them."""
    writes = False
    read = set()
    for node in nodes:
        match node:
            case ast.Subscript(ctx=ast.Load()):
                read.add(node.slice)
            case ast.Call(ast.Attribute(attr="get" | "getenv") | ast.Name("getenv"), [key, *_]):
                read.add(key)
            case ast.Subscript(target) | ast.AugAssign(target):
                writes |= ast.unparse(target).endswith("environ")
            case ast.Call(function):
                writes |= bool(_WRITES_ENVIRONMENT.search(ast.unparse(function)))
    if not writes:
        return
    for node in nodes:
        text = node.value if isinstance(node, ast.Constant) else getattr(node, "arg", None)
        if isinstance(text, str) and text.isidentifier() and node not in read:
            yield text


def _imports(nodes: list[ast.AST], package: tuple[str, ...]) -> list[str]:
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            modules += [".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names]
    return modules


def _sources(folder: Path, module: str) -> list[Path]:
    """The files under `folder` that importing `module` would run. Nothing is imported."""
    files, search = [], [str(folder)]
    for name in module.split("."):
        if (spec := PathFinder.find_spec(name, search)) is None:
            break
        files += [Path(spec.origin)] if spec.origin and spec.origin.endswith(".py") else []
        search = [str(Path(search[0]) / name)]
    return files
