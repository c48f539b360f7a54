"""The conditions under which a benchmark of faults runs: the mode of training, and the rate of the network."""

import argparse
import os

from heteps.config.settings import LINK
from tests.support import counting, namespaces


def add_mode(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mode", choices=["async", "local"], default="async", help="of training")


def add_rate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--megabits", type=int, help="a second, of one link that all traffic shares. Default: no limit")


def set_up(mode: str, megabits: int | None = None) -> None:
    """Make them hold for every job that this program starts. For a rate, it runs again in a network namespace."""
    os.environ[counting.MODE] = mode
    if megabits:
        namespaces.enter()
        namespaces.configure("ip link set lo mtu 1500")
        namespaces.configure(f"tc qdisc add dev lo root tbf rate {megabits}mbit burst 128k latency 50ms")
        os.environ[LINK] = "socket"
