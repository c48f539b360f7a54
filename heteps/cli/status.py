"""`heteps status`."""

from contextlib import closing
from typing import Annotated

from typer import Argument

from heteps.address import Address
from heteps.cli import options
from heteps.launch.report import as_json
from heteps.launch.tables import status_lines
from heteps.links.control import Control

_SECONDS = 5.0


def status(
    address: Annotated[str, Argument(metavar="HOST:PORT", help="Any server of the job.")],
    json: options.Json = False,
) -> None:
    """Show a running job's members and progress."""
    with closing(Control("heteps status", Address.parse_list(address), _SECONDS)) as control:
        found = control.ask({"op": "status"})["status"]
    print(as_json(found) if json else "\n".join(status_lines(found)))
