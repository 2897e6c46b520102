"""The kinds of task and the methods that a study can name. A new one is a module or a folder, and a line here.

The rest of clinmm knows only their base classes. Each part is imported when it is first asked for, so the coordinator
never loads the code that reads patients' records, and a command that needs no model never loads torch.
"""

from importlib import import_module
from typing import Any


class Registry(dict[str, str]):
    """From the name that a study uses to the module or package that implements it."""

    def part(self, name: str, part: str) -> Any:
        """Return a part, such as `Head`: from the module itself, or from a package's submodule `head`."""
        module = import_module(self[name])
        is_package = hasattr(module, "__path__")
        return getattr(import_module(f"{self[name]}.{part.lower()}") if is_package else module, part)


TASKS = Registry(
    {
        "binary": "clinmm.tasks.binary",
        "multiclass": "clinmm.tasks.multiclass",
        "multilabel": "clinmm.tasks.multilabel",
        "regression": "clinmm.tasks.regression",
        "next-visit": "clinmm.tasks.next_visit",
        "trajectory": "clinmm.tasks.trajectory",
    }
)
"""By `task.kind`. Each has the classes `Config`, `Labels`, `Head` and `Metrics`, and the function `sections`."""
