"""The wire format: what is sent arrives, little is sent twice, and what is malformed is refused."""

import math
import struct
from contextlib import suppress
from itertools import accumulate
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack
from msgspec.structs import replace

from heteps.errors import HetepsError, JobFailed, LinkError, NotFinite, ProtocolError, Unsupported
from heteps.protocol import codec, messages
from heteps.protocol.codec import ClientCodec, ServerCodec
from heteps.protocol.memory import allocate
from heteps.protocol.messages.base import Context, Failure, Request, Waiting, accepted
from heteps.protocol.messages.leases import RequestLease
from heteps.protocol.messages.members import Drain
from tests.support.arbitrary import Arbitrary, described
from tests.support.shards import SENDER, push
from tests.support.wire import Trickle, frame, received

PREFIX = 10  # bytes before a header
ASK = Drain("s-0")  # any request will do. This one's reply is a string


def with_buffers(given, owed):
    return frame([None, [given, owed], ASK])


def answerer(shared=None):
    return ServerCodec(lambda: 4096, shared)


payloads = st.lists(st.binary(max_size=100), max_size=3)
contexts = st.builds(Context, name=st.text("ab", max_size=1), plan=st.integers(0, 1))


@given(st.lists(st.tuples(contexts, st.text(), payloads, payloads), max_size=3), st.integers(1, 50))
def test_requests_and_replies_arrive_whole_however_reads_are_cut(exchanges, most):
    caller, other = ClientCodec(), answerer()
    for context, text, sent, returned in exchanges:
        into = [allocate(len(payload)) for payload in returned]
        parts = caller.encode(
            Request(Drain(text), context, [np.frombuffer(payload, np.uint8) for payload in sent], into)
        )
        request = other.decode(Trickle(parts, most))
        for target, payload in zip(request.into, returned, strict=True):
            target[:] = list(payload)
        assert (request.message, request.context) == (Drain(text), context)
        assert [buffer.tobytes() for buffer in request.buffers] == sent
        assert all(b.ctypes.data % 64 == 0 for b in (*request.buffers, *request.into) if b.size)
        assert caller.decode(Trickle(other.encode(text), most)) == text
        assert [buffer.tobytes() for buffer in into] == returned


@pytest.mark.parametrize("kind", messages.REQUESTS, ids=lambda kind: kind.__name__)
def test_every_request_and_its_reply_survive_a_round_trip(kind):
    arbitrary, caller, other = Arbitrary(Random(0)), ClientCodec(), answerer()
    types = [described(each) for each in (kind, Context, messages.reply_type(kind))]
    for _ in range(30):
        message, context, reply = map(arbitrary.value, types)
        for answer in (reply, Waiting("somebody", 3), Failure("Moved", "why")):
            request = other.decode(Trickle(caller.encode(Request(message, context))))
            assert (type(request.message), request.context) == (kind, context)
            assert msgpack.encode(request.message) == msgpack.encode(message)  # a sequence may arrive as another
            heard = caller.decode(Trickle(other.encode(answer)))
            assert (type(heard), msgpack.encode(heard)) == (type(answer), msgpack.encode(answer))


@pytest.mark.parametrize("memory", ["shared", "private"])
def test_the_context_and_the_descriptors_travel_once_and_again_when_they_change(memory):
    shared = allocate(256)
    first, moved = ([(shared if memory == "shared" else allocate(256))[at:128]] for at in (0, 64))
    caller, other, later = ClientCodec(shared), answerer(shared), replace(SENDER, plan=2)

    def sent(context, buffers, caller=caller, other=other):
        """Whether the header has a context, and whether it has descriptors."""
        parts = caller.encode(Request(ASK, context, buffers))
        request = other.decode(Trickle(parts))
        assert (request.context, [b.size for b in request.buffers]) == (context, [b.size for b in buffers])
        return tuple(part is not None for part in msgpack.decode(parts[0][PREFIX:])[:2])

    assert sent(SENDER, first) == (True, True)
    assert sent(SENDER, first) == sent(replace(SENDER), list(first)) == (False, False)
    assert sent(later, first) == (True, False)
    assert sent(later, moved) == (False, True)
    assert sent(later, moved) == (False, False)
    assert sent(later, moved, ClientCodec(shared), answerer(shared)) == (True, True)
    assert sent(SENDER, []) == (True, True)


def test_a_repeated_push_has_a_small_header_whatever_the_names_and_sections():
    def repeated(name, sections):
        """The header's bytes, late in a long job. A push knows only sections, and nothing of variables."""
        caller, late = ClientCodec(), {"start": 10**6, "sequence": 10**6, "pulled_at": 10**9, "epoch": 99}
        for _ in range(2):
            parts = caller.encode(push(*np.ones((sections, 16)), job=name, instance_id=name, name=name, **late))
        return len(parts[0]) - PREFIX

    assert repeated("w", 1) == repeated("w" * 256, 1) == repeated("w", 500) < 64


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_a_rate_or_a_time_that_is_not_finite_is_refused(number):
    assert received(push(rate=-1e308)).message.rate == -1e308
    for request in (push(rate=number), Request(RequestLease(0, 0, 1, seconds=[number]))):
        with pytest.raises(ProtocolError, match="malformed"):
            received(request)


def test_shared_buffers_travel_as_offsets_beside_those_that_travel_inline():
    shared, private = allocate(1 << 20), np.arange(8, dtype=np.uint8)
    shared[64 : 1 << 19] = 7
    caller, other = ClientCodec(shared), answerer(shared)
    parts = caller.encode(Request(ASK, SENDER, [shared[64 : 1 << 19], private], [shared[1 << 19 :]]))
    request = other.decode(Trickle(parts))
    assert (request.buffers[0] == 7).all() and request.buffers[1].tolist() == private.tolist()
    request.into[0][:] = 9
    reply = other.encode("")
    assert caller.decode(Trickle(reply)) == ""
    assert (shared[1 << 19 :] == 9).all()
    assert sum(map(len, (*parts, *reply))) < 100


@pytest.mark.parametrize("kind", [HetepsError, JobFailed, LinkError, NotFinite, ProtocolError])
def test_a_refusal_keeps_its_kind_and_fills_no_buffer(kind):
    caller, other, into = ClientCodec(), answerer(), allocate(8)
    other.decode(Trickle(caller.encode(Request(ASK, into=[into])))).into[0][:] = 1
    stream = Trickle(other.encode(Failure.of(kind("why"))))
    with pytest.raises(HetepsError, match="why") as raised:
        accepted(caller.decode(stream))
    assert raised.type is kind
    assert not into.any() and not stream.read()


def test_a_refusal_is_not_composed_a_second_time():
    with pytest.raises(Unsupported, match=r"^heteps does not support this\. Leave it out\.$"):
        accepted(Failure.of(Unsupported("this", "Leave it out.")))


@pytest.mark.parametrize("name", ["Unheard", "suggestion", "Iterable", "__class__", ""])
def test_a_refusal_can_only_raise_an_error_of_heteps(name):
    with pytest.raises(HetepsError, match="why") as raised:
        accepted(Failure(name, "why"))
    assert raised.type is HetepsError


def test_a_truncated_request_is_never_handed_on():
    whole = b"".join(ClientCodec().encode(Request(ASK, SENDER, [allocate(16), allocate(4)])))
    for size in range(len(whole)):
        with pytest.raises(EOFError):
            answerer().decode(Trickle([whole[:size]]))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"GET / HTTP/1.1\r\n", "not a heteps message"),
        (frame([], length=2**30), "over the limit of 16,777,216"),
        (frame([], version=99), "Install the same heteps"),
        (frame(b"\xc1"), "malformed"),
        (frame(b"\x91" * 5000), "malformed"),
        (frame(3), "malformed"),
        (frame([None, None, []]), "malformed"),
        (frame([None, None, ["Unheard"]]), "malformed.*Unheard"),
        (frame([None, None, ["Drain", 3]]), "malformed.*got `int`"),
        (frame([["j" * 257], None, ASK]), "length <= 256"),
        (with_buffers([[-1, None]], []), "`int` >= 0"),
        (with_buffers([["8", None]], []), "got `str`"),
        (with_buffers([[2**60, None]], []), "over the limit of 4,096"),
        (with_buffers([[4096, None]], [[1, None]]), "over the limit of 4,096"),
        (with_buffers([], [[8, -4]]), "`int` >= 0"),
        *((with_buffers([], [[8, offset]]), "outside the shared memory") for offset in (2, 60, 2**40)),
        (with_buffers([[8, "0"]], []), "malformed"),
        (with_buffers([[0, None]] * (codec.MAX_BUFFERS + 1), []), "length <= 65536"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_refused(data, words):
    with pytest.raises(ProtocolError, match=words):
        answerer(allocate(64)).decode(Trickle([data]))


numbers = st.integers(-8, 130) | st.integers(-(2**63), 2**64 - 1)
anything = st.recursive(
    st.none() | st.booleans() | numbers | st.floats() | st.text("op", max_size=2) | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("op", max_size=2) | numbers, inner, max_size=2),
    max_leaves=4,
)
place = st.tuples(numbers, st.none() | numbers) | st.tuples(anything, anything) | anything
places = st.lists(st.tuples(st.integers(0, 64), st.none() | st.integers(0, 16).map(lambda n: 4 * n)), max_size=3)


def reply_to_ask(data):
    caller = ClientCodec()
    caller.encode(Request(ASK))
    return accepted(caller.decode(Trickle([data])))


def check_refused_or_within_bounds(data):
    shared, lent = allocate(64), []

    def room(message, size):
        lent.append(allocate(size))
        return lent[0]

    try:
        request = ServerCodec(lambda: 4096, shared, room).decode(Trickle([data]))
    except (ProtocolError, EOFError):
        request = None
    assert not shared.any() and all(block.size <= 4096 for block in lent)
    if request:
        length = struct.unpack_from("<I", data, 6)[0]
        _, descriptors, message = msgpack.decode(data[PREFIX : PREFIX + length])
        given, into = descriptors or ([], [])
        assert type(request.message).__name__ == message[0]
        for (size, offset), buffer in zip(given + into, [*request.buffers, *request.into], strict=True):
            assert buffer.size == size
            assert not size or (np.shares_memory(buffer, lent[0] if offset is None else shared))
            assert not size or buffer.ctypes.data % 4 == 0


descriptors = st.tuples(*[places | st.lists(place, max_size=2)] * 2)


@given(anything | st.tuples(st.none(), descriptors, st.just(ASK)) | st.tuples(anything, descriptors, anything))
def test_any_content_is_refused_or_lies_within_bounds(content):
    check_refused_or_within_bounds(frame(content) + b"\1" * 256)


@given(st.binary(min_size=1, max_size=30))
def test_any_header_bytes_are_refused_or_decoded(packed):
    check_refused_or_within_bounds(frame(packed))
    with suppress(HetepsError):
        assert isinstance(reply_to_ask(frame(packed)), str)


def test_a_request_with_any_one_byte_damaged_is_refused_or_lies_within_bounds():
    whole = frame([SENDER, [[[16, None], [8, 4]], [[32, 32], [300, None]]], ASK])
    for position in range(len(whole)):
        for value in range(256):
            if position not in (8, 9):  # these only ask for a header that never comes, of up to 16 MiB
                check_refused_or_within_bounds(whole[:position] + bytes([value]) + whole[position + 1 :] + b"\1" * 16)


@given(st.lists(st.sampled_from([0, 1, 700_000, 1 << 20, 2_500_000]), min_size=1, max_size=4))
def test_chunks_keep_every_byte_in_order(sizes):
    whole = memoryview(bytes(sum(sizes)))
    parts = [whole[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
    position = np.frombuffer(whole, np.uint8).ctypes.data
    for chunk in codec.chunks(parts):
        assert sum(map(len, chunk)) <= codec.CHUNK_BYTES
        for cut in chunk:
            assert np.frombuffer(cut, np.uint8).ctypes.data == position
            position += len(cut)
    assert position - np.frombuffer(whole, np.uint8).ctypes.data == len(whole)


@pytest.mark.parametrize("content", [3, [None, None], [None, 3], [["Failure"], None]], ids=str)
def test_a_malformed_reply_is_refused(content):
    assert reply_to_ask(frame([None, "s-0"])) == "s-0"
    with pytest.raises(ProtocolError, match="malformed"):
        reply_to_ask(frame(content))


def test_an_oversized_header_is_not_sent():
    with pytest.raises(ProtocolError, match="over the limit"):
        ClientCodec().encode(Request(Drain("s" * codec.MAX_HEADER_BYTES)))
