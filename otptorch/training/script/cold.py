"""Reading a script, without running it, for a reason not to fork it from a parent that has imported torch."""

import ast
import re

from otptorch.training.script.reading import source_files
from otptorch.training.workloads import Script

# Variables that torch, NumPy, TorchFT or their libraries read once, when they are loaded.
_READ_AT_IMPORT = re.compile(
    r"\b((?:TORCH|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR|TORCHFT_USE|AOT|ATEN|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|ONEDNN"
    r"|DNNL|RUST|GLOG)_[A-Za-z0-9_]+)\b"
)
# The same for the frameworks that have an integration, and for Hugging Face's libraries.
_READ_BY_FRAMEWORKS = re.compile(
    r"(HF|HUGGINGFACE|TRANSFORMERS|ACCELERATE|DATASETS|LIGHTNING|PL|XDG|TQDM)_\w+"
)


def why_cold(script: Script) -> str:
    """Looks for an import-time setting in the script, and in the modules beside it that it imports."""
    for source in source_files(script):
        name = _variable_set(source.tree, _READ_AT_IMPORT)
        if name:
            return f"{source.path.name} sets {name}, which is read when torch is imported"
    return ""


def sets_up_framework(script: Script) -> bool:
    """Whether the script must be the first to import its framework, though torch may be there already."""
    return any(_variable_set(source.tree, _READ_BY_FRAMEWORKS) for source in source_files(script))


def _variable_set(tree: ast.AST, names: re.Pattern[str]) -> str | None:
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
        if isinstance(text, str) and node not in read and names.fullmatch(text):
            return text
    return None
