"""The form of what a shard may be asked. A header is checked here before anything acts on it."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, Strict, StrictBool, StrictBytes, ValidationError, model_validator

from heteps.errors import ProtocolError
from heteps.message import Header

Count = Annotated[int, Strict(), Field(ge=0, le=1 << 62)]
Small = Annotated[int, Strict(), Field(ge=0, lt=1 << 31)]
Text = Annotated[str, Strict(), Field(max_length=256)]


class _FromWorker(BaseModel):
    job: Text
    plan: Count
    shard: Count
    worker: Text
    incarnation: Count
    token: Text
    sequence: Count


class _Transfer(_FromWorker):
    windows: list[tuple[Count, Count, Count]]  # a section, a row and an offset


class _Rows(_FromWorker):
    rows: list[tuple[Text, Count]]  # a table, and how many of its keys


class _Scan(_FromWorker):
    table: Text
    buckets: list[tuple[Count, Count]]
    below: Count


class _Push(_FromWorker):
    optimizer: Count
    sections: list[Count]
    rate: Annotated[float, Strict(), Field(allow_inf_nan=False)]
    examples: Small
    weight: Small
    pulled_at: Count
    ahead: StrictBool
    corrections: list[tuple[Count, Count, Count]] = []
    rows: list[tuple[Text, Count]] = []
    number: Count = Field(-1, alias="pass")
    ranges: list[tuple[Count, Count]] = []
    counted: Count = 0
    round: tuple[Count, Count] = (0, 0)
    metrics: StrictBytes = b""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.ranges) != (self.number >= 0) or ("round" in self.model_fields_set and not self.ranges):
            raise ValueError("`pass`, `ranges` and `round` do not go together")
        if len(self.metrics) % 8 or (self.round[1] and not self.examples and self.sections):
            raise ValueError("its metrics or examples are impossible")
        return self


_FORMS: dict[str, type[BaseModel]] = {"push": _Push, "pull": _Transfer, "assign": _Transfer}
_FORMS |= {"rows": _Rows, "put": _Rows, "scan": _Scan}
OF_WORKERS = tuple(_FORMS)
READS = ("pull", "rows", "scan")


def check(header: Header) -> None:
    try:
        _FORMS[header["op"]].model_validate(header)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join(map(str, problem["loc"])) or "header"
        raise ProtocolError(f"A {header['op']} is malformed: {where}: {problem['msg']}.") from None
