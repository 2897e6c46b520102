import pytest

from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import Member, freeze
from clinmm_client.policy import OPT_OUT_TEMPLATE, Policy, policy_template, read_opt_outs, read_policy
from tests.support import study


def objections(sites, *settings, site="a", **policy):
    roster = [
        Member(name=name.lower(), origin="hospital", signing_key=str(n) * 64, trains=name.islower())
        for n, name in enumerate(sites)
    ]
    return " ".join(Policy(**policy).objections(freeze(study(*settings), roster), site))


@pytest.mark.parametrize(
    ("sites", "settings", "policy", "key"),
    [
        ("abc", [], {}, ""),
        ("Abc", ["aggregation.secure=false"], {}, ""),  # It only validates.
        ("ab", [], {}, "min_sites"),
        ("ab", [], {"min_sites": 1}, ""),
        ("abc", ["aggregation.secure=false"], {}, "min_sites"),
        ("abcd", [], {"min_sites": 3}, "min_sites"),
        ("abcd", ["aggregation.min_sites=3"], {"min_sites": 3}, ""),
        ("abcd", ["privacy.enabled=false"], {}, "require_dp"),
        ("abcd", ["privacy.enabled=false"], {"require_dp": False}, ""),
        ("abc", ["privacy.enabled=false"], {"require_dp": False}, "min_sites_without_dp"),
        ("abc", [], {"allowed_models": ["logistic"]}, "allowed_models"),
        ("abc", ["model.name=own", "model.package=own==1"], {}, "allowed_own_encoders"),
        ("abc", ["model.name=own", "model.package=own==1"], {"allowed_own_encoders": ["own"]}, ""),
        ("abc", ["drafted=from-data"], {}, "allow_drafted"),
        ("abc", ["drafted=declared-public"], {}, ""),
        ("abcd", ["privacy.noise=shared"], {}, "allow_shared_noise"),
        ("abcd", ["privacy.noise=shared"], {"allow_shared_noise": True}, ""),
        ("abcd", ["privacy.noise=shared"], {"allow_shared_noise": True, "min_colluders": 2}, "min_colluders"),
        ("abcdefg", ["privacy.noise=shared"], {"allow_shared_noise": True}, ""),
        ("abcdefg", ["privacy.noise=shared", "aggregation.colluders=1"], {"allow_shared_noise": True}, "min_colluders"),
        ("abcdefg", ["aggregation.colluders=1"], {"min_colluders": 3}, ""),  # Local noise relies on nobody.
    ],
)
def test_what_a_policy_objects_to(sites, settings, policy, key):
    found = objections(sites, *settings, **policy)
    assert f"({key})" in found if key else found == ""


def test_the_template_is_the_default_and_a_misspelt_key_is_not_ignored(tmp_path):
    (path := tmp_path / "policy.toml").write_text(policy_template())
    assert read_policy(path) == Policy()
    assert read_policy(path).lifetime_epsilon == 10
    path.write_text("lifetime_epsilom = 2")
    with pytest.raises(
        ClinmmError, match=r"policy\.toml: unknown key lifetime_epsilom\. Did you mean lifetime_epsilon"
    ):
        read_policy(path)


@pytest.mark.parametrize(
    "text",
    [OPT_OUT_TEMPLATE + "7\n12", '\ufeffSubject_ID\r\n"7"\r\n\r\n 012 # asked in May\r\n', "7.0,,\n12;\n7\n"],
)
def test_an_opt_out_list_as_people_save_it(tmp_path, text):
    (tmp_path / "list").write_bytes(text.encode())
    assert read_opt_outs(tmp_path / "list") == {7, 12}


@pytest.mark.parametrize("line", ["1.33E+05", "7, 12", "132,539", "132.000", "MRN-7", "7 12"])
def test_an_opt_out_line_that_could_mean_another_patient_is_refused(tmp_path, line):
    (tmp_path / "list").write_text(f"3\n{line}\n")
    with pytest.raises(ClinmmError, match="list, line 2"):
        read_opt_outs(tmp_path / "list")


@pytest.mark.parametrize(
    ("line", "text", "understood"),
    [("AB 12", "AB 12", False), ('"AB 12" # May', "AB 12", True), ("12#3", "12#3", False), ("12.00", "12.00", True)],
)
def test_whether_a_line_is_understood_does_not_tell_who_is_at_the_site(tmp_path, line, text, understood):
    (tmp_path / "list").write_text(line)
    for ids in ([(-1, "MRN-1"), (-2, text)], [(-1, "MRN-1")]):
        if understood:
            assert (-2 in read_opt_outs(tmp_path / "list", ids)) == (len(ids) == 2)
        else:
            with pytest.raises(ClinmmError, match='in "quotes"'):
                read_opt_outs(tmp_path / "list", ids)


@pytest.mark.parametrize("read", [read_opt_outs, read_policy])
def test_a_file_left_empty_does_not_lift_the_rules(tmp_path, read):
    (tmp_path / "file").touch()
    with pytest.raises(ClinmmError, match="is empty"):
        read(tmp_path / "file")
