"""`otptorch run`."""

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
    file, name = _split(reference)
    path = Path(file).absolute()
    if source is None:
        source = _read(file)
    # Like a script, it can import its neighbours. Other processes cannot import it, so they get copies.
    sys.modules[_MODULE] = module = ModuleType(_MODULE)
    module.__file__ = str(path)
    cloudpickle.register_pickle_by_value(module)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        spec = _choose(vars(module), name, file)
        spec = spec() if callable(spec) else spec
    except SpecError as error:
        lines = [
            entry.lineno for entry in traceback.extract_tb(error.__traceback__) if entry.filename == str(path)
        ]
        raise SpecError(f"{file}, line {lines[-1]}: {error}" if lines else str(error)) from None
    except Exception as error:
        report = traceback.format_exception(
            type(error), error, error.__traceback__ and error.__traceback__.tb_next
        )
        raise SpecError(f"{file} failed before it had made a spec:\n{''.join(report).rstrip()}") from None
    if not isinstance(spec, Child):
        raise SpecError(f"{reference} is {spec!r}, not a spec. Name an otp.Supervisor or a TrainingJob.")
    return spec


def _choose(names: dict[str, object], name: str, file: str) -> object:
    specs = {key: value for key, value in names.items() if isinstance(value, Child)}
    if name:
        if name not in names:
            raise SpecError(f"{file} has no {name!r}. Its specs are: {', '.join(specs) or 'none'}.")
        return names[name]
    nested = {inner for spec in specs.values() for inner in _descendants(spec)}
    roots = {key: spec for key, spec in specs.items() if spec not in nested}
    if len(set(roots.values())) == 1:
        return next(iter(roots.values()))
    usual = [key for key in _USUAL_NAMES if key in roots or (not roots and callable(names.get(key)))]
    if usual:
        return names[usual[0]]
    if roots:
        raise SpecError(
            f"{file} has several specs: {', '.join(roots)}. Choose one, as in {file}:{min(roots)}"
        )
    raise SpecError(
        f"{file} has no spec at its top level. Add one, as in spec = otp.Supervisor('root', [...])."
    )


def _descendants(spec: Child) -> list[Child]:
    children = spec.children if isinstance(spec, Supervisor) else ()
    return [each for child in children for each in (child, *_descendants(child))]
