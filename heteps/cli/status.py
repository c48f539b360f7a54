"""`heteps status`."""

from contextlib import closing
from typing import Annotated

from typer import Argument

from heteps.address import Address
from heteps.cli import options
from heteps.errors import HetepsError
from heteps.launch.report import as_json
from heteps.launch.tables import status_lines
from heteps.links.control import Control, locate

_SECONDS = 5.0


def status(
    address: Annotated[str, Argument(metavar="HOST:PORT", help="Any server of the job.")],
    json: options.Json = False,
) -> None:
    """Show a running job's members and progress."""
    coordinator = locate(Address.parse_list(address), _SECONDS)
    if coordinator is None:
        raise HetepsError(f"No job answers at {address}. Use the address that its first server printed.")
    with closing(Control("heteps status", coordinator, _SECONDS)) as control:
        found = control.ask_once({"op": "status"})["status"]
    print(as_json(found) if json else "\n".join(status_lines(found)))
