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
    """What reading one file has shown."""

    path: Path
    # What it imports, by full dotted names. `from a import b` counts as `a.b`.
    imports: tuple[str, ...]
    # Every word in it that may be the name of an environment variable that it sets.
    variables: tuple[str, ...]


def source_files(script: Script) -> Iterator[SourceFile]:
    """The script's own file, and then those under its folder that it imports, directly or not."""
    if script.kind == "module":
        folder = Path.cwd()
        queue = [*_sources(folder, script.target), *_sources(folder, f"{script.target}.__main__")]
    else:
        path = Path(script.target).resolve()
        if path.is_dir():
            path /= "__main__.py"
        folder = path.parent
        queue = [path]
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
    """Those of the `candidates` that the script imports, or imports anything from."""
    names = {f"{name}." for source in source_files(script) for name in source.imports}
    return [module for module in candidates if any(name.startswith(f"{module}.") for name in names)]


@lru_cache(_FILES_REMEMBERED)
def _parse(path: Path, package: tuple[str, ...], text: bytes) -> SourceFile:
    """This is cached, since one script is asked about several times. The text is in the key, so edits are
    seen.
    """
    nodes = list(ast.walk(ast.parse(text)))
    return SourceFile(path, tuple(_imports(nodes, package)), tuple(_variables(nodes)))


def _variables(nodes: list[ast.AST]) -> Iterator[str]:
    """The words that may name a variable which this source sets.

    If it writes to the environment anywhere, that is every string and argument that is not just a key being
    read. A false alarm only costs a cold start.
    """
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
    """The full names of what these nodes import. Relative imports are from `package`."""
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
    files = []
    search = [str(folder)]
    for name in module.split("."):
        spec = PathFinder.find_spec(name, search)
        if spec is None:
            break
        if spec.origin and spec.origin.endswith(".py"):
            files.append(Path(spec.origin))
        search = [str(Path(search[0]) / name)]
    return files
