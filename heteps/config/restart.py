"""Starting this process's script again from its first line, as a worker must after its job has rolled back.

Importing `heteps` imports this, which notes how the process has started before the script changes much of that.
"""

import atexit
import os
import sys

from heteps.errors import HetepsError, RolledBack

_PID, _ENVIRONMENT = os.getpid(), dict(os.environ)
try:
    _FOLDER = os.getcwd()
except OSError:  # it has been removed
    _FOLDER = os.curdir
_due = False


class Restart(BaseException):
    """The exception that unwinds a script which is to start again. It passes `except Exception`, as SystemExit does."""


def unwinding(reason: RolledBack) -> BaseException:
    """The exception to raise. If the script ends with it, or with one that it has caused, it is executed again.

    A prompt, a notebook or a forked child has no script of its own, and gets an ordinary error.
    """
    script = getattr(sys.modules["__main__"], "__file__", "")
    if os.getpid() != _PID or hasattr(sys, "ps1") or not os.path.isfile(script):
        return HetepsError(f"{reason} Start it again, with the same command.")

    def hook(*exception: object) -> None:
        global _due
        _due = True
        print(f"heteps: {reason}", file=sys.stderr)

    sys.excepthook = hook
    return Restart(str(reason))


@atexit.register  # early, so that it runs after the script's own exit handlers
def _execute_again() -> None:
    if _due and os.getpid() == _PID:
        sys.stdout.flush()
        sys.stderr.flush()
        os.chdir(_FOLDER)
        os.execve(sys.executable, sys.orig_argv, _ENVIRONMENT)
