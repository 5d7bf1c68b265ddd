"""Reading a script, without running it, for a reason not to fork it from a parent that has imported torch."""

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
    """Why the script needs a new interpreter, or "" if it does not.

    It does if it, or a module beside it, sets a variable that is read at import. In a fork that would be too
    late.
    """
    for source in source_files(script):
        name = next(filter(_READ_AT_IMPORT.fullmatch, source.variables), None)
        if name:
            return f"{source.path.name} sets {name}, which is read when torch is imported"
    return ""


def sets_up_framework(script: Script) -> bool:
    """Whether the script must be the first to import its framework, though torch may be there already."""
    names = (name for source in source_files(script) for name in source.variables)
    return any(map(_READ_BY_FRAMEWORKS.fullmatch, names))
