"""Reading a script, and the modules beside it that it imports, without running any of them."""

import ast
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from otptorch.training.workloads import Script


class SourceFile(NamedTuple):
    path: Path
    tree: ast.AST
    # What it imports, by full dotted names. `from a import b` counts as `a.b`.
    imports: list[str]


def source_files(script: Script) -> Iterator[SourceFile]:
    if script.kind == "module":
        folder = Path.cwd()
        queue = [*_sources(folder, script.target), *_sources(folder, f"{script.target}.__main__")]
    else:
        path = Path(script.target).resolve()
        folder, queue = (path, [path / "__main__.py"]) if path.is_dir() else (path.parent, [path])
    seen = set(queue)
    for source in queue:
        try:
            tree = ast.parse(source.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            continue  # Python will say what is wrong with it, in its own words.
        imports = _imports(tree, source.parent.relative_to(folder).parts)
        yield SourceFile(source, tree, imports)
        for module in imports:
            found = [other for other in _sources(folder, module) if other not in seen]
            queue += found
            seen.update(found)


def imported(script: Script, candidates: list[str]) -> list[str]:
    """Those of the modules that the script imports, or imports anything from."""
    names = {f"{name}." for source in source_files(script) for name in source.imports}
    return [module for module in candidates if any(name.startswith(f"{module}.") for name in names)]


def _imports(tree: ast.AST, package: tuple[str, ...]) -> list[str]:
    modules = []
    for node in ast.walk(tree):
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
