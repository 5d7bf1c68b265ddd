"""How two processes prove to each other that they hold the same key, without showing it.

Each end sends a random challenge at once. When it has the other's, it sends its proof: an HMAC of its role,
the connection's purpose and both challenges. So a proof is of no use on any other connection, cannot be sent
back to the end that made it, and fails at a listener that serves something else.

The invariant: nothing else is read from a connection before `is_proven`, and so nothing is unpickled.

Actors, their directory, buffers, heals and tunnels all use it. Agents do not: they are how the key gets to a
host, so their connection must be encrypted too. See `runtime/gateway.py`.
"""

import hmac
import secrets

# The size of a challenge, and of a proof.
_PART_BYTES = 32


class Handshake:
    """One end's side of the exchange. It does no I/O, so threads, Trio and epoll can all drive it.

    `dialled` is true at the end that made the connection.

        handshake = Handshake(key, b"a heal", dialled=True)
        sock.sendall(handshake.challenge)
        while not handshake.is_proven:
            sock.sendall(handshake.feed(sock.recv(handshake.missing)))
    """

    def __init__(self, key: bytes, purpose: bytes, *, dialled: bool) -> None:
        self.challenge = secrets.token_bytes(_PART_BYTES)
        self.is_proven = False
        self._key = key
        self._purpose = purpose
        self._dialled = dialled
        self._received = b""

    @property
    def missing(self) -> int:
        """The most bytes that `feed` takes next. Reading more could swallow the other end's first message."""
        return _PART_BYTES - len(self._received) % _PART_BYTES

    def feed(self, data: bytes) -> bytes:
        """Take up to `missing` bytes from the other end, and return any that are now to be sent to it.

        Raises PermissionError if its proof is wrong, and ConnectionResetError if `data` is empty.
        """
        if not data:
            raise ConnectionResetError("it hung up")
        self._received += data
        their_challenge = self._received[:_PART_BYTES]
        their_proof = self._received[_PART_BYTES:]
        if len(self._received) == _PART_BYTES:
            return self._proof(self._dialled, their_challenge, self.challenge)
        if len(their_proof) == _PART_BYTES:
            expected = self._proof(not self._dialled, self.challenge, their_challenge)
            if not hmac.compare_digest(their_proof, expected):
                raise PermissionError("the peer does not belong to this tree")
            self.is_proven = True
        return b""

    def _proof(self, by_dialler: bool, verifiers_challenge: bytes, provers_challenge: bytes) -> bytes:
        # All parts but the last have a fixed size, so no two different sets of parts give the same bytes.
        message = bytes([by_dialler]) + verifiers_challenge + provers_challenge + self._purpose
        return hmac.digest(self._key, message, "sha256")
