"""The pages, figures and tables of a run."""

import csv
import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.evaluation.exact import Comparison
from clinmm.evaluation.queries import evaluation_queries
from clinmm.evaluation.results import Results
from clinmm.models.saved import load_model
from clinmm.planning.plan import make_plan, plan_of
from clinmm.predict import predict
from clinmm.report.blocks import forest
from clinmm.report.comparison import comparison_findings
from clinmm.report.findings import findings
from clinmm.report.rebuild import rebuild_reports
from clinmm.report.shared import shared_report
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.simulate.alternatives import Alternative, alternatives, held_out_models
from clinmm.simulate.in_process import run_in_process
from clinmm.site_results import write_site_results
from clinmm.study.roster import Member, freeze
from clinmm.study.schema import Synthetic
from clinmm.tasks.binary.measures import AUROC
from clinmm.transport.protocol import Summary
from clinmm_server.coordinator import Coordinator, Host
from clinmm_server.progress import Progress
from clinmm_server.results import write_results
from tests.support import clinmm, study

NAMES = ['<img src=x onerror="alert(1)">', "=1+1", "$\\frac{$ {{ 7*7 }} &amp;", "Łódź 医院"]
LOGISTIC = ("model.name=logistic", "training.rounds=12")


@pytest.fixture(scope="module")
def run(tmp_path_factory):

    home = tmp_path_factory.mktemp("reports")
    write_synthetic_sites(home / "sites", Synthetic(sites=4, patients=700))
    for name, site in zip(NAMES, sorted((home / "sites").iterdir()), strict=True):
        site.rename(site.with_name(name))
    chosen = study(*LOGISTIC, "name=</title><script>", "evaluation.subgroups=true")
    return simulate(chosen, home / "sites", home / "run", seed=0, compare=True)


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def report_files(folder):
    paths = (path for pattern in ("*.html", "*.svg", "*.csv") for path in folder.rglob(pattern))
    reports = (path for path in paths if path.parent.name != "model" and path.name != "predictions.csv")
    return {path.relative_to(folder): path.read_bytes() for path in reports}


def test_the_shared_report_opens_with_its_finding_and_has_every_part(run):
    text, pooled = Parsed(run.folder / "report.html").text, run.results["pooled"]["auroc"]
    parts = [
        "predicts death by hospital discharge, from the 24 hours after ICU admission",
        f"expect between {pooled['prediction_low']:.2f} and {pooled['prediction_high']:.2f}",
        *("The AUROC at each site", "Observed against predicted", "ROC curves", "Decision curves", "Under 65"),
        *(
            "Of the study's 4 sites, none left",
            "overall and by outcome",
            "What left each site",
            "Knapp-Hartung",
            "authors must add",
        ),
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert "Not private" not in text
    figures = {path.stem for path in (run.folder / "figures").iterdir()}
    assert figures == {"forest-auroc", "forest-oe-ratio", "calibration", "roc", "decision-curve"}


def test_the_table_of_measures_holds_the_results_at_full_precision(run):
    header, *table = rows(run.folder / "tables/measures.csv")
    by_site = run.results["held_out"] | {"": run.results["pooled"]}
    assert {row[0].removeprefix("'") for row in table} == by_site.keys()
    for site, measure, *values in table:
        found = {key: float(value) for key, value in zip(header[2:], values, strict=True) if value}
        assert found.items() <= by_site[site.removeprefix("'")][measure].items()


def test_every_page_is_self_contained_and_names_stay_text(run):
    pages = list(run.folder.rglob("report.html"))
    assert len(pages) == 6
    for path in pages:
        page = Parsed(path)
        assert not page.tags & {"script", "onerror", "link", "iframe"}
        assert all(link.startswith(("#", "data:image/svg+xml;base64,")) for link in page.links)
        shown = [path.parent.name] if path.parent.name in NAMES else NAMES
        assert all(name in page.text for name in (*shown, "</title><script>", "synthetic"))
        assert ("not private" in page.text.lower()) == (path.parent != run.folder)
    assert set(NAMES) <= set(ElementTree.parse(run.folder / "figures/forest-auroc.svg").getroot().itertext())
    assert all(ElementTree.parse(path).find(".//{*}script") is None for path in run.folder.rglob("*.svg"))
    cells = {cell for path in run.folder.rglob("*.csv") for row in rows(path) for cell in row}
    assert "'=1+1" in cells
    assert not [cell for cell in cells if re.match(r"[=+@]|-(?![\d.e-]+$)", cell)]


def test_the_command_makes_the_same_files_again_and_keeps_any_other(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("*.svg", "tables", "model"))
    (copy / "report.html").write_text("damaged")
    (copy / "figures/mine.png").write_text("mine")
    result = clinmm("report", copy)
    assert (result.returncode, result.stdout.count("report.html")) == (0, 6)
    assert report_files(copy) == report_files(run.folder)
    assert (copy / "figures/mine.png").read_text() == "mine"


def test_a_sites_folder_is_rebuilt_alone(run, tmp_path):
    shutil.copy(run.folder / "sites" / NAMES[1] / "metrics.json", tmp_path)
    assert rebuild_reports(tmp_path) == [tmp_path / "report.html"]
    assert report_files(tmp_path) == report_files(run.folder / "sites" / NAMES[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "Give the folder of a run"),
        (lambda text: text[:-99], "cut short"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "Upgrade"),
        (lambda text: text.replace('"held_out"', '"other"'), "altered"),
        (lambda text: text.replace('"low": ', '"low": "x", "was": '), "altered.*auroc.low: Input should be"),
        (lambda text: text.replace('"kind": "binary"', '"kind": "ranking"'), "study.task: kind is 'ranking'"),
        (lambda text: text.replace('"se"', '"other"', 1), "auroc is no estimate"),
        (lambda text: text.replace('"=1+1"', '"other"', 1), "name different sites"),
        (lambda text: text.replace('"roc"', '"other"'), "altered"),
    ],
)
def test_a_damaged_run_is_named_and_nothing_is_written(run, tmp_path, change, message):
    if change:
        (tmp_path / "results.json").write_text(change((run.folder / "results.json").read_text()))
    with pytest.raises(ClinmmError, match=message):
        rebuild_reports(tmp_path)
    assert not report_files(tmp_path)


def test_the_finding_says_when_there_is_no_forecast_no_average_or_no_estimate(run):
    results = json.loads(json.dumps(run.results))
    results["pooled"]["auroc"]["prediction_low"] = 0.1
    assert "too few or too unlike" in findings(Results(**results))[0]
    results["pooled"] = dict.fromkeys(results["pooled"]) | {"not_estimated": "too few"}
    assert "no forecast for a new site: too few" in findings(Results(**results))[0]
    results["held_out"] = {site: dict.fromkeys(metrics) for site, metrics in results["held_out"].items()}
    page = shared_report(Results(**results)).html()
    assert "No site gave an estimate" in page
    assert '<img src="data' not in page


def test_the_rows_of_the_results_are_those_of_the_table_of_measures(run):
    _, *table = rows(run.folder / "tables/measures.csv")
    wanted = [(row[0].removeprefix("'") or None, row[1], *map(float, (row[2], *row[4:6]))) for row in table]
    assert Results.read(run.folder / "results.json").rows() == wanted


def test_many_sites_are_drawn_a_page_at_a_time(run):
    results = Results(**run.results)
    metrics = results.held_out[NAMES[0]]
    figures = forest(AUROC, {f"site {n}": metrics for n in range(35)}, results.pooled, 0.5, "")
    first, second = (set(ElementTree.fromstring(figure.svg).itertext()) for figure in figures)
    assert ("site 29" in first, "Pooled" in first, {"site 30", "Pooled"} <= second) == (True, False, True)


def test_a_saved_model_is_not_said_to_be_new_to_a_site_that_trained_it(run, tmp_path):
    saved, (folder,) = load_model(run.folder), find_sites(run.folder.parent / "sites" / NAMES[1])
    member = Member(name=NAMES[1], origin="synthetic", signing_key="0" * 64, trains=False)
    frozen = freeze(saved.study, [member], saved.hash)
    releases = {query.name: [50.0] * query.size for query in evaluation_queries(saved.study)}
    progress = Progress(summaries={NAMES[1]: Summary(releases=releases)}, asked_to_evaluate={NAMES[1]})
    write_results(tmp_path, Coordinator(frozen, plan_of(frozen), Host(), progress), seeded=False, saved=saved)
    (tmp_path / "site").mkdir()
    write_site_results(tmp_path / "site", NAMES[1], frozen, load_cohort(folder, saved.study), saved.network, saved)
    shared, own = (Parsed(path / "report.html").text for path in (tmp_path, tmp_path / "site"))
    assert ("no external validation" in shared, "never saw" in shared) == (True, False)
    assert ("trained here too" in own, "Without having seen" in own) == (True, False)


def test_a_sites_report_says_whether_joining_was_worth_it(run):
    for site, metrics in run.exact.items():
        joining, text = metrics["joining"], Parsed(run.folder / "sites" / site / "report.html").text
        gain = joining["difference"]["auroc"]
        assert gain["estimate"] == pytest.approx(metrics["auroc"]["estimate"] - joining["alone"]["auroc"]["estimate"])
        assert ("joining? Yes." in text, "Not for accuracy" in text) == (gain["low"] > 0, gain["high"] < 0)
        stays = [group["stays"] for group in metrics["subgroups"].values()]
        assert sum(stays[:2]) == sum(stays[2:]) == metrics["stays"]


def test_predict_uses_a_sites_recalibration_there_and_nowhere_else(run, tmp_path):
    model, sites, site = run.folder / "model", run.folder.parent / "sites", NAMES[3]
    path = run.folder / "sites" / site / "recalibration.json"
    risks = predict(model, sites / site, tmp_path / "risk.csv", recalibration=path)[0]["risk"]
    assert risks.sum() == pytest.approx(run.exact[site]["events"], abs=0.01)
    (other := tmp_path / "other.json").write_text(path.read_text().replace('"model_hash": "', '"model_hash": "0'))
    wrong = [(sites, path, "alone"), (sites / site, other, "another model")]
    for folder, file, message in [*wrong, (sites / site, path.with_name("metrics.json"), "not a recalibration")]:
        with pytest.raises(ClinmmError, match=message):
            predict(model, folder, tmp_path / "refused.csv", recalibration=file)


def test_the_comparison_is_exact_paired_and_kept_out_of_what_is_shared(run):
    models = run.comparison["models"]
    assert list(models) == ["study", "without_dp", "pooled"]
    for site, metrics in run.exact.items():
        own, other = metrics["auroc"], models["without_dp"]["sites"][site]["auroc"]
        gain = models["without_dp"]["difference"]["sites"][site]["auroc"]
        assert models["study"]["sites"][site]["auroc"] == own
        assert gain["estimate"] == pytest.approx(other["estimate"] - own["estimate"])
        assert gain["se"] < np.hypot(own["se"], other["se"])
    assert models["without_dp"]["difference"]["mean"]["auroc"]["estimate"] > 0
    assert (
        f"{models['pooled']['mean']['auroc']['estimate']:.3f}" in comparison_findings(Comparison(**run.comparison))[2]
    )
    assert "without_dp" not in (run.folder / "results.json").read_text()


@pytest.fixture(scope="module")
def cohorts(sites):
    return {folder.name: load_cohort(folder, study()).labelled() for folder in find_sites(sites)}


@pytest.mark.slow
def test_an_alternative_is_trained_as_the_real_federation_would_train_it(cohorts, tmp_path):
    chosen = study("model.name=logistic", "training.rounds=3", "privacy.noise=shared")
    real = run_in_process(make_plan(chosen, list(cohorts)), cohorts, tmp_path, 0, lambda *stage: None)
    ours = held_out_models(Alternative("", chosen), cohorts, 0, lambda done: None)
    assert all(ours[site] == pytest.approx(real[site], abs=1e-4) for site in cohorts)


def test_pooled_data_is_the_federation_when_every_patient_is_in_every_step(cohorts):
    """No stay is drawn here, since each is its own patient. Every site numbers its patients from zero.

    The clip cuts no step. A much larger one would make the fixed-point uploads coarse.
    """
    cohorts = {
        site: replace(each, inputs=replace(each.inputs, patient=torch.arange(len(each.inputs))))
        for site, each in cohorts.items()
    }
    chosen = study(*LOGISTIC, "training.sampling_rate=1", "privacy.clip=20")
    apart, pooled = (held_out_models(each, cohorts, 0, lambda done: None) for each in alternatives(chosen).values())
    assert all(pooled[site] == pytest.approx(apart[site], abs=1e-4) for site in cohorts)


def test_each_alternative_changes_one_thing():
    found = alternatives(study("model.name=mstgca"))
    settings = {name: (each.study.model.name, each.study.privacy.enabled, each.pooled) for name, each in found.items()}
    assert settings == {
        "without_dp": ("mstgca", False, False),
        "pooled": ("mstgca", False, True),
        "logistic": ("logistic", True, False),
    }
    assert list(alternatives(study("privacy.enabled=false"))) == ["pooled", "logistic"]
