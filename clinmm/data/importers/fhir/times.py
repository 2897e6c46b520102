"""Parsing FHIR's dates and times into one zone: that of `--time-zone`, or UTC."""

from calendar import monthrange
from collections.abc import Collection
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

from clinmm.data.importers.stays import REST_OF_DAY


class Clock(NamedTuple):
    """Converts one patient's times to `zone`.

    A date has no zone of its own, so it runs from its start in the `east` zone to its end in the `west` zone.
    """

    zone: tzinfo
    west: tzinfo
    east: tzinfo

    @classmethod
    def of(cls, zone: str | None, offsets: Collection[timedelta]) -> Self:
        """The clock for the zone that the user named, or else for the UTC `offsets` of one patient's encounters."""
        if zone or not offsets:
            return cls(*[ZoneInfo(zone) if zone else UTC] * 3)
        return cls(UTC, timezone(min(offsets)), timezone(max(offsets)))

    def latest(self, *texts: str | None) -> datetime | None:
        """The last moment that any of these can mean. Midnight is taken for a date, as converters write one."""
        return max((self._latest(text) for text in texts if text), default=None)

    def earliest(self, text: str) -> datetime:
        """The first moment that the text can mean."""
        return self._in_zone(parse_time(text), self.east)

    def exact(self, text: str) -> datetime:
        """The moment of a time that a machine recorded, where midnight does not stand for a date."""
        return self._in_zone(parse_time(text), self.west) if "T" in text else self._latest(text)

    def _latest(self, text: str) -> datetime:
        moment = parse_time(text)
        if len(text) <= len("2024-01"):
            month = moment.month if "-" in text else 12
            moment = moment.replace(month=month, day=monthrange(moment.year, month)[1])
        return self._in_zone(moment + REST_OF_DAY if moment.time() == time() else moment, self.west)

    def _in_zone(self, moment: datetime, zone: tzinfo) -> datetime:
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).astimezone(self.zone).replace(tzinfo=None)


def birth(text: str) -> datetime:
    """The date of birth, which is the middle of a year or a month that is given alone."""
    return datetime.fromisoformat(text[:10] + {4: "-07-01", 7: "-15"}.get(len(text), ""))


def valid_date(text: str | None) -> str | None:
    """The text, or None if it stands for "not known". It is parsed now so that an error can name its line."""
    if text and not 1 < parse_time(text).year < 9999:
        return None  # Some servers write the first or the last day there is for "not known".
    return text or None


def parse_time(text: str) -> datetime:
    """The start of a FHIR date or time, which may be a year or a month alone, or have a leap second."""
    whole = text + {4: "-01-01", 7: "-01"}.get(len(text), "")
    return datetime.fromisoformat(whole.replace(":59:60", ":59:59"))
