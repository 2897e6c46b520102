import pytest

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_file, new_folder, read_json


def make(path, text, **options):
    with new_folder(path, is_ours=lambda folder: (folder / "ours").exists(), **options) as draft:
        (draft / "ours").write_text(text)
        if text == "interrupted":
            raise KeyboardInterrupt


def test_an_output_is_replaced_only_when_asked_and_only_by_a_whole_one(tmp_path):
    out = tmp_path / "out"
    make(out, "first")
    with pytest.raises(ClinmmError, match="--overwrite"):
        make(out, "second")
    with pytest.raises(KeyboardInterrupt):
        make(out, "interrupted", overwrite=True)
    assert (out / "ours").read_text() == "first"
    make(out, "second", overwrite=True)
    assert (out / "ours").read_text() == "second"
    assert list(tmp_path.iterdir()) == [out]


def test_a_folder_of_other_things_is_never_replaced(tmp_path):
    (tmp_path / "thesis.docx").touch()
    with pytest.raises(ClinmmError, match="other things"):
        make(tmp_path, "first", overwrite=True)


def test_a_name_taken_during_the_work_is_not_overwritten(tmp_path):
    with pytest.raises(ClinmmError, match="already exists"), new_file(tmp_path / "risk.csv") as draft:  # noqa: PT012
        draft.write_text("ours")
        (tmp_path / "risk.csv").write_text("theirs")
    assert (tmp_path / "risk.csv").read_text() == "theirs"


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2}', "Upgrade"), ('{"form', "cut short"), ("[]", "damaged")]
)
def test_a_stored_file_that_cannot_be_read_says_why(tmp_path, text, message):
    (tmp_path / "stored.json").write_text(text)
    with pytest.raises(ClinmmError, match=message):
        read_json(tmp_path / "stored.json")
