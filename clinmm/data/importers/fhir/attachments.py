"""The text of a note, or the path of an image, from an Attachment."""

import base64
import html
import re
from email.message import Message
from pathlib import Path
from urllib.parse import unquote, urlsplit

from clinmm.data.importers.fhir.codings import as_text
from clinmm.data.importers.fhir.files import Json
from clinmm.data.importers.fhir.modifiers import LeftOut

MOST_NOTE_BYTES = 20_000_000
_PAGES = ("text/html", "application/xhtml+xml")
_TEXTS = ("text/plain", "text/markdown", *_PAGES)


def is_image(attachment: Json) -> bool:
    return attachment.get("contentType", "").lower().startswith(("image/", "application/dicom"))


def best_text(attachments: list[Json]) -> Json | None:
    """The easiest to read of a document's attachments, which are one note in several forms."""
    readable = [
        item for item in attachments if _type(item).get_content_type() in _TEXTS and ("data" in item or "url" in item)
    ]
    return min(
        readable, key=lambda item: ("data" not in item, _TEXTS.index(_type(item).get_content_type())), default=None
    )


def note_text(attachment: Json) -> str | None:
    """The text of an Attachment or a Binary, or None if it is empty or not in the encoding that it names."""
    if len(attachment.get("data", "")) * 3 // 4 > MOST_NOTE_BYTES:
        raise LeftOut(f"whose text is longer than the limit of {MOST_NOTE_BYTES:,} bytes")
    kind = _type(attachment)
    try:
        text = base64.b64decode(attachment.get("data", "")).decode(kind.get_content_charset("utf-8"))
    except (ValueError, LookupError):
        return None
    if kind.get_content_type() in _PAGES:
        text = re.sub(r"(?is)<(style|script)\b.*?(</\1>|$)|<[a-z/!?][^<>]*>", " ", text)
        text = " ".join(html.unescape(text).split())
    return text.strip() or None


def local_path(attachment: Json, folder: Path) -> str | None:
    """The path of an attached file, relative ones from `folder`. None if it is inline or remote: nothing is fetched."""
    url = urlsplit(as_text(attachment.get("url")) or "")
    if url.scheme not in ("", "file") or url.netloc or not url.path or binary_id(attachment):
        return None
    return str(folder.resolve() / unquote(url.path))


def binary_id(attachment: Json) -> str | None:
    """The id of the Binary resource that an attachment refers to, if any."""
    found = re.search(r"(?:(?:^|/)Binary/|^urn:uuid:)([^/]+)", attachment.get("url", ""))
    return found[1] if found else None


def _type(attachment: Json) -> Message:
    header = Message()
    header["Content-Type"] = attachment.get("contentType", "text/plain")
    return header
