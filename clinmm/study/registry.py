"""The kinds of task and the methods that a study can name. A new one is a module or a folder, and a line here.

The rest of clinmm knows only their base classes. Each part is imported when it is first asked for, so the coordinator
never loads the code that reads patients' records, and a command that needs no model never loads torch.
"""

from functools import cache, reduce
from importlib import import_module
from operator import or_
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from clinmm.study.table import Table


class Registry(dict[str, str]):
    """From the name that a study uses to the module or package that implements it. The first is the default."""

    def __init__(self, key: str, modules: dict[str, str]) -> None:
        super().__init__(modules)
        self.key = key

    def part(self, name: str, part: str) -> Any:
        """Return a part, such as `Head`: from the module itself, or from a package's submodule `head`."""
        module = import_module(self[name])
        is_package = hasattr(module, "__path__")
        return getattr(import_module(f"{self[name]}.{part.lower()}") if is_package else module, part)

    def config(self, table: Any) -> Any:
        """Validate a table of a study as the `Config` that its key names."""
        if not isinstance(table, dict):
            return table
        if (name := table.get(self.key, next(iter(self)))) not in list(self):
            raise ValueError(f"{self.key} is {name!r:.80}, but should be one of {', '.join(self)}")
        configs = tuple(self.part(each, "Config") for each in self)
        return _union(self.key, configs).validate_python(table | {self.key: name})


@cache
def _union(key: str, configs: tuple[type[Table], ...]) -> TypeAdapter[Any]:
    union: Any = Annotated[reduce(or_, configs), Field(discriminator=key)]
    return TypeAdapter(union)


TASKS = Registry(
    "kind",
    {
        "binary": "clinmm.tasks.binary",
        "multiclass": "clinmm.tasks.multiclass",
        "multilabel": "clinmm.tasks.multilabel",
        "regression": "clinmm.tasks.regression",
        "survival": "clinmm.tasks.survival",
        "next-visit": "clinmm.tasks.next_visit",
        "trajectory": "clinmm.tasks.trajectory",
        "none": "clinmm.tasks.none",
    },
)
"""By `task.kind`. Each has the classes `Config`, `Labels`, `Head` and `Metrics`, and the function `sections`."""
METHODS = Registry(
    "method", {"dp-sgd": "clinmm.methods.dp_sgd", "glm": "clinmm.methods.glm", "none": "clinmm.methods.none"}
)
"""By `training.method`. Each has the classes `Config` and `Method`, and the function `queries`."""
