"""torchft 0.2.0: a Manager listens on every interface, whatever host name it is given."""

from typing import Any

import torchft.manager
from torchft._torchft import ManagerServer

from otptorch.net.sockets import bracketed


def _confined(*, hostname: str, bind: str, **options: Any) -> Any:
    host = bracketed(hostname)
    return ManagerServer(hostname=host, bind=f"{host}:{bind.rpartition(':')[2]}", **options)


def apply() -> None:
    torchft.manager.ManagerServer = _confined
