"""OMOP's visits and their details, as stays in hospital and in intensive care, emergencies, and the rest."""

from collections.abc import Iterator

import polars as pl

from clinmm.data.importers.encounters import (
    DEATH,
    INTENSIVE_CARE,
    NOT_DEATH,
    NOT_INTENSIVE_CARE,
    OVERNIGHT,
    Setting,
    Timeline,
)
from clinmm.data.importers.export import Export, key, optional, text
from clinmm.data.importers.omop.concepts import CONCEPT, Concepts
from clinmm.data.importers.omop.times import best_time, time_columns

_SETTINGS = {
    # Non-hospital institution, skilled nursing facility. Only the site can say whether a study means these.
    Setting.UNKNOWN: [42898160, 8863],
    # Emergency room visit, the place, and its critical care.
    Setting.EMERGENCY: [9203, 8870, 581381],
    # Intensive care and its two facilities; SNOMED's unit, and the medical, surgical, cardiac, trauma and neurological.
    Setting.ICU: [32037, 581379, 581382, 4148981, 40481392, 4305366, 4149943, 763903, 4148496],
    # Inpatient, emergency and inpatient, inpatient hospital, hospital, observation room, cardiac ward, nursery,
    # psychiatric, rehabilitation. The vocabulary puts the cardiac ward under intensive care, but sources do not.
    Setting.HOSPITAL: [9201, 262, 8717, 38004515, 581385, 581383, 581384, 8971, 8920],
    Setting.DAY_SURGERY: [8883],
    # Outpatient, its hospital, its critical care, clinic, office, home, laboratory, pharmacy, ambulance, telehealth.
    Setting.OUTPATIENT: [9202, 8756, 581380, 38004207, 581477, 581476, 32036, 581458, 581478, 5083],
}
"""A concept that is not listed has the first setting that lists one of its ancestors."""
_LISTED = {concept: setting.value for setting, concepts in _SETTINGS.items() for concept in concepts}
_STILL_PATIENT, _DIED = 32220, [4216643, 434489, 4306655]  # Patient died, Dead, Death.
_LEFT_ALIVE = [8536, 581476, 8863, 8546]  # Home, home visit, skilled nursing facility, hospice.
_DISCHARGED_TO = ("discharge_to", "discharged_to")  # In CDM 5.3 and 5.4.
_VISIT = ["subject_id", "visit_occurrence_id"]
_setting = pl.col("setting")


class Visits:
    """The reader of OMOP's visits.

    After `read` has been read to its end, `timeline.hospital` has the stays, and `ends` has the end of each visit that
    is a stay or lasts for days.
    """

    def __init__(self, export: Export, concepts: Concepts, listed: pl.Expr) -> None:
        self._export, self._concepts, self._listed = export, concepts, listed
        self._care_sites = self._read_care_sites()
        self._inherited = self._read_inherited()
        self.timeline = Timeline(export.job)
        self.ends = pl.Schema({**dict.fromkeys(_VISIT, pl.String()), "end": pl.Datetime("us")}).to_frame()

    def with_sites(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add `site`, and the name and `place_of_service` of the row's `care_site`."""
        rows = rows.join(self._care_sites, on="care_site_id", how="left")
        by = self._export.job.site_by
        return rows.with_columns(site="state" if by == "state" else pl.coalesce(by or "care_site", "care_site_id"))

    def read(self, deaths: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the events of visits, of stays and of `DEATHS`."""
        ends, admitted = [self.ends], [self.ends.rename({"end": "start"})]
        for details in self._visits("visit_detail", "visit_detail"):
            details = self._with_care_site_icu(details)
            is_ward = (_setting == Setting.HOSPITAL) | pl.col("care_site").str.contains(r"(?i)\bobservation\b")
            admitted.append(details.filter((_setting == Setting.ICU) | (is_ward & OVERNIGHT)).select(*_VISIT, "start"))
            yield from self.timeline.add(self._units(details))
        inpatients = pl.concat(admitted).group_by(_VISIT).agg(inpatient=pl.col("start").min())
        for visits in self._visits("visit_occurrence", "visit"):
            visits = visits.join(inpatients, on=_VISIT, how="left")
            visits = visits.with_columns(admitted=pl.col("inpatient") <= pl.coalesce("end", "inpatient"))
            is_stay = _setting.is_in([Setting.HOSPITAL, Setting.ICU, Setting.EMERGENCY]) | pl.col("admitted")
            ends.append(visits.filter(is_stay | OVERNIGHT).select(self.ends.columns))
            yield from self.timeline.add(visits.filter(_setting == Setting.ICU))
            yield from self.timeline.add(visits.with_columns(_setting.replace(Setting.ICU, Setting.HOSPITAL)))
        yield from self.timeline.close(deaths)
        self.ends = pl.concat(ends).group_by(_VISIT).max()

    def _with_care_site_icu(self, details: pl.DataFrame) -> pl.DataFrame:
        """The details, set to intensive care where the care site shows that and the concept does not."""
        by_service = self._settings(details["place_of_service"]) == Setting.ICU
        by_name = _setting.is_in([Setting.HOSPITAL, Setting.UNKNOWN]) & _is_intensive(pl.col("care_site"))
        return details.with_columns(setting=pl.when(by_name | by_service).then(pl.lit(Setting.ICU)).otherwise(_setting))

    def _units(self, details: pl.DataFrame) -> pl.DataFrame:
        place = pl.coalesce("care_site", "care_site_id")
        says_more = (
            _setting.is_in([Setting.ICU, Setting.UNKNOWN]) | (_setting == Setting.HOSPITAL) & place.is_not_null()
        )
        details = self._export.job.keep(details, says_more, "rows of visit_detail that name no unit of a hospital")
        return details.with_columns(
            setting=pl.when(_setting == Setting.ICU).then(_setting).otherwise(pl.lit(Setting.UNIT)),
            kind=pl.concat_str("kind", place, separator="//", ignore_nulls=True),
        )

    def _visits(self, table: str, stem: str) -> Iterator[pl.DataFrame]:
        went_to, words = ([f"{start}_{part}" for start in _DISCHARGED_TO] for part in ("concept_id", "source_value"))
        columns = dict.fromkeys((f"{stem}_concept_id", f"{stem}_type_concept_id", *went_to), CONCEPT)
        columns |= dict.fromkeys((f"{stem}_source_value", *words), optional(text))
        columns |= {"person_id": key, "visit_occurrence_id": key, "care_site_id": optional(key)}
        # The end of a visit that goes on is filled with the day of the export.
        goes_on = pl.any_horizontal(pl.col(f"{stem}_type_concept_id", *went_to) == _STILL_PATIENT)
        disposition, said = pl.coalesce(went_to), pl.coalesce(words)
        died = disposition.is_in(_DIED) | said.str.contains(DEATH) & ~said.str.contains(NOT_DEATH)
        # Some sources put the visit's number in its source value.
        own = pl.col(f"{stem}_source_value")
        own = pl.when(pl.col("concept").is_null() & ~own.str.contains(r"\d{5}")).then(own)
        for rows in self._export.read(table, **columns, **time_columns(f"{stem}_start", f"{stem}_end")):
            rows = self.with_sites(rows).rename({"person_id": "subject_id", f"{stem}_concept_id": "concept"})
            rows = self._export.job.keep(rows, self._listed, f"rows of {table} of an unlisted patient")
            yield rows.with_columns(
                start=best_time(f"{stem}_start"),
                end=pl.when(~goes_on.fill_null(False)).then(best_time(f"{stem}_end")),
                died=pl.when(died).then(True).when(disposition.is_in(_LEFT_ALIVE)).then(False),
                setting=self._settings(rows["concept"]),
                kind=pl.concat_str(pl.col("concept").fill_null(0), own, separator="//", ignore_nulls=True),
                description=self._concepts.find(rows["concept"])["name"],
            )

    def _settings(self, concepts: pl.Series) -> pl.Series:
        ids = concepts.drop_nulls().unique()
        named = self._concepts.find(ids).select(_is_intensive(pl.col("name"))).to_series()
        settings = {
            concept: _LISTED.get(concept) or (Setting.ICU.value if is_intensive else self._inherited.get(concept))
            for concept, is_intensive in zip(ids, named, strict=True)
        }
        return concepts.replace_strict(settings, default=None, return_dtype=pl.String).fill_null(Setting.UNKNOWN.value)

    def _read_inherited(self) -> dict[int, str]:
        pairs, order = self._concepts.ancestry("ancestor", pl.Series(list(_LISTED))), list(_LISTED)
        return {
            child: _LISTED[parent] for parent, child in sorted(pairs.rows(), key=lambda pair: -order.index(pair[0]))
        }

    def _read_care_sites(self) -> pl.DataFrame:
        export, by_state = self._export, self._export.job.site_by == "state"
        columns = {"care_site_name": optional(text), "location_id": optional(key)}
        sites = export.read_all("care_site", care_site_id=key, place_of_service_concept_id=CONCEPT, **columns)
        sites = export.deduplicated("care_site", sites, "care_site_id")
        # The table also has every patient's address, so only the care sites' rows are kept.
        places = [pl.DataFrame(schema={"location_id": pl.String, "state": pl.String})]
        for rows in export.read("location", location_id=key, state=text) if by_state else ():
            places.append(rows.join(sites, on="location_id", how="semi"))
        sites = sites.join(pl.concat(places).unique("location_id", keep="first"), on="location_id", how="left")
        return sites.select(
            "care_site_id", "state", care_site="care_site_name", place_of_service="place_of_service_concept_id"
        )


def _is_intensive(names: pl.Expr) -> pl.Expr:
    return (names.str.contains(INTENSIVE_CARE) & ~names.str.contains(NOT_INTENSIVE_CARE)).fill_null(False)
