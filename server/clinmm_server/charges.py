"""What each site has signed about its spending, kept so that a new or restored home does not refill its budget."""

from clinmm.runtime.database import Database
from clinmm.transport.control import MOST_STUDIES, Charge


def keep_charge(database: Database, site: str, charge: Charge) -> None:
    """Store a charge for one of the site's studies, unless a later one is there. Only the site checks its signature."""
    keep = """
        INSERT INTO charges SELECT site, study, ?3, ?4 FROM members WHERE site = ?1 AND study = ?2
        ON CONFLICT DO UPDATE SET releases = ?3, json = ?4 WHERE releases < ?3
    """
    database.change(keep, site, charge.hash, charge.releases, charge.model_dump_json())


def charges_of(database: Database, site: str) -> list[Charge]:
    """Return the studies that this site has released to, the newest first."""
    query = """
        SELECT json, hash, name, epsilon, delta
        FROM studies JOIN members ON hash = members.study LEFT JOIN charges USING (site, study)
        WHERE site = ? AND (released OR json NOTNULL) ORDER BY studies.rowid DESC LIMIT ?
    """
    return [
        Charge.model_validate_json(signed) if signed else Charge(hash=study, name=name, epsilon=epsilon, delta=delta)
        for signed, study, name, epsilon, delta in database.rows(query, site, MOST_STUDIES)
    ]
