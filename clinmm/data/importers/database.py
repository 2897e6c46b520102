"""The address of a database, which may hold a password and so is never shown as it was typed."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, unquote_plus

from clinmm.runtime.errors import ClinmmError

PASSWORD = "CLINMM_DATABASE_PASSWORD"
"""The environment variable for the password of an address that has none."""
_LIKE_AN_ADDRESS = re.compile(r"(?is)://|:.*@|^\w[^/]*/.*@|\b(password|pwd)\s*=")
"""A URL, USER:PASSWORD@HOST, Oracle's USER/PASSWORD@HOST, or a list of settings."""
_SERVER = re.compile(
    r"(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?(?P<host>[\w.%\\-]*|\[[\w:.%]+\])(?::(?P<port>\d{1,5}))?"
    r"(?:/(?P<database>[^@?=;&:]*))?",
    re.DOTALL,
)
_QUERY = re.compile(r"\?(?=[^@]*$|([^@]*&)?(user|password)=)")
_IN_DOUBT = re.compile(r"(^|@)[^:@]*(:\d+)?/.*@|\?\w+=.*@", re.DOTALL)
"""The last @ may or may not end a password. A wrong guess would send it to another host."""
_SECRET_SETTING = re.compile(r"(?i)pass|pwd|secret|token|odbc")


def is_address(text: str) -> bool:
    """Whether the text is meant as a database's address, even a faulty one, rather than a path."""
    return bool(_LIKE_AN_ADDRESS.search(text)) and not os.path.exists(text)  # noqa: PTH110 (Path raises on long text)


@dataclass(frozen=True, repr=False)
class Database:
    """A database's address. As text it has no user, password or settings."""

    scheme: str
    database: str = ""
    host: str = ""
    port: int | None = None
    user: str = ""
    password: str = ""
    settings: dict[str, str] = field(default_factory=dict, hash=False)
    secrets: tuple[str, ...] = ()
    """The parts of the address that a driver's message must not repeat."""

    @classmethod
    def parse(cls, address: str) -> Self:
        """Read an address such as postgresql://USER@HOST:PORT/DATABASE?sslmode=require."""
        start = re.match(r"(?:jdbc:)?([A-Za-z][\w+]*)://", address)
        scheme, rest = (start[1].lower(), address[start.end() :]) if start else ("", "")
        scheme = re.sub(r"^(sqlite)\+.*|^(postgres)(ql)?(\+.*)?$", lambda own: own[1] or "postgresql", scheme)
        if scheme == "sqlite" and re.fullmatch(r"/[^?]+", rest):
            return cls(scheme, rest[1:])
        server, query = (rest[: mark.start()], rest[mark.end() :]) if (mark := _QUERY.search(rest)) else (rest, "")
        pairs = [pair.partition("=") for pair in query.split("&") if query]
        found = _SERVER.fullmatch(server)
        if not found or scheme in ("", "sqlite") or _is_in_doubt(found) or not all(pair[1] for pair in pairs):
            raise ClinmmError(
                "The database's address cannot be read. It is not shown, since it may hold a password. Write it as "
                f"postgresql://USER@HOST:PORT/DATABASE or sqlite:///FILE, and put the password in {PASSWORD}."
            )
        settings = {name: (unquote if name == "password" else unquote_plus)(value) for name, _, value in pairs}
        # An & in a password makes the rest of it look like settings.
        first = next((number for number, pair in enumerate(pairs) if _SECRET_SETTING.search(pair[0])), len(pairs))
        secrets = [found["password"] or "", *(part for pair in pairs[first:] for part in pair[::2])]
        secrets = [secret for secret in secrets if secret not in ("", "password")]
        typed = settings.pop("password", "") or unquote(found["password"] or "")
        password = typed or os.environ.get(PASSWORD, "")
        return cls(
            scheme=scheme,
            database=unquote(found["database"] or ""),
            host=unquote(found["host"]).strip("[]"),
            port=int(found["port"]) if found["port"] else None,
            user=settings.pop("user", "") or unquote(found["user"] or ""),
            password=password,
            settings=settings,
            secrets=(password, quote(password, safe=""), *secrets, *map(unquote_plus, secrets)),
        )

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.host}{f':{self.port}' if self.port else ''}/{self.database}"

    @property
    def name(self) -> str:
        """The name of the site that the database becomes."""
        return Path(self.database).stem if self.scheme == "sqlite" else self.database

    def without_secrets(self, message: str) -> str:
        """The message with *** for the password."""
        for secret in sorted(filter(None, self.secrets), key=len, reverse=True):
            edges = (r"(?<!\w)", r"(?!\w)") if len(secret) < 4 else ("", "")
            message = re.sub(re.escape(secret).join(edges), "***", message)
        return message


def _is_in_doubt(server: re.Match[str]) -> bool:
    """Whether a password may be misread, or be percent-encoded in a part of the address that is shown."""
    user, host, database = (unquote(server[part] or "") for part in ("user", "host", "database"))
    return bool(_IN_DOUBT.search(server[0]) or re.search("[@?=;&]", host + database) or ":" in user + database)


Location = Path | Database
"""Where a source is."""


def location(source: str | Path) -> Location:
    if is_address(str(source)):
        return Database.parse(str(source))
    path = Path(source)
    return Database("sqlite", str(path)) if path.suffix in (".sqlite", ".sqlite3") and path.is_file() else path
