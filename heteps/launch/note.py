"""The uncaught error that a member ends with, handed to the launcher so that it shows one and not all."""

import json
import os
import traceback
from typing import NamedTuple, Self

from heteps.errors import HetepsError, JobFailed, LinkError


class Note(NamedTuple):
    summary: str
    traceback: str | None  # heteps's own errors need none
    doubt: int  # above 0 if it may only follow from another member's fault

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, HetepsError):
            return cls(str(error), None, _doubt(error))
        summary = f"{type(error).__name__}: {error}".strip(": ").splitlines()[0]
        return cls(summary, "".join(traceback.format_exception(error)).rstrip(), _doubt(error.__context__))

    @classmethod
    def read(cls, file: int) -> Self | None:
        """None until all of it has been written."""
        try:
            return cls(*json.loads(os.pread(file, os.fstat(file).st_size, 0)))
        except ValueError:
            return None

    def write(self, file: int) -> None:
        os.pwrite(file, json.dumps(self).encode(), 0)


def _doubt(error: BaseException | None) -> int:
    return 2 if isinstance(error, JobFailed) else 1 if isinstance(error, LinkError) else 0
