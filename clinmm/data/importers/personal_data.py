"""Detecting names, phone numbers, addresses and the like, so that they are never imported."""

import re
import unicodedata
from functools import cache

import polars as pl

from clinmm.data.importers.header import words

_WHOSE = (
    "first|last|given|family|middle|maiden|full|birth|legal|preferred|nick|sur|fore|f|l|m|patients?|pat|pt|subject"
    "|participant|person|child|baby|mothers?|fathers?|parent|spouse|guardian|kin|nok|contact|carer|caregiver|user"
    "|doctors?|dr|gp|physician|surgeon|consultant|clinician|nurse|provider|attending|investigator"
)
_OF = r"\b(patients?|pat|pt|home|work|contact|primary|cell|mobile|tele)?"
"""What may be joined to the start of a word, as in `PatientPhone`."""
_NAME = (
    rf"\b({_WHOSE}) ?(s )?(names?|nm)\b|\bnames? (of )?(the )?({_WHOSE})\b|\b(initials|initialen|next of kin)\b"
    r"|(first|last|middle|maiden|sur|vor|nach|familien|geburts|patienten|contact)names?\b"
    r"|\b(prenoms?|apellidos?|cognome|sobrenome|nazwisko|imie|prijmeni|jmeno|soyadi?|фамилия|отчество|фио)\b"
    r"|\b((voor|achter)naam|(for|efter|etter)(navn|namn)|(etu|suku)nimi)\b|姓名|氏名|名前|이름|성명"
    r"|^(names?|nom|nombre|nome|naam|navn|namn|имя)( \d)?$|^(name|nom|nombre|nome|naam) (d[a-z]{1,2} )?"
    r"(famille|naissance|usage|completo?|patient(en)?|paciente|paziente|utente)$"
)
_PHONE = rf"{_OF}(phones?|fax|telefoo?n[eo]?|puhelin|rufnummer|телефон)(number|nummer|nr|no)?(\d|\b)|电话|電話|전화"
_MAYBE_PHONE = r"\b(tel|tlf|mobile?|cell|handy|portable|movil|celular|cellulare|contact|gsm)(number|nummer)?(\d|\b)"
_EMAIL = rf"{_OF}((e ?)?mails?|courriel|correo|e ?post)(address|adresse)?(\d|\b)|邮箱|メール"
_ADDRESS = (
    rf"{_OF}((street)?address(line)?|addr|adresse?|adres|anschrift|strasse|hausnummer|wohnort|direccion|domicilio"
    r"|indirizzo|endereco|morada|straat|woonplaats|zip|zip ?code|post(al)? ?code|plz|postleitzahl|postnummer"
    r"|cod(e|igo) postal|house (no|number)|latitude|longitude|адрес)(\d|\b)|地址|住所|주소"
    rf"|^{_OF} ?(street|city|town|stadt|ville|ciudad|calle)( ?\d| name)?$"
)
_DOCUMENT = r"\b(ssn|social security|passport|(national|insurance|health card) (id|no|number)|versichertennummer)\b"
_BY_NAME = {"emails": _EMAIL, "phone numbers": _PHONE, "addresses": _ADDRESS, "names": _NAME, "personal ids": _DOCUMENT}

_AN_EMAIL = r"[^\s@]+@[^\s@]+\.[A-Za-z]{2,}"
_A_PHONE = r"\+\d(?:[ ()./-]{0,2}\d){8,14}|\(\d{2,5}\) ?\d{3,5}[ .-]?\d{3,4}|(?:1[ .-])?\d{3}[ .-]\d{3}[ .-]\d{4}"
_CONTACT = rf"^(?:{_AN_EMAIL}|{_A_PHONE})$"
_A_STREET = (
    r"(?i)^\d+\w?,? .*\b(street|st|road|rd|avenue|ave|lane|ln|drive|dr|way|court|ct|place|blvd|boulevard|close|terrace"
    r"|rue|chemin|allée)\b|(stra(ß|ss)e|str\.|weg|platz|gasse|allee|straat|laan|gatan|vej|gade) ?\d+"
    r"|^(calle|avenida|via|viale|piazza|rua|ul\.) .*\d"
)
_A_TITLE = r"^(Dr|Prof|Mr|Mrs|Ms|Miss|Herr|Frau|Mme|Sra?)\.? \p{Lu}"
_FORMS = {"emails": f"^{_AN_EMAIL}$", "phone numbers": f"^(?:{_A_PHONE})$", "addresses": _A_STREET, "names": _A_TITLE}
_A_NAME = r"\p{Lu}[\p{L}'\u2019-]{2,}\d*"
_ONE_EACH = {
    "phone numbers or personal ids": r"^(0\d(?:[ ./-]?\d){7,11}|\d{9,15}|\d{3}-\d\d-\d{4})$",
    "names": rf"^(\p{{Lu}}\.? )?{_A_NAME}(,? ({_A_NAME}|\p{{Lu}}\p{{L}}?\.?|van|von|de[lr]?|da|di|la)){{0,3}}$",
}
"""Forms that clinical data has too, and so count only where most patients have a value of their own."""
_CLINICAL = r"drug|medication|test|diagnos|procedure|operation|organism|allerg|disease|\bgene\b|code|snomed|ndc|count"
_FLAG = r"(?i)^(-?\d([.,]0)?|y|n|yes|no|true|false|ja|nein|oui|non|si|sí|(un)?checked|unknown)$"
_LEAST_PEOPLE = 15


@cache
def is_personal_code(code: str) -> bool:
    """Whether a measurement's code is such as `last_name` or `phone number`, and nothing more like `phone consult`."""
    plain = re.sub(r"^(patients?|home|work|mobile) (?!name)| (number|no|nr|address|\d)$", "", _plain(code))
    return any(re.fullmatch(pattern, plain) for pattern in _BY_NAME.values())


def personal_kind(column: str, cells: pl.Series, patients: int) -> str | None:
    """The kind of personal data in a column, or None. `cells` are its non-empty ones, from so many `patients`."""
    distinct, name = cells.unique(), _plain(column)
    is_clinical = re.search(_CLINICAL, name)

    def most_are(pattern: str) -> bool:
        return 2 * distinct.str.contains(pattern).sum() > len(distinct)

    kind = next((kind for kind, pattern in _BY_NAME.items() if re.search(pattern, name)), None)
    if not len(cells) or distinct.str.contains(_FLAG).all():  # `Has a phone` is an answer to a question.
        return None if len(cells) else kind
    if kind == "names" and (is_clinical or not most_are(r"\p{L}")):  # In French, `nombre` is a count.
        kind = None
    if kind == "phone numbers" or (not kind and not is_clinical and re.search(_MAYBE_PHONE, name)):
        kind = "phone numbers" if most_are(r"^[+(]?\d([ ()./-]{0,2}\d){6}") and not most_are(r"^\d{4}-\d\d-") else None
    forms = [*_FORMS.items()]
    if len(distinct) >= max(_LEAST_PEOPLE, patients / 2) and not is_clinical:
        forms += _ONE_EACH.items()
    is_short = (distinct.str.len_chars() < 100).sum() * 2 > len(distinct)
    return kind or next((kind for kind, form in forms if is_short and most_are(form)), None)


def is_contact(cells: pl.Series) -> pl.Series:
    """Whether each cell is an email or a phone number, and nothing else."""
    return cells.str.contains(_CONTACT).fill_null(False)


def _plain(name: str) -> str:
    """The name's words, in lower case and without accents."""
    letters = unicodedata.normalize("NFKD", name.casefold())
    return words(unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", letters)))
