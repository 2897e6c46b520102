"""The commands that take a table to a checked study, run in this process."""

import re
import shlex

import polars as pl
import pytest
from typer.testing import CliRunner

from clinmm.check import check_sites
from clinmm.cli import app
from clinmm.data.labels import read_labels
from clinmm.data.store import find_sites
from clinmm.drafting import draft_study
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import parse_study


def imported(sources, options, out):
    """What `clinmm import table` prints. `options` is as typed in a shell."""
    sources = sources if isinstance(sources, list) else [sources]
    words = ["import", "table", *map(str, sources), *shlex.split(options), "--out", str(out)]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def refused(sources, options, out):
    with pytest.raises(ClinmmError) as caught:
        imported(sources, options, out)
    return str(caught.value)


def advice(text):
    """Each run of options that a message offers to be pasted."""
    return re.findall(r"(?:: | or )(--.*?)(?= or --|$)", text, re.MULTILINE)


def drafted(out):
    """The study drafted from the sites, and the errors that a check finds with it."""
    study = parse_study(draft_study(out, "study")[0], "draft")
    findings = check_sites(study, find_sites(out))["findings"]
    return study, [each["text"] for each in findings if each["level"] == "error"]


def events(out):
    return pl.concat([site.with_source_ids(shard) for site in find_sites(out) for shard in site.shards()])


def labels(out, name="died"):
    sites = [site for site in find_sites(out) if (site.path / "labels").exists()]
    return pl.concat([site.with_source_ids(read_labels(site, name)) for site in sites]).sort(pl.all())


def seen(out, patient, name="died"):
    """The code and value of each event that a patient's one prediction may see."""
    (now,) = labels(out, name).filter(subject_id=patient)["prediction_time"]
    known = events(out).filter((pl.col("time") <= now).fill_null(True), pl.col("code") != "VISIT", subject_id=patient)
    return sorted(known.select("code", "numeric_value").rows())
