"""Recording each change of the site's policy in its audit log."""

import json

from clinmm_client.home import Home

_LAST = """SELECT entry FROM audit WHERE entry LIKE '%"event": "policy"%' ORDER BY number DESC LIMIT 1"""


def note_policy(home: Home) -> None:
    """Add an entry if the policy differs from the last one logged. Call it before acting on the policy."""
    values, database = home.policy.model_dump(), home.ledger.database
    last = database.row(_LAST)
    if (before := json.loads(last["entry"])["policy"] if last else None) != values:
        changed = {key: [old, new] for key, new in values.items() if before and (old := before.get(key)) != new}
        home.ledger.note("policy", changed=changed, policy=values)
