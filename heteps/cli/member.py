"""The entry point of each process of `heteps run`: `python -m heteps.cli.member LIFELINE CRASH SCRIPT ARG...`.

It runs the script as `heteps.cli.script` does, but writes an uncaught error to the open file CRASH, so that
the launcher shows one of them and not one for each worker. It dies with the launcher.
With `--server` in place of a script it runs `heteps server`.
Both files stay open across an `exec`, so that the process can start itself again with the same arguments.
"""

import ctypes
import os
import signal
import sys
import threading
from types import TracebackType

from heteps.cli import script
from heteps.launch.failures import CrashReport

_PR_SET_PDEATHSIG = 1


def main() -> None:
    lifeline, crash, command = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    threading.Thread(target=_die_with_launcher, args=(lifeline,), daemon=True).start()
    if sys.platform == "linux":  # a stopped process must run again to see that the launcher is gone
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))
    pid, before = os.getpid(), sys.excepthook

    def write_crash(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        error = error.with_traceback(script.of_script(frames))
        if os.getpid() == pid and isinstance(error, Exception | KeyboardInterrupt):
            CrashReport.of(error).write(crash)
        else:  # no error, or that of a forked child, which is its parent's business
            before(kind, error, error.__traceback__)

    sys.excepthook = write_crash
    if command[0] == "--server":
        from heteps.cli.app import app

        app(["server", *command[1:]])
    else:
        script.run(command)


def _die_with_launcher(lifeline: int) -> None:
    """The launcher holds the other end of the pipe and never writes, so this returns only when it is gone."""
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
