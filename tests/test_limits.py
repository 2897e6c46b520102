"""Small inputs that ask for much. Each is read, or refused with its limit, in under 2 GB and 10 s of CPU."""

import base64
import gzip
import json
import os
import random
import re
import subprocess
import sys

import pytest

from clinmm.data.importers.recipe import Recipe
from clinmm.data.mapping.file import read_mapping
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import load_study, parse_study
from clinmm_client.policy import read_policy

MOST_BYTES, MOST_SECONDS = 2e9, 10
DOTTED = "a." * 100_000 + "a"


MEASURED = """
import atexit, resource
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))  # These two only protect the machine from a failure.
resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
atexit.register(lambda: print(open("/proc/self/status").read()))  # getrusage would count the parent's memory.
from clinmm.cli import main
main()
"""


def capped(*arguments):
    """What a command prints, and whether it succeeded."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "2"}
    before = sum(os.times()[2:4])
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    seconds = sum(os.times()[2:4]) - before
    peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", done.stdout)[1])
    print(f"{seconds:.1f} s, {peak / 1e6:.0f} MB")
    assert "Traceback" not in done.stderr
    assert (seconds < MOST_SECONDS, peak < MOST_BYTES) == (True, True)
    return " ".join((done.stderr + done.stdout).split()), done.returncode == 0


READERS = {
    "study": load_study,
    "saved study": lambda path: parse_study(path.read_text(), "The coordinator's model"),
    "mapping": lambda path: read_mapping(path.parent),
    "recipe": Recipe.read,
    "policy": read_policy,
}
PAST_A_LIMIT = {
    "key": ("a." * 40_000 + "a = 1", "32 levels"),
    "quoted key": ('"a\\"" . \'b\\\' . ' * 5000 + "a = 1", "32 levels"),
    "heading": ("[" + "a." * 40_000 + "a]", "32 levels"),
    "key after texts": ('x = """\n"a\\""""" # \'\'\'\ny = \'\'\'"""\'\'\'\'\n' + "a." * 40_000 + "a = 1", "32 levels"),
    "lists": ("a = " + "[" * 40_000 + "]" * 40_000, "32 levels"),
    "keys in tables": ("a = " + "{ a.a.a.a.a.a = " * 6 + "1" + "}" * 6, "32 levels"),
    "number": ("name = 0x" + "f" * 80_000, "1,000 characters"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_every_toml_file_has_the_same_limits(tmp_path, reader, case):
    text, limit = PAST_A_LIMIT[case]
    (path := tmp_path / "mapping.toml").write_text(text)
    with pytest.raises(ClinmmError, match=f"limit of {limit}"):
        READERS[reader](path)


def test_dots_and_brackets_in_texts_and_comments_are_not_levels(tmp_path):
    noise = "1.2.[{" * 30
    (tmp_path / "mapping.toml").write_text(
        f'"\\"{noise}" = "age" # {noise}\n\'{noise}\' = """\n{noise}"""\n'
        + "".join(f"a{number} = {{ to = 'age', if_below = 1.5 }}\n" for number in range(50))
    )
    assert len(read_mapping(tmp_path).entries) == 52


def test_a_setting_has_them_too():
    for setting in (f"{DOTTED}=1", f"name={{ {DOTTED} = 1 }}"):
        with pytest.raises(ClinmmError, match="--set"):
            load_study("demo", [setting])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: f"{DOTTED} = 1", "limit of 32 levels"),
        (lambda: "a = [" + "1," * 2_400_000 + "]", "limit of 600,000"),
        (lambda: "".join(f"[k{number}{'.a' * 30}]\n" for number in range(9000)), "unknown key k0"),
        (lambda: "".join(f"key{number} = 1\n" for number in range(190_000)), "unknown key key0"),
        (lambda: "[features]\n" + "".join(f"f{number} = {{}}\n" for number in range(140_000)), "more"),
    ],
    ids=["dotted key", "values", "headings", "unknown keys", "features"],
)
def test_a_study_file(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text())
    printed, worked = capped("plan", tmp_path / "study.toml", "--sites=4")
    assert (message in printed, worked) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("training.rounds=10000 privacy.epsilon=100", None),
        ("training.rounds=10000 privacy.epsilon=100 training.local_steps=6 privacy.delta=1e-10", None),
        ("training.rounds=10000 privacy.epsilon=100 training.sampling_rate=1e-4", None),
        ("training.rounds=10000 privacy.epsilon=0.05 training.local_steps=6 privacy.delta=0.01", None),
        ("training.rounds=1 privacy.epsilon=100 training.sampling_rate=1e-4 privacy.delta=1e-10", None),
        ("training.rounds=10000 privacy.epsilon=100 training.local_steps=1000", "limit of 200,000"),
    ],
)
def test_extreme_privacy_settings(settings, message):
    """A site derives its plan with the same function."""
    printed, worked = capped("plan", "icu-mortality", "--sites=4", *(f"--set={each}" for each in settings.split()))
    assert worked if message is None else message in printed, printed


def note(data):
    attachment = {"contentType": "text/plain", "data": "DATA"}
    note = {"resourceType": "DocumentReference", "subject": {"reference": "Patient/1"}, "date": "2024-01-01"}
    return json.dumps(note | {"content": [{"attachment": attachment}]}).encode().replace(b"DATA", data)


def varied(part, size):
    """Bytes that repeat `part`, with enough else among them to pack like an export."""
    bits = random.Random(0).getrandbits
    others = (b"%d," % bits(64) for _ in range(size // 1000))
    return (part * (980 // len(part))).join(others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b'{"resourceType":"Basic","extension":[' + b"{}," * 60_000_000 + b"{}]}", "limit of 500 times"),
        (lambda: b"{}\n" * 60_000_000, "limit of 500 times"),
        (lambda: b'{"resourceType":"Basic","extension":[' + varied(b"{},", 180_000_000) + b"0]}", "5,000,000 values"),
        (lambda: b'{"resourceType":"Basic","extension":[' + varied(b'{"a":{}},', 14_000_000) + b"0]}", None),
        (lambda: note(base64.b64encode(varied(b"Well. ", 135_000_000) + "\N{PILL}".encode())), "20,000,000 bytes"),
        (lambda: '{"resourceType":"Basic","text":"\N{PILL}'.encode() + varied(b"a", 180_000_000) + b'"}', "emoji"),
        (lambda: '{"resourceType":"Basic","text":"\N{EURO SIGN}'.encode() + varied(b"a", 180_000_000) + b'"}', None),
    ],
    ids=["objects", "lines", "varied objects", "objects within the limit", "note", "emoji", "text"],
)
def test_a_gzipped_fhir_resource(tmp_path, content, message):
    (export := tmp_path / "export").mkdir()
    (export / "Patient.ndjson").write_text('{"resourceType":"Patient","id":"1","gender":"male"}')
    (export / "large.ndjson.gz").write_bytes(gzip.compress(content(), 4))
    printed, worked = capped("import", "fhir", export, "--out", tmp_path / "sites")
    assert worked if message is None else message in printed, printed
