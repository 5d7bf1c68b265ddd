"""Carrying an endpoint's exception to its caller, who can then catch it by its own class.

An exception is never pickled whole: it may hold a lock, or be of a class that only the actor has. Its text
always arrives. Each of its classes and attributes travels by itself, and one that cannot is left behind.
"""

import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from otptorch.actors.errors import ActorDied, ActorError
from otptorch.actors.transport.packing import PackedValue, pack, unpack
from otptorch.journal.causes import Raised, raised

# The most bytes in one class or attribute, and the most attributes or members of a group.
_PIECE_BYTES = 64 << 10
_PIECES = 64
# In the caller these would be false: that its own iteration is over, or that the actor it called is dead.
_MISLEADING = (StopIteration, StopAsyncIteration, ActorDied)
# ActorError's attributes hide any of the same name in the endpoint's class.
_OWN_ATTRIBUTES = ("path", "endpoint", "type", "message", "traceback", "_cause", "_carried")
# Notes are in the traceback already, and a group's members travel as exceptions.
_LEFT_BEHIND = {*_OWN_ATTRIBUTES, "__notes__", "__suppress_context__", "exceptions"}


class CarriedException(NamedTuple):
    """An exception on its way. `members` are those of an exception group."""

    cause: Raised
    # The most derived comes first. Each is the module that a caller must have imported, and a pickle.
    classes: list[tuple[str, bytes]]
    attributes: dict[str, bytes]
    members: list["CarriedException"]


class _WithOwnClass(ActorError):
    """The first base of each class that joins ActorError to an endpoint's own class."""

    _carried: CarriedException

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_exception, (self.path, self.endpoint, self._carried)

    def __bool__(self) -> bool:
        # A Future takes an exception that is false, as one with a length can be, for a result of None.
        return True


def pack_exception(error: BaseException, key: bytes) -> PackedValue:
    """The actor's half, which works for any exception. `key` is as for `pack`."""
    return _packed(_carry(error, key))


def pack_text_of(error: BaseException) -> PackedValue:
    """For an error that is not the endpoint's own, and arrives as a mere ActorError."""
    return _packed(CarriedException(raised(error), [], {}, []))


def _packed(carried: CarriedException) -> PackedValue:
    data = pickle.dumps(carried)
    return PackedValue(len(data), data)


def _carry(error: BaseException, key: bytes) -> CarriedException:
    """Take an exception apart, leaving out each class or attribute that cannot be packed."""
    cause = raised(error)
    if isinstance(error, _WithOwnClass):
        # It has come from a further actor. Our caller may have classes of it that we lack.
        return error._carried._replace(cause=cause)
    classes = []
    for cls in _catchable_classes(error):
        # A class whose module is not here came by value, and goes back that way.
        module = cls.__module__ if cls.__module__ in sys.modules else ""
        with suppress(TypeError, ValueError):
            classes.append((module, pack(cls, "a class", limit=_PIECE_BYTES, key=key).data))
    attributes = {}
    for name, value in islice(_attributes_of(error), _PIECES):
        with suppress(TypeError, ValueError):
            attributes[name] = pack(value, "an attribute", limit=_PIECE_BYTES, key=key).data
    members = []
    if isinstance(error, ExceptionGroup):
        members = [_carry(member, key) for member in error.exceptions[:_PIECES]]
    return CarriedException(cause, classes, attributes, members)


def _catchable_classes(error: BaseException) -> list[type]:
    """The error's classes that are more specific than Exception, and can be raised in the caller."""
    if isinstance(error, (ActorError, *_MISLEADING)):
        return []
    return [cls for cls in type(error).__mro__ if issubclass(cls, Exception) and cls is not Exception]


def _attributes_of(error: BaseException) -> Iterator[tuple[str, object]]:
    """Its `args`, its slots such as `errno`, and what its constructor has set."""
    names = ["args"]
    for cls in type(error).__mro__:
        names += [name for name, value in vars(cls).items() if isinstance(value, MemberDescriptorType)]
    names += vars(error)
    if isinstance(error, AttributeError):
        names.remove("obj")  # It is often a whole model.
    for name in names:
        if name not in _LEFT_BEHIND:
            with suppress(Exception):  # A slot may be empty.
                yield name, getattr(error, name)


def rebuild_exception(path: str, endpoint: str, carried: CarriedException) -> ActorError:
    """The caller's half: an ActorError, which is also of the nearest of the exception's classes that we have.

    We import nothing for it. A caller that can name a class has imported its module.
    """
    classes = []
    for module, data in carried.classes:
        if not module or module in sys.modules:
            with suppress(Exception):
                classes.append(unpack(data))
    members = [rebuild_exception(path, endpoint, member) for member in carried.members]
    # Some classes cannot be derived from, and then their own bases are the next best.
    for start in range(len(classes)):
        with suppress(Exception):
            return _instance_of(_joined(tuple(classes[start:])), path, endpoint, carried, members)
    if carried.classes:
        return _instance_of(_joined(()), path, endpoint, carried, [])
    return ActorError(path, endpoint, carried.cause)


@lru_cache(maxsize=256)
def _joined(classes: tuple[type, ...]) -> type[_WithOwnClass]:
    """A subclass of ActorError and of all these classes."""
    bases = [cls for cls in classes if not any(cls in other.__mro__[1:] for other in classes)]
    namespace: dict[str, object] = dict.fromkeys(_OWN_ATTRIBUTES)
    namespace["__module__"] = "otptorch"
    if bases:
        namespace["__qualname__"] = f"ActorError({', '.join(cls.__name__ for cls in bases)})"
    # Python sets a traceback by assignment, which a frozen class would refuse.
    namespace["__setattr__"] = BaseException.__setattr__
    if any(issubclass(cls, ExceptionGroup) for cls in bases):
        namespace["derive"] = _derive
    return type("ActorError", (_WithOwnClass, *bases), namespace)


def _derive(group: _WithOwnClass, members: Sequence[Exception]) -> ActorError:
    """Keeps a group an ActorError when `except*` or a cancel scope splits it."""
    return _instance_of(type(group), group.path, group.endpoint, group._carried, members)


def _instance_of(
    cls: type[_WithOwnClass],
    path: str,
    endpoint: str,
    carried: CarriedException,
    members: Sequence[Exception],
) -> ActorError:
    """Makes it without the constructors of the endpoint's class, whose arguments we do not know."""
    # Only the `__new__` of the nearest built-in base is known to take these arguments, and to be safe.
    native: Any = cls
    while not isinstance(vars(native).get("__new__"), BuiltinFunctionType):
        native = native.__base__
    arguments: tuple[object, ...] = ()
    if issubclass(cls, ExceptionGroup):
        arguments = (carried.cause.message, members)
    error: _WithOwnClass = native.__new__(cls, *arguments)
    ActorError.__init__(error, path, endpoint, carried.cause)
    error._carried = carried
    error.args = (carried.cause.message,)
    for name, data in carried.attributes.items():
        with suppress(Exception):
            setattr(error, name, unpack(data))
    return error
