"""Opacus's accountants, loaded without the rest of Opacus.

They need only NumPy and SciPy, but their base class imports torch for a hook that clinmm does not use, and that takes
longer than a whole plan. So their files are imported under another name, with a bare base class.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

Entry = tuple[float, float, int]
"""A sigma, a sampling rate, and a number of steps."""
_NAME = "_opacus_accountants"
_ORDERS = [1.1, 1.3, 1.6, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 63]
"""Every Renyi order gives a valid bound. Opacus tries 151 to size the PRV's grid, which takes half of its time."""


class _Base:
    def __init__(self) -> None:
        self.history: list[Entry] = []


def accountant_of(kind: str, history: Iterable[Entry]) -> Any:
    """Return Opacus's `PRV` or `RDP` accountant, with this history."""
    if _NAME not in sys.modules:
        opacus = find_spec("opacus")
        assert opacus
        base = ModuleType(f"{_NAME}.accountant")
        vars(base)["IAccountant"] = _Base
        package = ModuleType(_NAME)
        package.__path__ = [str(Path(str(opacus.origin)).with_name("accountants"))]
        for module in (base, package):
            sys.modules.setdefault(module.__name__, module)
    import_module(f"{_NAME}.rdp").RDPAccountant.DEFAULT_ALPHAS = _ORDERS
    accountant = getattr(import_module(f"{_NAME}.{kind.lower()}"), f"{kind}Accountant")()
    accountant.history = list(history)
    return accountant
