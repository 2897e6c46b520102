import tomllib

from hypothesis import given, settings
from hypothesis import strategies as st

from clinmm.runtime.toml_writer import toml_comment, toml_line, toml_text
from clinmm.study.toml import read_toml

TEXTS = st.text(max_size=8) | st.text("\"'\\#.[]{}=\n\r\t\x1b\x7f a", max_size=40)
VALUES = st.recursive(
    TEXTS | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True)
@given(st.dictionaries(TEXTS, VALUES, max_size=4))
def test_a_document_is_read_back_as_it_was(content):
    assert read_toml(toml_text(content), "test") == content


@settings(derandomize=True)
@given(TEXTS, VALUES, TEXTS)
def test_a_line_with_a_comment_stays_one_line(key, value, comment):
    line = f"{toml_line(key, value)}  {toml_comment(comment)}"
    assert "\n" not in line
    assert tomllib.loads(line) == {key: value}
