"""Deaths in hospital, put in one order with their discharges whichever tool wrote the events."""

from datetime import time, timedelta

import polars as pl

from clinmm.data.codes import matches
from clinmm.study.meds_names import DEATH

_DIED = r"(?i)^(HOSPITAL|ICU)_DISCHARGE//(.*//)?(PATIENT )?(DIED|DEAD|DEATH|DECEASED|EXP(IRED)?)\b"
_ALIVE = r"(?i)//.*\b(ALIVE|HOME|HOSPICE|HOSPITAL|FACILITY|NURSING|SNF|REHAB\w*|TRANSFER\w*|CARE|ADVICE|AMA)\b"
"""A discharge that says where the patient went."""
_DAY, _LAST_SECOND = timedelta(days=1), time(23, 59, 59)


def with_deaths_in_their_stays(events: pl.DataFrame) -> pl.DataFrame:
    """The timed events, with one time of death for each patient who died, which is never after its own stay's end.

    - A discharge such as `HOSPITAL_DISCHARGE//DIED` is a death, whether or not there is a `MEDS_DEATH` too. If the
      death has a time of day up to a day later, the stay ends then.
    - A death at the first or the last second of a day has only a date. It is at that day's last discharge from
      hospital or, if the patient left for somewhere else, at the end of the day.
    """
    code, moment, death = pl.col("code"), pl.col("time"), pl.col("death")
    is_death, is_fatal = matches([DEATH]), code.str.contains(_DIED)
    recorded = events.filter(is_death).group_by("subject_id").agg(death=moment.min())
    others = events.filter(~is_death).join(recorded, on="subject_id", how="left")
    is_a_date = (death.dt.time() == time()) | (death.dt.time() >= _LAST_SECOND)
    goes_on = is_fatal & ~is_a_date & death.is_between(moment, moment + _DAY)
    others = others.with_columns(time=pl.when(goes_on).then(death).otherwise(moment))

    that_day = others.filter(matches(["HOSPITAL_DISCHARGE"]), is_a_date, moment.dt.date() == death.dt.date())
    died_there = is_fatal | ~code.str.contains(_ALIVE) | (moment == death)
    placed = pl.when(died_there).then(moment).otherwise(death.dt.combine(_LAST_SECOND))
    dated = that_day.sort("time", "code").unique("subject_id", keep="last").select("subject_id", death=placed)
    fatal = others.filter(is_fatal).select("subject_id", death=moment)
    deaths = pl.concat([dated, recorded.join(dated, on="subject_id", how="anti"), fatal])
    deaths = deaths.group_by("subject_id").agg(time=death.min())
    causes = deaths.join(events.filter(is_death).drop("time"), on="subject_id", how="left")
    return pl.concat([others.drop("death"), causes.with_columns(code.fill_null(DEATH))], how="diagonal")
