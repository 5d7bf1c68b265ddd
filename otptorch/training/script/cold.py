"""Reading a script, without running it, for a reason not to fork it from a parent that has imported torch."""

import ast
import re
from importlib.machinery import PathFinder
from pathlib import Path

from otptorch.training.workloads import Script

# Variables that torch, NumPy, TorchFT or their libraries read once, when they are loaded.
_READ_AT_IMPORT = re.compile(
    r"\b((?:TORCH|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR|TORCHFT_USE|AOT|ATEN|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|ONEDNN"
    r"|DNNL|RUST|GLOG)_[A-Za-z0-9_]+)\b"
)


def why_cold(script: Script) -> str:
    """Looks for an import-time setting in the script, and in the modules beside it that it imports."""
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
        if name := _variable_set(tree):
            return f"{source.name} sets {name}, which is read when torch is imported"
        for module in _imports(tree, source.parent.relative_to(folder).parts):
            queue += (found := [other for other in _sources(folder, module) if other not in seen])
            seen.update(found)
    return ""


def _variable_set(tree: ast.AST) -> str | None:
    """A variable that the source names, if it writes to the environment at all and does not only read it."""
    writes, read = False, set()
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(ctx=ast.Load()):
                read.add(node.slice)
            case ast.Call(ast.Attribute(attr="get" | "getenv") | ast.Name("getenv"), [key, *_]):
                read.add(key)
            case ast.Subscript(target) | ast.AugAssign(target):
                writes |= ast.unparse(target).endswith("environ")
            case ast.Call(function):
                writes |= bool(
                    re.search(r"(environ\.(update|setdefault|pop)|putenv)$", ast.unparse(function))
                )
    for node in ast.walk(tree) if writes else ():
        text = node.value if isinstance(node, ast.Constant) else getattr(node, "arg", None)
        if isinstance(text, str) and node not in read and _READ_AT_IMPORT.fullmatch(text):
            return text
    return None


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
