"""The base classes of stored results. Reading a file validates it once."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import FORMAT, read_json, write_json


class Record(BaseModel):
    """A frozen part of a stored file. A key that an earlier format lacks has a default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class StoredFile(Record):
    FORMAT: ClassVar[int] = FORMAT
    """The version that `write` gives a file. `read` takes that or any earlier one."""

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path, cls.FORMAT)
        del content["format"]
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
            raise altered(path, cause.replace("Value error, ", "")) from None

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(exclude_unset=True), self.FORMAT)


def altered(path: Path, cause: str) -> ClinmmError:
    """Return the error for a file that does not hold what clinmm writes."""
    return ClinmmError(
        f"{path}: altered, or not from a study that this clinmm knows ({cause:.300}). "
        "Copy it again from the run or the export that made it."
    )
