"""One timeline for each person, from a source that has only minutes since each admission to a unit."""

from collections.abc import Iterator
from datetime import timedelta

import meds
import polars as pl

from clinmm.data.cohort import PERIOD_END, PERIOD_START, UNTIMED
from clinmm.data.importers.export import Export, key, number, optional, text
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.source import ADMISSION
from clinmm.data.importers.stays import start_and_end_events
from clinmm.study.features import HOURS_IN

BETWEEN_STAYS = timedelta(days=91)
"""eICU does not say how far apart a person's hospital stays were. Each is an observation period of its own."""
OF_HOSPITALS = ("region", "teachingstatus", "numbedscategory")
_HOSPITAL_STAY = ("subject_id", "patienthealthsystemstayid")
_TEACHING = {"t": "teaching", "f": "non-teaching"}


def minutes(offset: pl.Expr) -> pl.Expr:
    """An offset in minutes as a duration, to the nearest second."""
    return pl.duration(seconds=(offset * 60).round().cast(pl.Int64), time_unit="us")


def unit_stays(export: Export) -> pl.DataFrame:
    """The table `patient`, with `subject_id`, `site`, and the `start` from which a stay's offsets count."""
    stays = export.read_all(
        "patient",
        **dict.fromkeys(("patientunitstayid", "patienthealthsystemstayid", "hospitalid"), key),
        **dict.fromkeys(("uniquepid", "gender", "hospitaldischargestatus", "unitdischargestatus"), text),
        **dict.fromkeys(("hospitaladmitoffset", "hospitaldischargeoffset", "unitdischargeoffset"), number),
        **dict.fromkeys(("admissionheight", "admissionweight", "dischargeweight"), optional(number)),
        age=_age,
        hospitaldischargeyear=optional(number),
        unittype=optional(text),
        wardid=optional(key),
    )
    stays = export.deduplicated("patient", stays, "patientunitstayid")
    placed = pl.all_horizontal(pl.col("uniquepid", "patienthealthsystemstayid", "hospitaladmitoffset").is_not_null())
    stays = export.job.keep(stays, placed, "rows of patient with no person, hospital stay or time of admission")
    in_hospital, in_unit = (pl.col(f"{place}dischargestatus").str.to_lowercase() for place in ("hospital", "unit"))
    stays = _with_sites(export, stays).with_columns(
        subject_id="uniquepid",
        start=-minutes(pl.col("hospitaladmitoffset")),
        died=(in_hospital == "expired").fill_null(pl.when(in_unit == "expired").then(True)),
        died_in_unit=in_unit == "expired",
    )
    stays = stays.with_columns(
        end=pl.col("start") + minutes(pl.col("unitdischargeoffset")),
        discharge=pl.col("start") + minutes(pl.col("hospitaldischargeoffset")),
    )
    stays = stays.join(_admissions(stays), on=_HOSPITAL_STAY)
    return stays.with_columns(pl.col("start", "end", "discharge") + pl.col("admission")).sort("subject_id", "start")


def _age(rows: Rows, column: str) -> pl.Series:
    """The column as ages, with `> 89` as 90."""
    return rows.number(column) + rows.text(column).str.starts_with(">")


def _with_sites(export: Export, stays: pl.DataFrame) -> pl.DataFrame:
    column = export.job.site_by
    if column in OF_HOSPITALS:
        export.require("hospital", f"--site-by {column}")
        hospitals = export.read_all("hospital", hospitalid=key, **{column: text})
        stays = stays.join(export.deduplicated("hospital", hospitals, "hospitalid"), on="hospitalid", how="left")
    site = {
        None: pl.lit(None, pl.String),
        "hospital": "hospital-" + pl.col("hospitalid"),
        "teachingstatus": pl.col("teachingstatus").str.head(1).str.to_lowercase().replace(_TEACHING),
        "numbedscategory": pl.col("numbedscategory").str.replace_many(["<", ">="], ["under ", "from "]) + " beds",
    }
    return stays.with_columns(site=site[column] if column in site else pl.col(column or ""))


def _admissions(stays: pl.DataFrame) -> pl.DataFrame:
    """A start for each hospital stay. They are ordered by year and age, and one that ended in death goes last."""
    spans = stays.group_by(_HOSPITAL_STAY).agg(
        pl.col("died", "hospitaldischargeyear", "age").max(),
        first=pl.min_horizontal(pl.col("start").min(), timedelta(0)),
        last=pl.max_horizontal(pl.col("start", "end", "discharge").max(), timedelta(0)),
    )
    died = pl.col("died")
    spans = spans.sort(died.fill_null(False), died.is_null(), "hospitaldischargeyear", "age", *_HOSPITAL_STAY)
    length = pl.col("last") - pl.col("first") + BETWEEN_STAYS
    before = (length.cum_sum() - length).over("subject_id")
    return spans.select(*_HOSPITAL_STAY, admission=ADMISSION + before - pl.col("first"))


def stay_events(stays: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Births, sexes, admissions, discharges, deaths and observation periods."""
    lived = minutes(pl.when(pl.col("age") >= 0).then("age") * HOURS_IN["a"] * 60)
    births = stays.select("subject_id", time=pl.col("start") - lived, code=pl.lit(meds.birth_code))
    yield births.drop_nulls().unique("subject_id", keep="first")
    sex = pl.col("gender").str.to_lowercase().replace_strict({"male": "GENDER//M", "female": "GENDER//F"}, default=None)
    yield stays.select("subject_id", code=sex).drop_nulls().unique("subject_id", keep="first")
    yield from start_and_end_events(stays, "ICU")

    hospital = stays.group_by(_HOSPITAL_STAY).agg(
        pl.col("died").max(),
        pl.col("site").first(),
        start=pl.col("admission").first(),
        end=pl.col("discharge").max(),
        first_seen=pl.min_horizontal(pl.col("admission", "start").min()),
        last_seen=pl.max_horizontal(pl.col("start", "end").max()),
        in_unit=pl.when(pl.col("died_in_unit").last()).then(pl.col("end").last()),
    )
    yield hospital.select("subject_id", time="first_seen", code=pl.lit(PERIOD_START))
    yield hospital.select("subject_id", time=pl.max_horizontal("end", "last_seen"), code=pl.lit(PERIOD_END))
    # A stay with an outcome but no time of discharge ends, for that outcome alone, when the patient was last seen.
    is_untimed = pl.col("end").is_null() & pl.col("died").is_not_null()
    untimed = hospital.filter(is_untimed)
    yield untimed.select("subject_id", time="last_seen", code=pl.lit(f"HOSPITAL_DISCHARGE//{UNTIMED}"))
    death = pl.min_horizontal(pl.coalesce("end", "last_seen"), "in_unit")
    deaths = hospital.filter("died").select("subject_id", time=death)
    yield deaths.drop_nulls().with_columns(code=pl.lit(meds.death_code))
    # A discharge would say that the patient survived, so a last stay of unknown outcome is left open.
    is_last = pl.col("start") == pl.col("start").max().over("subject_id")
    yield from start_and_end_events(
        hospital.with_columns(end=pl.when(pl.col("died").is_not_null() | ~is_last).then("end")), "HOSPITAL"
    )
