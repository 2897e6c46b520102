"""The report's account of who took part, what was done, and what left the sites."""

from clinmm.evaluation.metrics import TaskMetrics
from clinmm.evaluation.results import Results
from clinmm.report.page import Block, Section, Table, Text
from clinmm.report.statements import count_text, privacy_statement
from clinmm.study.encoders import ENCODERS
from clinmm.study.features import MEASURED
from clinmm.study.model import Model
from clinmm.study.words import counted

_CORRECTED_FIT = (
    " Each measure was taken on a smooth fit to the noised histogram, and corrected to first order for what the fit "
    "missed. The intervals of ratios are Fieller's."
)
_KINDS = {
    "static": "patient characteristic",
    "vitals": "vital sign",
    "labs": "laboratory test",
    "scales": "clinical scale",
    "codes": "coded condition",
    "medication": "medication",
    "notes": "clinical note type",
    "images": "image type",
}
_POOLED_SUMS = (
    " Ratios were pooled from the sites' noised sums by penalised quasi-likelihood, so a site counts even where it has "
    "no figure of its own. The prediction interval is at least as wide as the spread that chance could have hidden."
)


def design(results: Results) -> str:
    """Return the sentences that say which sites scored which model."""
    folds = [training.held_out for training in results.trainings if training.held_out and not training.given_up]
    validators = [site for site, about in results.sites.items() if not about.trains]
    sites, parts = sum(map(len, folds)), []
    if folds:
        who = f"Each of {sites} sites" if sites == len(folds) else f"Each of {len(folds)} groups of the {sites} sites"
        parts.append(f"{who} was left out of training in turn, and the model was then validated on its patients.")
    elif results.trainings and results.study.evaluation.folds == 0:
        parts.append("No training site was held out, so there is no held-out result for any of them.")
    if validators:
        where = ", ".join(validators)
        parts.append(
            f"The final model was scored at {where}, which did not train." if parts else f"It was scored at {where}."
        )
    return " ".join(parts)


def participants(results: Results, metrics: TaskMetrics) -> Section:
    sites, held_out, trainings = results.sites, results.held_out, results.trainings
    scored = [site for site, result in held_out.items() if result.patients is not None]
    estimated = [site for site in scored if held_out[site][metrics.headline]]
    flow = (
        f"Of the study's {counted(len(sites), 'site')}, "
        f"{sum(bool(about.left) for about in sites.values()) or 'none'} left before its end, "
        f"{len(scored) or 'none'} validated a model, and {len(estimated) or 'none'} had enough patients for an "
        "estimate."
    )
    by_site = {site: held_out[site].classes or about.classes or [] for site, about in sites.items()}

    def numbers(counts: list[int], patients: int | None = None) -> list[str]:
        if not counts:
            return [count_text(patients), *[""] * len(metrics.classes)]
        return [count_text(sum(counts)), *(f"{n:,} ({n / max(sum(counts), 1):.0%})" for n in counts)]

    rows = []
    for site, about in sites.items():
        joined = sum(site in training.summed_sites for training in trainings)
        status = about.left or ("yes" if site in estimated else "too few patients" if site in scored else "no")
        size = held_out[site].stays or held_out[site].patients
        rows.append([site, *numbers(by_site[site], size), str(joined), status])
    if summed := len(sites) > 1 and all(by_site.values()):
        rows.append(["All", *numbers([sum(column) for column in zip(*by_site.values(), strict=True)]), "", ""])
    task = results.study.task
    cap = task.most_rows
    unit = "Patients" if cap == 1 else f"{task.row_name.capitalize()}s"
    header = ["Site", unit, *(name[:1].upper() + name[1:] for name in metrics.classes), "Models trained", "Validated"]
    caption = (
        f"{unit} in the cohort{', by noised counts' if results.privacy else ''}. A patient with several "
        f"{task.row_name}s counts {'once' if cap == 1 else f'up to {cap} times'}. How many stays were left out, and "
        "why, is in each site's own report."
    )
    return Section("Participants", [Text(flow), Table("participants", caption, header, rows, totals=int(summed))])


def privacy(results: Results) -> Section:
    blocks: list[Block] = [Text(privacy_statement(results))]
    if spending := results.privacy:
        releases = [
            [each.text[:1].upper() + each.text[1:], f"{each.share:.0%}", f"{each.sigma:g}"]
            for each in spending.releases.values()
        ]
        spent = [[site, f"{epsilon:.2f}"] for site, epsilon in spending.spent.items()]
        covers = (
            "That covers all that a site released in this study. A patient treated at two sites is counted at each."
        )
        blocks += [
            Text(
                "Epsilon bounds how much more likely any result becomes because one patient's record was used: the "
                "smaller, the stronger. No record left any site, and this report is made from the releases below alone."
            ),
            Table("releases", "What left each site.", ["Release", "Share of budget", "Noise multiplier"], releases),
        ]
        if len({epsilon for _, epsilon in spent}) > 1:
            blocks.append(Table("epsilon", covers, ["Site", "Epsilon spent"], spent, style="dense"))
        else:
            blocks.append(Text(covers, "small"))
    return Section("Privacy", blocks)


def methods(results: Results, metrics: TaskMetrics) -> Section:
    study, trainings, private = results.study, results.trainings, results.privacy is not None
    blocks: list[Block] = [
        Text(metrics.cohort_text(), lead="Cohort"),
        Text(_predictors(results), lead="Predictors"),
        Text(_model(study.model, results.weights), lead="Model"),
    ]
    cap = study.task.most_rows
    stays = study.task.rows_text
    stored = results.privacy and results.privacy.releases.get("evaluation")  # An earlier version's may differ.
    summary = stored.text if stored else metrics.summary_text
    has_ratios = any("ratios" in result.details for result in results.held_out.values())
    clustering = f" They allow for a patient's {study.task.row_name}s being alike, and err on the wide side." * (
        cap > 1
    )
    if trainings:
        method = study.training.describe(study.privacy, study.model, study.task)
        calibration = (
            " Private training can bias risks, so each model was then recalibrated at the sites that trained it."
        ) * any(each.calibration for each in trainings)
        rows = [
            [
                f"Without {', '.join(each.held_out)}" if each.held_out else "Final model",
                str(len(each.summed_sites if each.held_out else results.trained_sites)),
                "yes" if each.masked else "no",
                str(each.rounds_completed),
                str(each.rounds_skipped),
            ]
            for each in trainings
        ]
        header = ["Training", "Sites", "Masked", "Rounds completed", "Rounds skipped"]
        blocks += [
            Text(
                f"{method}{calibration} No correction was made for class imbalance. {_final_model(results)}",
                lead="Training",
            ),
            Table("trainings", "The trainings.", header, rows),
        ]
    else:
        blocks.append(Text(f"Nothing was trained. The model has the hash {study.model_hash}.", lead="Training"))
    if study.evaluation.folds == 0 and all(about.trains for about in results.sites.values()):
        return Section("Methods", [*blocks, Text(design(results), lead="Validation")])
    blocks += [
        Text(
            f"{design(results)} A site released {summary}, over {stays} of each patient. "
            f"{metrics.method_text(private)}{_CORRECTED_FIT * has_ratios} Intervals are 95%, by the delta method or a "
            f"score test, and allow for sampling error{' and privacy noise' * private}. They leave out the random "
            f"variation of training.{clustering}",
            lead="Validation",
        ),
        Text(
            "Three or more sites are pooled by random-effects meta-analysis, with the variance between sites "
            "by REML and the Knapp-Hartung interval: on the logit scale for measures between 0 and 1, and the log "
            "scale for ratios and errors. The prediction interval for a new site has two degrees of freedom fewer "
            "than there are sites, so with few it is wide. I² is the share of the spread that chance does not explain. "
            f"Folds share training data, which the pooling ignores.{_POOLED_SUMS * has_ratios}",
            lead="Pooling",
        ),
    ]
    return Section("Methods", blocks)


def _predictors(results: Results) -> str:
    kinds = [counted(count, _KINDS[modality]) for modality, count in results.features.items()]
    listed = " and ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))
    is_series = results.features.keys() & set(MEASURED) and results.study.model.name != "glm"
    return (
        f"The model read {listed}, with each level of a category counted as one. Nothing recorded after the time of "
        "prediction was used. Values were standardised by constants that the study fixed in advance, the same at every "
        "site, and those outside a plausible range were treated as missing. A missing value was replaced by "
        f"{'the last one recorded or else by ' * bool(is_series)}a fixed typical value, with an indicator that it was "
        "missing."
    )


def _final_model(results: Results) -> str:
    *folds, final = results.trainings
    if not folds:
        return "There was one training, at all training sites."
    made = "was trained in the same way, with no site held out"
    if final.first_round:
        finished = counted(sum(not fold.given_up for fold in folds), "fold")
        more = results.study.training.rounds - final.first_round
        made = f"is the mean of the models of {finished}, which began from the same random weights"
        made += f", after {counted(more, 'more round')} at all sites" * bool(more)
    return f"The final model {made}. So the folds validate the method that made it, and not its own weights."


def _model(model: Model, weights: int) -> str:
    package = model.package
    about = f"The encoder {model.name}, from the package {package}" if package else ENCODERS[model.name].about
    text = f"{about}, with {weights:,} weights."
    if not model.is_linear:
        text += f" It read the window in {counted(model.steps, 'time step')}, with a dropout of {model.dropout:g}."
        text += " Its last layer also read summaries of each feature." * model.direct
    if model.graph:
        text += f" Its graph linked each patient to {model.graph}."
    return text + f" These parts were switched off: {', '.join(model.without)}." * bool(model.without)
