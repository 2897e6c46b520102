"""Reading and writing study files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from clinmm.runtime.errors import ClinmmError, raise_problems
from clinmm.runtime.files import read_text
from clinmm.runtime.toml_writer import toml_comment, toml_line, toml_text
from clinmm.study.encoders import ENCODERS
from clinmm.study.features import READING_KEYS, built_in_dictionary
from clinmm.study.model import INPUTS
from clinmm.study.schema import Study
from clinmm.study.table import Table
from clinmm.study.toml import explain_problems, read_toml

MOST_BYTES = 5_000_000


def built_in_studies() -> dict[str, str]:
    """The text of each built-in study, by name."""
    paths = sorted((files(__package__) / "builtin").iterdir(), key=lambda path: path.name)
    return {path.name.removesuffix(".toml"): path.read_text(encoding="utf-8") for path in paths}


def load_study(source: str | Path, settings: Sequence[str] = ()) -> Study:
    """Read a TOML file or a built-in study, and apply `KEY=VALUE` settings to it."""
    return written_study(read_toml(study_source_text(source), source), str(source), settings)


def study_source_text(source: str | Path) -> str:
    """Return the text of a study file or of a built-in study."""
    built_in = built_in_studies()
    if isinstance(source, str) and source in built_in:
        return built_in[source]
    if not Path(source).is_file():
        raise ClinmmError(
            f"{source}: neither a study file nor a built-in study. "
            f"Check the path, or name one of: {', '.join(built_in)}."
        )
    return read_text(Path(source), MOST_BYTES)


def written_study(content: dict[str, Any], source: str, settings: Sequence[str] = ()) -> Study:
    """Return the study that a person's keys describe, with every default filled in."""
    study = _validated(content, source, settings)
    check_without(study, content, source)
    return study


def check_without(study: Study, written: Mapping[str, Any], source: str) -> None:
    """Raise if `model.without` names what the model lacks. `written` is the file, which still has all inputs.

    It is for the studies that people write. A frozen or saved one has already lost the features that it leaves out.
    """
    model, inputs = study.model, _inputs(study, written)
    # An installed encoder is handed the list, and only its own code knows what it makes of it.
    own = [part for part in model.without if part not in INPUTS] if model.package else ENCODERS[model.name].parts
    parts = list(dict.fromkeys([*own, *study.task.head_parts]))
    if lacking := [part for part in model.without if part not in (*parts, *inputs)]:
        has = f"The parts of {model.name} are {', '.join(parts)}" if parts else f"{model.name} has no parts to take out"
        raise ClinmmError(
            f"{source}: model.without names {', '.join(lacking)}, which this model lacks. Remove "
            f"{'it' if len(lacking) == 1 else 'them'}. {has}, and the study's inputs are {', '.join(inputs)}."
        )


def _inputs(study: Study, written: Mapping[str, Any]) -> list[str]:
    features = written.get("features", Study.model_fields["features"].default)
    features = built_in_dictionary(features) if isinstance(features, str) else features
    given = {feature["modality"] for feature in features.values()} | ({"knowledge"} & written.keys())
    if "format" in written:  # The study.toml of a saved model.
        given |= set(study.model.without)
    return [name for name in INPUTS if name in given]


def parse_study(text: str, source: str, settings: Sequence[str] = ()) -> Study:
    """Read a study from text. A saved one whose features lack `READING_KEYS` was trained on all events."""
    content = read_toml(text, source)
    if "format" in content and isinstance(features := content.get("features"), dict):
        for name, keys in features.items():
            features[name] = dict.fromkeys(READING_KEYS, True) | keys if isinstance(keys, dict) else keys
    return _validated(content, source, settings)


def _validated(content: dict[str, Any], source: str, settings: Sequence[str]) -> Study:
    overridden = [_apply(setting, content) for setting in settings]
    try:
        return Study.model_validate(content)
    except ValidationError as error:
        raise_problems(explain_problems(error, source, Study, overridden))
        raise


def study_text(study: Study) -> str:
    """The study with every default and feature written out, so that it means the same in later versions."""
    return toml_text(study.model_dump(exclude_none=True))


def draft_text(name: str) -> str:
    """A built-in study to edit, with every key explained and the defaults commented out."""
    built_in = built_in_studies()
    if name not in built_in:
        raise ClinmmError(f"There is no built-in study called {name!r}. Name one of: {', '.join(built_in)}.")
    top = built_in[name].split("\n[")[0].strip()
    return f"{top}\n{commented_tables(load_study(name), read_toml(built_in[name], name))}"


def commented_tables(study: Study, given: dict[str, Any]) -> str:
    """The study's tables but for its features. Keys that are not in `given` are commented out."""
    return "\n".join(_table_lines(study, given, "")) + "\n"


def _table_lines(parent: Table, given: dict[str, Any], prefix: str) -> Iterator[str]:
    for title, values in parent:
        if not isinstance(values, Table):
            continue
        yield f"\n[{prefix}{title}]"
        for key, value in values:
            if not isinstance(value, Table):
                yield toml_comment(str(type(values).model_fields[key].description))
                parts = [([key, name], each) for name, each in value.items()] if isinstance(value, dict) else None
                for path, each in [([key], value)] if parts is None else parts:
                    line = f"{'.'.join(path)} = ..." if each is None else toml_line(path, each)
                    yield line if key in given.get(title, {}) else f"# {line}"
        yield from _table_lines(values, given.get(title, {}), f"{prefix}{title}.")


def _apply(setting: str, content: dict[str, Any]) -> str:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not (key and equals and text):
        raise ClinmmError(f"--set {setting}: write it as KEY=VALUE, such as --set privacy.epsilon=3.")
    *parents, leaf = key.split(".")
    for parent in parents:
        content = content.setdefault(parent, {})
        if not isinstance(content, dict):
            raise ClinmmError(f"--set {setting}: {parent} is not a table here. Edit a file from `clinmm new`.")
    value = _typed(text)
    content[leaf] = text if parents == ["about"] and not isinstance(value, str) else value  # Such as ethics=2024.10
    return key


def _typed(text: str) -> Any:
    """Return the TOML value that the text is, or else the text: a shell has usually taken off its quotes."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"\.\d+", text):
        return float(text)
    try:
        return read_toml(f"value = {text}", "--set")["value"]
    except ClinmmError:
        return text
