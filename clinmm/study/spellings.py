"""How tables spell yes and no, sex and age."""

import re
import unicodedata
from collections.abc import Collection

YES = frozenset({"1", "y", "yes", "t", "true", "j", "ja", "oui", "si", "sim", "present", "positive", "checked"})
NO = frozenset(
    {"0", "n", "no", "f", "false", "nein", "nee", "nej", "non", "nao", "none", "absent", "negative", "unchecked"}
)
UNKNOWN = frozenset({"u", "unk", "unknown", "not known", "missing", "not recorded", "unbekannt", "inconnu"})

_SEX = "sex|gender|geschlecht|sexe|genre|sexo|genero|sesso|geslacht|kon|koen|kjonn|plec|sukupuoli"
_MALE = "male|man|men|boy|masculin[eo]?|mae?nnlich|mann|homme|hombre|varon|homem|maschio|uomo|h|8507"
_FEMALE = "female|woman|women|girl|fem[ei]nin[eo]?|weiblich|frau|femme|mujer|mulher|femmina|donna|vrouw|[fwvk]|8532"
_AGE = "age|alter|edad|idade|eta|leeftijd|alder|wiek"
_AROUND = "patient|pat|pt|subject|person|demographics?|dm|admin|administrative|legal|biological|anchor"
_AFTER = "at|of|on|in|birth|assigned|code|cd|cat|category|concept|source|value|id|[a-z]|[0-9]+"
_AGE_UNITS = {"mo": "months?|mo|monate?n?|mois|meses", "wk": "weeks?|wk|wochen", "d": "days?|tagen?|jours|dias"}
_OCCASION = r"adm\w*|baseline|entry|enrol\w*|inclusion|index|visit|diagnosis|dx|surgery|random\w*|presentation|aufnahme"
_YEARS = "years?|yrs?|jahren?|ans|anos|anni|jaar|group|band|range|class|gruppe|bei"


def plain(text: str) -> str:
    """Lower-case words and numbers without accents: `age at visit 2` for `Âge_at_visit2`."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", text.lower()) if not unicodedata.combining(c))
    return " ".join(re.findall(r"[^\W\d_]+|\d+", letters))


def is_sex(column: str) -> bool:
    return bool(re.fullmatch(f"(({_AROUND}) ?)*({_SEX})( ({_AFTER}|{_MALE}|{_FEMALE}))*", plain(column)))


def sex_of(level: str, levels: Collection[str] = ()) -> str | None:
    """Return `male`, `female` or None. The column's other `levels` tell whether M is mujer, and V varón."""
    word, others = plain(level), set(map(plain, levels))
    if word == "m":
        return "female" if "h" in others else None if "v" in others else "male"
    if word == "v" and "m" in others:
        return None
    return "male" if re.fullmatch(_MALE, word) else "female" if re.fullmatch(_FEMALE, word) else None


def sex_flagged(column: str) -> str | None:
    """The sex that yes or 1 means in a column such as `male`, `is_female` or `sex (1=male)`."""
    words = plain(column).split()
    rest = [word for word in words if not re.fullmatch(f"is|{_SEX}", word)]
    if len(rest) > 1 and "1" in rest[:-1] and is_sex(words[0]):
        rest = [rest[rest.index("1") + 1]]
    return sex_of(rest[0]) if len(rest) == 1 and (len(rest[0]) > 1 or len(words) > 1) else None


def age_unit(column: str) -> str | None:
    """The unit of a column that holds the patient's age, as far as its name tells. None for any other column."""
    name = plain(column)
    parts = "|".join([_OCCASION, _YEARS, *_AGE_UNITS.values()])
    if not re.fullmatch(f"(({_AROUND}|{_OCCASION}) ?)*({_AGE})( ?({parts})| ({_AFTER}))*", name):
        return None
    return next((unit for unit, words in _AGE_UNITS.items() if re.search(rf"({words})\b", name)), "a")


def is_lifelong(column: str) -> bool:
    """Whether a column is named for a fact that does not change, which tables often give only once."""
    named = re.search(r"\b(race|ethnic\w*|blood (type|group)|abo|birth\w*|genotype)\b", plain(column))
    return bool(named or is_sex(column) or sex_flagged(column))
