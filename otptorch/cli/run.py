"""`otptorch run`: runs a Python file, finds the spec that it makes, and supervises that."""

import argparse
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import cloudpickle
import msgspec

from otptorch.cli import detaching
from otptorch.cli.options import Commands, add_run_dir
from otptorch.controller.session import Display, run_shown
from otptorch.tree.child import Child
from otptorch.tree.exits import SpecError
from otptorch.tree.supervisor import Supervisor

# The `__name__` of the spec's file. It is not "__main__", or a file that can also be run as a script would
# start its tree by itself.
_MODULE = "__otptorch_spec__"
_USUAL_NAMES = ("spec", "job", "tree", "root")


def add_to(commands: Commands) -> None:
    summary = "run the spec in a Python file"
    parser = commands.add_parser("run", help=summary, description=summary)
    parser.set_defaults(perform=perform)
    parser.add_argument("spec", metavar="SPEC.py[:name]", help="name a spec, or a function that returns one")
    add_run_dir(parser)
    detaching.add_flags(parser)


class _SpecSource(msgspec.Struct):
    """The spec's file as the first controller read it. A later one must build the same tree."""

    source: bytes


def perform(options: argparse.Namespace) -> None:
    file, _ = _split(options.spec)
    detaching.detach_if_asked(options, Path(file).stem)
    source = None
    if options.guarded:
        ledger = options.guarded.term.ledger
        kept = ledger.read(_SpecSource) or _SpecSource(_read(file))
        # If it cannot be kept, a later controller reads the file again.
        with suppress(OSError):
            ledger.write(kept)
        source = kept.source
    run_shown(load_spec(options.spec, source), options.run_dir, Display(1), guarded=options.guarded)


def _split(reference: str) -> tuple[str, str]:
    """The file, and the name in it, if one is given."""
    file, _, name = reference.rpartition(":")
    if file and name.isidentifier():
        return file, name
    return reference, ""


def _read(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise SpecError(
            f"Cannot read {file} ({error.strerror}). Name a Python file that makes a spec."
        ) from None


def load_spec(reference: str, source: bytes | None = None) -> Child:
    """The spec that `FILE` or `FILE:name` stands for. `source` is used in place of the file's present text.

    Raises SpecError if the file cannot be read, fails, or does not make one spec.
    """
    file, name = _split(reference)
    path = Path(file).absolute()
    if source is None:
        source = _read(file)
    # Other processes cannot import this module, so its functions are pickled by value. Like a script, it can
    # import its neighbours.
    module = ModuleType(_MODULE)
    sys.modules[_MODULE] = module
    module.__file__ = str(path)
    cloudpickle.register_pickle_by_value(module)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        spec = _choose(vars(module), name, file)
        if callable(spec):
            spec = spec()
    except SpecError as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        if lines:
            raise SpecError(f"{file}, line {lines[-1]}: {error}") from None
        raise SpecError(str(error)) from None
    except Exception as error:
        without_our_frame = error.__traceback__ and error.__traceback__.tb_next
        report = traceback.format_exception(type(error), error, without_our_frame)
        raise SpecError(f"{file} failed before it had made a spec:\n{''.join(report).rstrip()}") from None
    if not isinstance(spec, Child):
        raise SpecError(f"{reference} is {spec!r}, not a spec. Name an otp.Supervisor or a TrainingJob.")
    return spec


def _choose(names: dict[str, object], name: str, file: str) -> object:
    """What `name` is among the file's `names`, or with no name what the file most likely means.

    That is its only spec that is no other's child. Failing that, it is one with a usual name, which may be a
    function if the file has no spec.
    """
    specs = {key: value for key, value in names.items() if isinstance(value, Child)}
    if name:
        if name not in names:
            raise SpecError(f"{file} has no {name!r}. Its specs are: {', '.join(specs) or 'none'}.")
        return names[name]
    nested = {inner for spec in specs.values() for inner in _descendants(spec)}
    roots = {key: spec for key, spec in specs.items() if spec not in nested}
    if len(set(roots.values())) == 1:
        return next(iter(roots.values()))
    for key in _USUAL_NAMES:
        if key in roots or (not roots and callable(names.get(key))):
            return names[key]
    if roots:
        raise SpecError(
            f"{file} has several specs: {', '.join(roots)}. Choose one, as in {file}:{min(roots)}"
        )
    raise SpecError(
        f"{file} has no spec at its top level. Add one, as in spec = otp.Supervisor('root', [...])."
    )


def _descendants(spec: Child) -> list[Child]:
    found: list[Child] = []
    if isinstance(spec, Supervisor):
        for child in spec.children:
            found += [child, *_descendants(child)]
    return found
