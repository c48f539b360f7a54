"""Keeping bulk traffic from filling a link's queue, in which heartbeats and leases would wait behind it."""

import socket
import struct
import sys
from contextlib import suppress

# The mark of control traffic: "low-latency data" (AF22), which Linux's default queue and many switches serve first.
CONTROL_DSCP = 20

_MOST_QUEUEING_MICROSECONDS = 100_000
_TCP_INFO = struct.Struct("68xI76xI")  # of Linux's struct tcp_info: tcpi_rtt and tcpi_min_rtt


def yield_if_queueing(connection: socket.socket) -> bool:
    """If a connection's packets are queueing, give it TCP BBR. Returns whether there is no more to be done for it.

    The usual TCPs send until the queue overflows, and BBR only what the link carries. It costs a fast link some
    speed, so it is not the default. Where the system lacks or forbids it, timeouts grow with the delay all the same.
    """
    if sys.platform != "linux" or connection.family == socket.AF_UNIX:
        return True
    with suppress(OSError, struct.error):
        round_trip, least = _TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
        if round_trip - least < _MOST_QUEUEING_MICROSECONDS:
            return False
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
    return True
