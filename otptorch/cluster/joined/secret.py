"""The secret with which the launchers of one user know each other: from a variable, or a file in the home."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from otptorch.tree.exits import SpecError

VARIABLE = "OTPTORCH_SECRET"
# Whoever can connect gets a proof made with the secret, and could try short ones against it at leisure.
_LEAST_LENGTH = 16

HOW_TO_SHARE = (
    "Copy ~/.otptorch/secret from the controller's host to the same place on this one, with `scp -p`. "
    f"Or give every host the same {VARIABLE}, such as one from `openssl rand -hex 32`."
)


def _file() -> Path:
    return Path(os.path.expanduser("~/.otptorch/secret"))  # noqa: PTH111  # Path's raises if there is no home.


def take_from_environment() -> bytes | None:
    """The variable's secret. It is removed, so that no rank inherits it and logs it with its environment."""
    text = os.environ.pop(VARIABLE, "")
    if not text:
        return None
    return _checked(os.fsencode(text), VARIABLE)


def read_file() -> bytes | None:
    """The file's secret, or None if there is no file. Raises SpecError for one that is no secret."""
    file = _file()
    try:
        # Listing the folder makes NFS look again for a file that it has lately found missing.
        with suppress(OSError):
            list(file.parent.iterdir())
        status = file.stat()
        content = file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SpecError(f"Cannot read {file} ({error.strerror}). {HOW_TO_SHARE}") from None
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise SpecError(
            f"Other users can open {file}, and could run code as you. "
            f"Run `chmod 600 {file}`, or set {VARIABLE}."
        )
    return _checked(content, str(file))


def read_or_make_file() -> bytes:
    """The file's secret, made if need be. Only the controller calls it, or the hosts' would differ."""
    file = _file()
    while True:
        secret = read_file()
        if secret:
            return secret
        try:
            if not file.is_absolute() or file.is_symlink():
                raise FileNotFoundError(0, "it leads nowhere")
            file.parent.mkdir(mode=0o700, exist_ok=True)
            # The file gets its name only when it is whole, and never replaces another controller's.
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as new:
                print(secrets.token_hex(32), file=new, flush=True)
                os.fsync(new.fileno())
                with suppress(FileExistsError):
                    os.link(new.name, file)
        except OSError as error:
            raise SpecError(
                f"Cannot write {file} ({error.strerror}). Give every host the same {VARIABLE} in its place, "
                "such as one from `openssl rand -hex 32`."
            ) from None


def _checked(content: bytes, source: str) -> bytes:
    """The secret without an editor's byte-order mark or newline. Raises SpecError if it is too short."""
    secret = content.removeprefix(b"\xef\xbb\xbf").strip()
    if len(secret) < _LEAST_LENGTH:
        raise SpecError(
            f"The secret in {source} has under {_LEAST_LENGTH} characters, so it could be guessed. "
            "Use one from `openssl rand -hex 32`."
        )
    return secret
