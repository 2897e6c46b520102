"""What the terminal, the report and the model card say about a study's results, in one wording."""

from typing import TYPE_CHECKING

from clinmm.study.words import counted, listed

if TYPE_CHECKING:  # Every command imports this module, and `--help` does without NumPy.
    from clinmm.evaluation.results import Results
    from clinmm.statistics.estimates import Interval, PooledEstimate

DISCLAIMER = "clinmm is research software. Its models are not medical devices, and are not validated for clinical use."
SYNTHETIC = "These results come from synthetic data. They say nothing about real patients."


def estimate_text(measure: "Interval | None", digits: int = 3, *, signed: bool = False) -> str:
    if measure is None:
        return "not estimated"
    estimate, low, high = (f"{x:{'+' * signed}z.{digits}f}" for x in (measure.estimate, measure.low, measure.high))
    return f"{estimate} ({low} to {high})"


def point_text(measure: "Interval | None", digits: int = 3) -> str:
    return f"{measure.estimate:z.{digits}f}" if measure else ""


def prediction_text(pooled: "PooledEstimate | None", digits: int = 3) -> str:
    return f"{pooled.prediction_low:z.{digits}f} to {pooled.prediction_high:z.{digits}f}" if pooled else ""


def count_text(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def privacy_statement(results: "Results") -> str:
    privacy = results.privacy
    if privacy is None:
        model = "the model and " * results.study.has_model
        return f"Differential privacy was off: {model}these results can reveal individual patients."
    budget = f"a total epsilon of {privacy.epsilon:g} and a delta of {privacy.delta:g}"
    if results.seeded:
        return f"Noise was added for {budget}, but it came from a seed. A seeded run protects nobody."
    return (
        f"All that left each site is differentially private for adding or removing one patient, at {budget}. "
        f"The most that a site spent is {max(privacy.spent.values()):.2f}."
    )


def cautions(results: "Results") -> list[str]:
    """Return whatever a reader must know to take the results for what they are, a sentence or two for each."""
    trainings = results.trainings
    notes = [SYNTHETIC] if results.synthetic else []
    if results.stopped:
        notes.append(f"These results are partial, and there is no final model. {results.stopped}")
    if any(site.origin in ("unit", "pool of units") for site in results.sites.values()):
        notes.append("These sites are units, not separate hospitals, which may differ more than units do.")
    if pools := [site for site, about in results.sites.items() if about.origin in ("pool", "pool of units")]:
        notes.append(
            f"Small sites were pooled, into {listed(pools)}. A pool counts as one site, and hides the differences "
            "within it. The pools are outside epsilon: they were chosen by the sites' sizes."
        )
    if any(site.origin == "artificial" for site in results.sites.values()):
        notes.append("These sites are artificial: patients were dealt at random, so this is no external validation.")
    if seen := [site for site, about in results.sites.items() if about.seen]:
        notes.append(f"The model holds data from {', '.join(seen)}, so its figures there are no external validation.")
    if results.study.drafted:
        declared = ", which its author has declared public" if results.study.drafted == "declared-public" else ""
        notes.append(f"Epsilon excludes the study's ranges and categories{declared}: they were drafted from data.")
    if start := results.study.training.start:
        notes.append(
            f"Training began from the saved model {start[:8]}. Epsilon excludes its data, and a site is held out only "
            "if none of its patients are in them."
        )
    notes += [f"{site} {about.left} during the study." for site, about in results.sites.items() if about.left]
    if any(training.noise_sharers > 1 for training in trainings):
        notes.append("The noise was shared: each site's privacy rests on the others having added their part.")
    if trainings and not results.study.aggregation.secure:
        notes.append("Secure aggregation was off: the coordinator saw each site's updates.")
    elif any(len(training.sites) == 1 for training in trainings):
        rests = "rest on differential privacy alone" if results.privacy else "had no protection"
        notes.append(f"Folds of one site have nothing to mask, so their updates {rests}.")
    if any(training.masked for training in trainings) and results.privacy is None:
        notes.append("Without noise, masking does not stop a coordinator from comparing sums to isolate a site.")
    if any(t.masked and max(t.threshold, len(t.sites) - len(t.rounds_missed)) == 2 for t in trainings):
        notes.append("In a sum of two sites, each can work out the other's update.")
    unestimated = {site: result.not_estimated for site, result in results.held_out.items()}
    partly = {site: unestimated.pop(site) for site, result in results.held_out.items() if result.has_estimates}
    doubted = {site: result.caution for site, result in results.held_out.items()}
    forms = (unestimated, "No estimate for {}: {}."), (partly, "Few estimates for {}: {}."), (doubted, "At {}, {}.")
    for reasons, form in forms:
        for reason in dict.fromkeys(filter(None, reasons.values())):
            notes.append(form.format(", ".join(site for site in reasons if reasons[site] == reason), reason))
    calibrates = results.privacy and "calibration" in results.privacy.releases
    for training in trainings:
        which = f"the fold without {', '.join(training.held_out)}" if training.held_out else "the final training"
        if training.given_up:
            notes.append(f"{which[0].upper()}{which[1:]} was given up: {training.given_up}.")
        elif calibrates and not (training.calibration or results.stopped):
            notes.append(f"Every round of calibration failed in {which}, so its risks may be too low.")
        if training.rounds_skipped:
            notes.append(f"The study skipped {counted(training.rounds_skipped, 'failed round')} in {which}.")
        notes += [f"In {which}, {site} missed {counted(n, 'round')}." for site, n in training.rounds_missed.items()]
        if training.updates_at_bound:
            notes.append(f"In {which}, the fixed-point bound cut {counted(training.updates_at_bound, 'update')}.")
    return notes
