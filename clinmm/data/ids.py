"""Patients' ids. MEDS wants integers, and hospitals have text such as `007` or `MRN-12`.

An id that is a plain integer is its own `subject_id`. Any other gets a negative one from its hash, and so the same one
in every import. The site keeps the text, to give it back in predictions and to find those who have opted out.
"""

from hashlib import blake2b
from pathlib import Path

SOURCE_IDS = Path("metadata", "source_ids.parquet")
FORMER_IDS = Path("metadata", "former_ids.parquet")
"""The ids of records that the source has merged into another. An opt-out under one of them still holds."""
ROWS_AS_PATIENTS = "row numbers, since whoever imported the table declared that no patient has more than one row"
"""Such ids shift when a row is added, so nothing that outlasts an import may name a patient by one."""


def hashed_id(text: str) -> int:
    return -1 - (int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1)
