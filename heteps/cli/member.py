"""What every process of `heteps run` starts in: `python -m heteps.cli.member LIFELINE NOTE SCRIPT ARG...`.

It runs the script as `python SCRIPT ARG...` would, but writes an uncaught error to the file NOTE, so that the
launcher shows one of them and not one for each worker. It dies with the launcher.
With `--server` in place of a script it runs `heteps server`.
"""

import json
import os
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import TracebackType

from heteps.errors import HetepsError, JobFailed, LinkError


def main() -> None:
    lifeline, note, *command = sys.argv[1:]
    os.set_inheritable(int(lifeline), False)
    threading.Thread(target=_die_with_launcher, args=(int(lifeline),), daemon=True).start()

    def write_note(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__):
            frames = frames.tb_next
        plain = isinstance(error, HetepsError)
        text = str(error) if plain else "".join(traceback.format_exception(kind, error, frames)).rstrip()
        # An error that may only follow from another member's is shown if there is no better one.
        doubt = 2 if isinstance(error, JobFailed) else 1 if isinstance(error, LinkError) else 0
        Path(note).write_text(json.dumps({"text": text, "plain": plain, "doubt": doubt}))

    sys.excepthook = write_note
    if command[0] == "--server":
        from heteps.cli.main import app

        app(["server", *command[1:]])
    else:
        sys.argv = command
        sys.path.insert(0, str(Path(command[0]).resolve().parent))
        runpy.run_path(command[0], run_name="__main__")


def _die_with_launcher(lifeline: int) -> None:
    """The launcher holds the other end of the pipe and never writes, so this returns only when it is gone."""
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
