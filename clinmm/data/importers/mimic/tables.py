"""The events of each MIMIC-IV table, at the time when the record first held them."""

from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property

import polars as pl

from clinmm.data.importers.export import Column, Export, key, number, optional, plain_number, text, time
from clinmm.data.importers.mimic.items import ARTERIAL, BLOOD_GASES, SPECIMEN_TYPE
from clinmm.data.importers.stays import end_of_day

Events = Iterator[pl.DataFrame]
DICTIONARIES = ("d_items", "d_labitems", "d_icd_diagnoses", "d_icd_procedures")
_ITEM = "MIMIC/" + pl.col("itemid")
_SPECIMEN = pl.concat_str("subject_id", "specimen_id", separator=" ")
_STORED = pl.max_horizontal("charttime", "storetime")
_SYSTEMS = {
    "diagnoses_icd": {"9": "ICD9CM/", "10": "ICD10CM/"},
    "procedures_icd": {"9": "ICD9PROC/", "10": "ICD10PCS/"},
}
_GIVEN = r"(?i)^(delayed |partial )?(administered|started|restarted|applied)|applied new"


class Mimic:
    """The readers of MIMIC-IV's tables. `discharges` has the `discharge` time of each `subject_id` and `hadm_id`."""

    def __init__(self, export: Export, discharges: pl.DataFrame) -> None:
        self.export, self.job, self._discharges = export, export.job, discharges

    @cached_property
    def _labels(self) -> pl.DataFrame:
        labs = self.export.read_all("d_labitems", itemid=key, label=text, fluid=text)
        labs = labs.select("itemid", label=pl.concat_str("label", "fluid", separator=", ", ignore_nulls=True))
        labels = pl.concat([labs, self.export.read_all("d_items", itemid=key, label=text)])
        return labels.unique("itemid", keep="first").rename({"label": "description"})

    def _items(self, rows: pl.DataFrame, **columns: pl.Expr | str) -> pl.DataFrame:
        rows = rows.join(self._labels, on="itemid", how="left")
        return rows.select("subject_id", "description", **{"code": _ITEM, **columns})

    def _discharged(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.join(self._discharges, on=["subject_id", "hadm_id"], how="left")

    def coded(self, name: str) -> Events:
        """Yield diagnoses or procedures at discharge, since "ventilation for over 96 hours" tells what came later."""
        code = pl.col("icd_version").replace_strict(_SYSTEMS[name], default=None) + pl.col("icd_code")
        titles = self.export.read_all(
            f"d_icd_{name.removesuffix('_icd')}", icd_code=text, icd_version=key, long_title=text
        )
        titles = titles.select(code=code, description="long_title").unique("code", keep="first")
        for rows in self.export.read(name, subject_id=key, hadm_id=key, icd_code=text, icd_version=key):
            events = self._discharged(rows).select("subject_id", time="discharge", code=code)
            yield events.join(titles, on="code", how="left")

    def billed(self, name: str) -> Events:
        """Yield the CPT and HCPCS codes, at discharge."""
        code = pl.col("hcpcs_cd")
        code = pl.when(code.str.contains(r"^\d")).then("CPT4/" + code).otherwise("HCPCS/" + code)
        for rows in self.export.read(name, subject_id=key, hadm_id=key, hcpcs_cd=text):
            yield self._discharged(rows).select("subject_id", time="discharge", code=code)

    def labs(self, name: str) -> Events:
        """Yield the laboratory results, with the blood gases of arterial specimens under codes of their own."""
        is_gas = pl.col("itemid").is_in(BLOOD_GASES)
        is_arterial = is_gas & _SPECIMEN.is_in(self._arterial(name))
        code = pl.when(is_arterial).then(_ITEM + ARTERIAL).otherwise(_ITEM)
        yield from self._charted(name, code, specimen_id=key, comments=optional(text))

    def _arterial(self, name: str) -> pl.Series:
        """The arterial specimens. It takes a pass of its own, since a specimen's type may be in any row."""
        uncounted = copy(self.export)
        uncounted.job = replace(self.job, left_out=Counter())
        found = [pl.Series(dtype=pl.String)]
        for rows in uncounted.read(name, subject_id=key, specimen_id=key, itemid=key, value=text):
            arterial = rows.filter(pl.col("value").str.starts_with("ART"), itemid=SPECIMEN_TYPE)
            found.append(arterial.select(_SPECIMEN).to_series())
        return pl.concat(found).implode()

    def chart(self, name: str) -> Events:
        return self._charted(name, _ITEM)

    def _charted(self, name: str, code: pl.Expr, **more: Column) -> Events:
        words = pl.col("value").replace("___", None)  # The mark of removed text.
        value = pl.col("valuenum").fill_null(plain_number(pl.when(pl.col("valuenum").is_null()).then(words)))
        if "comments" in more:
            words = words.fill_null(pl.col("comments").replace("___", None))
        columns = {"itemid": key, "charttime": time, "storetime": time, "value": text, "valuenum": number, **more}
        for rows in self.export.read(name, subject_id=key, valueuom=text, **columns):
            words_only = pl.when(value.is_null()).then(words)
            yield self._items(
                rows, code=code, time=_STORED, numeric_value=value, text_value=words_only, unit="valueuom"
            )

    def outputs(self, name: str) -> Events:
        columns = {"itemid": key, "charttime": time, "storetime": time, "value": number, "valueuom": text}
        for rows in self.export.read(name, subject_id=key, **columns):
            yield self._items(rows, time=_STORED, numeric_value="value", unit="valueuom")

    def inputs(self, name: str) -> Events:
        """Yield an infusion's rate at its start. A dose with no rate is known only at its end."""
        infused = pl.col("rate").is_not_null()
        columns = {"starttime": time, "endtime": time, "amount": number, "amountuom": text, "rate": number}
        for rows in self.export.read(name, subject_id=key, itemid=key, rateuom=text, **columns):
            yield self._items(
                rows,
                time=pl.when(infused).then("starttime").otherwise(pl.max_horizontal("starttime", "endtime")),
                numeric_value=pl.coalesce("rate", "amount"),
                unit=pl.when(infused).then("rateuom").otherwise("amountuom"),
            )

    def interventions(self, name: str) -> Events:
        """Yield procedures at their start, without their `value`, which is how long they went on to last."""
        for rows in self.export.read(name, subject_id=key, itemid=key, starttime=time):
            yield self._items(rows, time="starttime")

    def prescriptions(self, name: str) -> Events:
        for rows in self.export.read(
            name, subject_id=key, starttime=time, drug=text, dose_val_rx=text, dose_unit_rx=text
        ):
            yield rows.select(
                "subject_id",
                time="starttime",
                code="MIMIC//prescription//" + pl.col("drug").str.to_lowercase(),
                description="drug",
                numeric_value=plain_number(pl.col("dose_val_rx")),
                unit="dose_unit_rx",
            )

    def administrations(self, name: str) -> Events:
        """Yield the doses that were given."""
        code = "MIMIC//administration//" + pl.col("medication").str.to_lowercase()
        for rows in self.export.read(
            name, subject_id=key, charttime=time, storetime=time, medication=text, event_txt=text
        ):
            rows = self.job.keep(
                rows, pl.col("event_txt").str.contains(_GIVEN), "rows of emar that record no dose given"
            )
            yield rows.select("subject_id", time=_STORED, code=code, description="medication")

    def cultures(self, name: str) -> Events:
        result = pl.concat_str("org_name", "ab_name", "interpretation", separator=", ", ignore_nulls=True)
        columns = dict.fromkeys(("test_name", "org_name", "ab_name", "interpretation"), text)
        for rows in self.export.read(name, subject_id=key, storedate=time, storetime=time, test_itemid=key, **columns):
            yield rows.select(
                "subject_id",
                time=pl.col("storetime").fill_null(end_of_day(pl.col("storedate"))),
                code="MIMIC//microbiology//" + pl.col("test_itemid"),
                description="test_name",
                text_value=result.replace("", None),
            )

    def outpatient(self, name: str) -> Events:
        """Yield the results of the table `omr`, with a blood pressure split into its two numbers."""
        code, value = "MIMIC//omr//" + pl.col("result_name"), pl.col("result_value")
        for rows in self.export.read(name, subject_id=key, chartdate=time, result_name=text, result_value=text):
            rows = rows.with_columns(time=end_of_day(pl.col("chartdate")), description="result_name")
            is_pressure = value.str.contains(r"^\d+/\d+$").fill_null(False)
            words = pl.when(plain_number(value).is_null()).then(value)
            yield rows.filter(~is_pressure).with_columns(code=code, numeric_value=plain_number(value), text_value=words)
            for place, part in enumerate(("//systolic", "//diastolic")):
                reading = plain_number(value.str.split("/").list.get(place, null_on_oob=True))
                yield rows.filter(is_pressure).with_columns(code=code + part, numeric_value=reading)

    def notes(self, name: str) -> Events:
        written = pl.when(pl.col("storetime").is_null()).then(end_of_day(pl.col("charttime"))).otherwise(_STORED)
        known = pl.max_horizontal(written, "discharge") if name == "discharge" else written
        for rows in self.export.read(name, subject_id=key, hadm_id=key, charttime=time, storetime=time, text=text):
            yield self._discharged(rows).select(
                "subject_id", time=known, code=pl.lit(f"NOTE//{name}"), text_value="text"
            )

    def radiographs(self, name: str) -> Events:
        """Yield the path of each chest X-ray. Its `StudyTime` is a number that reads HHMMSS.fff."""
        clock = pl.col("studytime").floor().cast(pl.Int64)
        since_midnight = pl.duration(hours=clock // 10000, minutes=clock // 100 % 100, seconds=clock % 100)
        taken = (pl.col("studydate") + since_midnight).fill_null(end_of_day(pl.col("studydate")))
        patient, folder = pl.col("subject_id"), self.export.files[name][0].resolve().parent / "files"
        path = pl.format(
            "{}/p{}/p{}/s{}/{}.jpg", pl.lit(str(folder)), patient.str.head(2), patient, "study_id", "dicom_id"
        )
        code = pl.concat_str(pl.lit("IMAGE//chest_xray"), "viewposition", separator="//", ignore_nulls=True)
        columns = {"study_id": key, "dicom_id": text, "studydate": time, "studytime": number, "viewposition": text}
        for rows in self.export.read(name, subject_id=key, **columns):
            yield rows.select("subject_id", time=taken, code=code, text_value=path)


TABLES: dict[str, Callable[[Mimic, str], Events]] = {
    "diagnoses_icd": Mimic.coded,
    "procedures_icd": Mimic.coded,
    "hcpcsevents": Mimic.billed,
    "labevents": Mimic.labs,
    "microbiologyevents": Mimic.cultures,
    "omr": Mimic.outpatient,
    "prescriptions": Mimic.prescriptions,
    "emar": Mimic.administrations,
    "chartevents": Mimic.chart,
    "outputevents": Mimic.outputs,
    "inputevents": Mimic.inputs,
    "procedureevents": Mimic.interventions,
    "discharge": Mimic.notes,
    "radiology": Mimic.notes,
    "mimic_cxr_metadata": Mimic.radiographs,
}
