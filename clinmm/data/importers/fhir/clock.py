"""FHIR's dates and times, on one clock: that of `--time-zone`, or UTC."""

from calendar import monthrange
from collections.abc import Collection
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

from clinmm.data.importers.stays import REST_OF_DAY


class Clock(NamedTuple):
    """A date has no zone, so it runs from its start in the `east` to its end in the `west`."""

    zone: tzinfo
    west: tzinfo
    east: tzinfo

    @classmethod
    def of(cls, zone: str | None, offsets: Collection[timedelta]) -> Self:
        """The zone that the user named, or else the `offsets` of one patient's encounters."""
        if zone or not offsets:
            return cls(*[ZoneInfo(zone) if zone else UTC] * 3)
        return cls(UTC, timezone(min(offsets)), timezone(max(offsets)))

    def latest(self, *texts: str | None) -> datetime | None:
        """The last moment that any of these can mean. Midnight is taken for a date, as converters write one."""
        return max((self._latest(text) for text in texts if text), default=None)

    def earliest(self, text: str) -> datetime:
        return self._on_clock(parsed(text), self.east)

    def exact(self, text: str) -> datetime:
        """Of a time that a machine recorded, for which midnight is midnight."""
        return self._on_clock(parsed(text), self.west) if "T" in text else self._latest(text)

    def _latest(self, text: str) -> datetime:
        moment = parsed(text)
        if len(text) <= len("2024-01"):
            month = moment.month if "-" in text else 12
            moment = moment.replace(month=month, day=monthrange(moment.year, month)[1])
        return self._on_clock(moment + REST_OF_DAY if moment.time() == time() else moment, self.west)

    def _on_clock(self, moment: datetime, zone: tzinfo) -> datetime:
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).astimezone(self.zone).replace(tzinfo=None)


def birth(text: str) -> datetime:
    """The middle of a year or a month that is given alone."""
    return datetime.fromisoformat(text[:10] + {4: "-07-01", 7: "-15"}.get(len(text), ""))


def dated(text: str | None) -> str | None:
    """The text of a real date. It is read once the patient's zone is known, but a fault must be found at its line."""
    if text and not 1 < parsed(text).year < 9999:
        return None  # Some servers write the first or the last day there is for "not known".
    return text or None


def parsed(text: str) -> datetime:
    """FHIR allows a year or a month alone, and a leap second."""
    whole = text + {4: "-01-01", 7: "-01"}.get(len(text), "")
    return datetime.fromisoformat(whole.replace(":59:60", ":59:59"))
