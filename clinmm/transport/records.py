"""A message body and at most one vector, as Flower records."""

from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray

from clinmm.transport.wire import Wire

MESSAGE_TYPE = "train"
MOST_BODY_CHARACTERS = 1_000_000
_RAW = "clinmm.raw"  # Little-endian words, without the copy and the header parser of NumPy's file format.

Body = TypeVar("Body", bound=Wire)


def pack(body: Wire, vector: NDArray[Any] | None = None) -> RecordDict:
    content = RecordDict({"body": ConfigRecord({"json": body.model_dump_json()})})
    if vector is not None:
        data = vector.astype(vector.dtype.newbyteorder("<"), copy=False).tobytes()
        content["vector"] = ArrayRecord({"vector": Array(vector.dtype.name, vector.shape, _RAW, data)})
    return content


def unpack(content: RecordDict, kind: type[Body], dtype: str) -> tuple[Body, NDArray[Any] | None]:
    """Raises ValueError unless the content is a body of this kind, with or without a vector of this type."""
    body, arrays = content.get("body"), content.get("vector")
    text = body.get("json") if isinstance(body, ConfigRecord) else None
    if not isinstance(text, str) or len(text) > MOST_BODY_CHARACTERS or len(content) != 1 + (arrays is not None):
        raise ValueError("not a clinmm message")
    if arrays is None:
        return kind.model_validate_json(text), None
    array = arrays.get("vector") if isinstance(arrays, ArrayRecord) else None
    if array is None or (array.dtype, array.stype) != (dtype, _RAW):
        raise ValueError("not a clinmm vector")
    return kind.model_validate_json(text), np.frombuffer(array.data, np.dtype(dtype).newbyteorder("<"))
