"""How RDMA is to use the fabric: as NCCL is told to, unless a variable of ours says otherwise."""

import os
import re
from dataclasses import dataclass

from otptorch.native import nccl_settings
from otptorch.native.rdma_errors import RdmaUnavailable

# An ACK timeout of n means this many seconds, times 2**n.
_ACK_TICK_SECONDS = 4.096e-6
_LONGEST_ACK_TIMEOUT = 31


@dataclass(frozen=True)
class PathSettings:
    """What a connection's packets are marked with, and how long a lost one is sent again."""

    traffic_class: int
    service_level: int
    pkey_index: int
    ack_timeout: int
    retries: int

    @property
    def retry_seconds(self) -> float:
        """How long the NIC tries before it reports the peer as lost."""
        return _ACK_TICK_SECONDS * (1 << self.ack_timeout) * (self.retries + 1)


def path_settings() -> PathSettings:
    """The settings as they are now, with NCCL's defaults. Raises RdmaUnavailable if one is malformed."""
    traffic_class = number("OTPTORCH_RDMA_TRAFFIC_CLASS", 255)
    if traffic_class is None:
        traffic_class = number_or("NCCL_IB_TC", 255, 0)
    ack_timeout = number_or("NCCL_IB_TIMEOUT", 255, 20)
    if not 0 < ack_timeout <= _LONGEST_ACK_TIMEOUT:  # NCCL documents these as "for ever".
        ack_timeout = _LONGEST_ACK_TIMEOUT
    return PathSettings(
        traffic_class=traffic_class,
        service_level=number_or("NCCL_IB_SL", 15, 0),
        pkey_index=number_or("NCCL_IB_PKEY", 65535, 0),
        ack_timeout=ack_timeout,
        retries=min(number_or("NCCL_IB_RETRY_CNT", 255, 7), 7),  # The field has three bits.
    )


def number(name: str, largest: int) -> int | None:
    """A setting from 0 to `largest`, or None if it is unset or -1, which is NCCL's word for the default."""
    text = (nccl_settings.lookup(name) or "-1").strip()
    if text == "-1":
        return None
    # NCCL reads numbers as C does, so a leading 0x or 0 changes the base.
    for pattern, base in (("0[xX][0-9a-fA-F]{1,8}", 16), ("0[0-7]{0,8}", 8), ("[1-9][0-9]{0,8}", 10)):
        if re.fullmatch(pattern, text) and int(text, base) <= largest:
            return int(text, base)
    raise RdmaUnavailable(f"{name} is {text!r}. Set it to a number from 0 to {largest}, or unset it.")


def number_or(name: str, largest: int, default: int) -> int:
    """The same, with `default` in place of None."""
    value = number(name, largest)
    if value is None:
        return default
    return value


def gid_index(*, is_roce: bool) -> int | None:
    """The GID that the user chose. NCCL's setting is for RoCE only, and InfiniBand has no such entries."""
    index = number("OTPTORCH_RDMA_GID_INDEX", 255)
    if index is None and is_roce:
        return number("NCCL_IB_GID_INDEX", 255)
    return index


def why_off() -> str | None:
    """The setting that turns RDMA off, with the way to turn it on, or None."""
    ours = os.environ.get("OTPTORCH_RDMA")
    if ours == "off":
        return "OTPTORCH_RDMA is off, so heals and RDMA buffers use TCP. Unset it to use RDMA."
    if not ours and nccl_settings.lookup("NCCL_IB_DISABLE") not in (None, "0"):
        return (
            "NCCL_IB_DISABLE is set, so heals and RDMA buffers use TCP. "
            "To use RDMA for them all the same, name the devices in OTPTORCH_RDMA."
        )
    return None


def why_left_out(device: str, port: int) -> str | None:
    """The rest of a sentence about a port that the settings exclude, or None if it may be used."""
    ours = os.environ.get("OTPTORCH_RDMA", "").replace(",", " ").split()
    if ours:
        if device in ours or f"{device}:{port}" in ours:
            return None
        return "is not named in OTPTORCH_RDMA"
    if _is_chosen_by(nccl_settings.lookup("NCCL_IB_HCA") or "", device, port):
        return None
    return "is left out by NCCL_IB_HCA"


def _is_chosen_by(hca: str, device: str, port: int) -> bool:
    """NCCL_IB_HCA lists prefixes, each with an optional port. "^" inverts it; "=" wants whole names."""
    is_inverted = hca.startswith("^")
    hca = hca.removeprefix("^")
    is_exact = hca.startswith("=")
    entries = [entry.strip() for entry in hca.removeprefix("=").split(",") if entry.strip()]
    is_listed = not entries
    for entry in entries:
        # NCCL 2.30 allows a rail and a plane after the port.
        name, wanted_port, *_ = f"{entry}:".split(":")
        has_name = device == name or (not is_exact and device.startswith(name))
        if has_name and wanted_port in ("", str(port)):
            is_listed = True
    return is_listed != is_inverted
