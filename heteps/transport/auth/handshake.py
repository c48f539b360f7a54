"""The challenge-response handshake of every link: each end proves that it holds the job's token, without sending it.

    caller   -> magic, version, its nonce
    listener -> magic, version, its nonce
    caller   -> whether it has a token, HMAC(token, "caller" + both nonces)
    listener -> a verdict,              HMAC(token, "listener" + both nonces), or zeros after a refusal

All four have a fixed size, so nothing from an unauthenticated peer is parsed. The caller proves itself first, so
dialling a server yields nothing to test guesses against. A job with no token does the same with an empty one.
"""

import hmac
import os
import secrets
import struct
from collections.abc import Callable

from heteps.config import settings
from heteps.errors import ProtocolError
from heteps.protocol.codec import MAGIC, VERSION, read_exactly
from heteps.transport.link import Stream
from heteps.transport.watchdog import Watched

_OPENING = struct.Struct("<4sH")  # the same in every version, so that any two can name their difference
_NONCE_BYTES = 32
_PROOF = struct.Struct("<B32s")
_ADMITTED, _CALLER_HAS_NONE, _LISTENER_HAS_NONE, _DIFFERENT = range(4)

_VARIABLES = f"{settings.TOKEN} or {settings.TOKEN_FILE}"
_TOLD_TO_CALLER = {
    _CALLER_HAS_NONE: f"asks for its job's token, and this process has none. Set {_VARIABLES}.",
    _LISTENER_HAS_NONE: f"has no token, and this process has one. Give every member the same {_VARIABLES}.",
    _DIFFERENT: f"belongs to another job: its token is not this process's. Check the address, and {_VARIABLES}.",
}
_TOLD_TO_LISTENER = {
    _CALLER_HAS_NONE: "it has no token",
    _LISTENER_HAS_NONE: "it has a token, and this server has none",
    _DIFFERENT: "it has another job's token",
}


def greet(stream: Stream, peer: str, find_token: Callable[[], str | None]) -> None:
    """Run the caller's side. It looks for the token only once the listener has spoken, and so has announced it."""
    nonces = secrets.token_bytes(_NONCE_BYTES)
    stream.write([memoryview(_OPENING.pack(MAGIC, VERSION) + nonces)])
    magic, version = _OPENING.unpack(read_exactly(stream, _OPENING.size))
    if magic != MAGIC:
        raise ProtocolError(f"{peer} is not a heteps server. Check the address.")
    if version != VERSION:
        raise ProtocolError(
            f"{peer} speaks protocol version {version}, and this process version {VERSION}. "
            "Install the same heteps on every member."
        )
    nonces += read_exactly(stream, _NONCE_BYTES)
    token = find_token()
    stream.write([memoryview(_PROOF.pack(bool(token), _sign(token, b"caller", nonces)))])
    verdict, proof = _PROOF.unpack(read_exactly(stream, _PROOF.size))
    if verdict != _ADMITTED or not hmac.compare_digest(proof, _sign(token, b"listener", nonces)):
        raise ProtocolError(f"{peer} {_TOLD_TO_CALLER.get(verdict, _TOLD_TO_CALLER[_DIFFERENT])}")


def admit(stream: Watched, token: str | None) -> str | None:
    """Run the listener's side. Returns the reason for a refusal, if any."""
    magic, version = _OPENING.unpack(read_exactly(stream, _OPENING.size))
    nonce = secrets.token_bytes(_NONCE_BYTES)
    stream.write([memoryview(_OPENING.pack(MAGIC, VERSION) + nonce)])
    if magic != MAGIC:
        return "it does not speak heteps's protocol"
    if version != VERSION:
        return f"it speaks protocol version {version}, and this server version {VERSION}"
    nonces = bytes(read_exactly(stream, _NONCE_BYTES)) + nonce
    has_token, proof = _PROOF.unpack(read_exactly(stream, _PROOF.size))
    if hmac.compare_digest(proof, _sign(token, b"caller", nonces)):
        stream.write([memoryview(_PROOF.pack(_ADMITTED, _sign(token, b"listener", nonces)))])
        return None
    verdict = _LISTENER_HAS_NONE if not token else _DIFFERENT if has_token else _CALLER_HAS_NONE
    stream.write([memoryview(_PROOF.pack(verdict, b""))])
    return _TOLD_TO_LISTENER[verdict]


def _sign(token: str | None, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(os.fsencode(token or ""), role + nonces, "sha256")
