"""The codes and paths that MEDS fixes. Its own package has them too, but takes a tenth of a small command to import."""

BIRTH = "MEDS_BIRTH"
DEATH = "MEDS_DEATH"
DATA_FOLDER = "data"
CODES_FILE = "metadata/codes.parquet"
