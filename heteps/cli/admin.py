"""The commands that talk to a running job: `heteps status` and `heteps drain`."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated

from rich.console import Console
from rich.live import Live
from rich.text import Text
from typer import Argument, Exit, Option

from heteps.cli import options
from heteps.config import settings
from heteps.config.address import Address
from heteps.config.printable import printable
from heteps.errors import HetepsError, LinkError
from heteps.monitoring.text import status_lines
from heteps.protocol.status import Status, to_json
from heteps.transport.admin_client import AdminClient

_SECONDS = 5.0
_WATCH_SECONDS = 1.0
_GONE_SECONDS = 10.0  # longer than an election, or a launcher's restart of a server
_INTERRUPTED = 130


def status(
    address: Annotated[str, Argument(metavar="HOST:PORT", help="Any server of the job.")],
    watch: Annotated[bool, Option("--watch", help="Show it every second, until the job ends.")] = False,
    json: options.Json = False,
) -> None:
    """Show a running job's members, where their time goes, and what holds the job back."""
    addresses = Address.parse_list(address)
    with closing(AdminClient("heteps status", addresses, _SECONDS)) as admin:
        found = admin.status(history=json and not watch)
        if not watch:
            print(to_json(found) if json else _text(found))
            return
        try:
            _show(_following(admin, found), json=json)
        except KeyboardInterrupt:
            raise Exit(_INTERRUPTED) from None


def drain(
    address: Annotated[str, Argument(metavar="HOST:PORT", help="The server; or with NAME, any server of its job.")],
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The server, as heteps status names it.")] = None,
    timeout: options.Timeout = None,
) -> None:
    """Move a server's shards to the others while training goes on. The server then exits."""
    addresses = Address.parse_list(address)
    if name is None and len(addresses) > 1:
        raise HetepsError("Several addresses do not say which server to drain. Give one, or add the server's name.")
    with closing(AdminClient("heteps drain", addresses, settings.timeout(timeout))) as admin:
        drained = admin.drain(name)
    print(f"{printable(drained)} holds nothing now, and has left the job.")


def _following(admin: AdminClient, found: Status) -> Iterator[Status]:
    """A status every second, through elections and restarts, until the job ends or stops answering."""
    yield found
    heard = time.monotonic()
    while not found.ended:
        time.sleep(_WATCH_SECONDS)
        reply = None
        with suppress(LinkError):
            reply = admin.poll_status() or admin.poll_status()
        if reply:
            yield (found := reply)
            heard = time.monotonic()
        elif time.monotonic() - heard > _GONE_SECONDS:
            print(
                f"heteps: the job has not answered for {_GONE_SECONDS:g} s. It has ended, or is lost.", file=sys.stderr
            )
            return


def _show(statuses: Iterator[Status], *, json: bool) -> None:
    console = Console()
    if json or not (sys.stdout.isatty() and console.is_interactive):
        for found in statuses:
            print(to_json(found, indent=None) if json else _text(found) + "\n", flush=True)
        return
    with Live(console=console, auto_refresh=False) as live:
        for found in statuses:
            live.update(Text(_text(found)), refresh=True)


def _text(found: Status) -> str:
    encoding = sys.stdout.encoding or "ascii"
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    lines = map(printable, status_lines(found, width))
    return "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)
