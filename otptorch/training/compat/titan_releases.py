"""Which TorchTitan runs on which torch. TorchTitan's own metadata does not say, so pip allows any pair.

This reads only metadata and file names, so the controller can refuse a job without importing torch.
"""

import importlib.util
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from otptorch.tree.exits import SpecError


@dataclass(frozen=True)
class TitanRelease:
    """A release of TorchTitan that `Titan` can run."""

    version: str
    # The minor versions of torch that it runs on.
    torch: tuple[str, ...]
    # The extra of pyproject.toml that installs it together with such a torch.
    extra: str
    # The module of its Llama 3 configs.
    llama_configs: str

    @property
    def suffix(self) -> str:
        """How the names of our modules for this release end."""
        return self.version.replace(".", "_")

    @property
    def offer(self) -> str:
        """The command that installs it, for an error message."""
        torch = " or ".join(self.torch)
        return f'pip install ".[{self.extra}]" for TorchTitan {self.version} on torch {torch}'


RELEASES = (
    TitanRelease("0.3", ("2.13", "2.14"), "titan", "torchtitan.models.llama3.config_registry"),
    TitanRelease("0.4", ("2.15", "2.16"), "titan04", "torchtitan_recipes.models.llama3"),
)


def _minor_version(package: str) -> str | None:
    """Such as "2.13", also for a nightly or a vendor's build of it. None if it is not installed."""
    try:
        version = Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return None
    return f"{version.major}.{version.minor}"


def installed() -> TitanRelease:
    """The release in this environment.

    Raises SpecError, with the pair to install, if there is none or it cannot run on the installed torch.
    Having no torch is fine, since a controller needs none.
    """
    titan = _minor_version("torchtitan")
    torch = _minor_version("torch")
    release = next((each for each in RELEASES if each.version == titan), None)
    if titan is None:
        problem = "TorchTitan is not installed."
    elif release is None:
        problem = f"TorchTitan {titan} is not supported."
    elif torch is not None and torch not in release.torch:
        problem = f"TorchTitan {titan} needs torch {' or '.join(release.torch)}, and this is torch {torch}."
    else:
        return release
    # Keep the user's torch if any release can, since it may be built for their GPUs.
    choices = [each for each in RELEASES if torch in each.torch] or RELEASES
    raise SpecError(f"{problem} In otptorch's folder, run {', or '.join(each.offer for each in choices)}.")


def has_module(name: str) -> bool:
    """Whether that module exists. Unlike `find_spec`, this imports none of the packages above it."""
    top, *rest = name.split(".")
    package = importlib.util.find_spec(top)
    if package is None:
        return False
    paths = [Path(folder, *rest) for folder in package.submodule_search_locations or ()]
    return any(path.is_dir() or path.with_suffix(".py").exists() for path in paths)
