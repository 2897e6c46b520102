"""The items of TRIPOD+AI (Collins et al., BMJ 2024), with what the report covers and what its authors must add."""

from clinmm.evaluation.results import Results
from clinmm.report.page import Section, Table, Text
from clinmm.report.table_one import TITLE


def tripod(results: Results) -> Section:
    trained, subgroups = bool(results.trainings), results.study.evaluation.subgroups
    characteristics = "How the sites differ" if results.characteristics else TITLE * bool(results.table_one)
    ethics = "The study's reference" if results.study.about.ethics else ""
    rows = [
        ("1, 2 Title, abstract", "The opening finding", "Both, naming the population and the outcome"),
        ("3, 4 Background, objectives", "", "The clinical context, the intended use and users, known inequalities"),
        ("5 Data", "Participants: the sites", "The source of each site's data, and its dates"),
        ("6 Participants", "Methods: who is in the cohort", "The setting, and treatments received"),
        ("7 Data preparation", "Methods: ranges and scaling", "Each site's extraction, mapping and checks"),
        ("8 Outcome", "Methods: its code and horizon", "Why it was chosen, who assessed it, and any blinding"),
        ("9 Predictors", "Methods; the study file lists them", "Why they were chosen, and how they were measured"),
        ("10 Sample size", "Participants: the numbers", "Why that was enough"),
        ("11 Missing data", ", ".join(filter(None, ["Methods", characteristics])), "Why values are missing"),
        ("12 Analytical methods", "Methods: model, measures, heterogeneity", "Any tuning, and any earlier runs"),
        ("13 Class imbalance", "Methods: no resampling or weighting", ""),
        ("14 Fairness", "Subgroups" if subgroups else "", "Sex and age from each site's own report, and other groups"),
        ("15 Model output", "Methods, and any thresholds", "The reason for each threshold"),
        ("16 Training and evaluation", "Methods: the same study at each site", "Differences in setting or practice"),
        ("17 Ethical approval", ethics, "The approving bodies, and consent or its waiver"),
        ("18 Open science", "The study's hash and software", "Funding, conflicts, protocol, registration, access"),
        ("19 Patient involvement", "", "Any involvement of patients and the public"),
        (
            "20 Participants",
            ", ".join(filter(None, ["Participants", characteristics])),
            "" if results.flow else "Exclusions, from each site",
        ),
        ("21 Model development", "Participants: numbers at each site" if trained else "", "" if trained else "All"),
        ("22 Model specification", "The run's model folder" if trained else "The model's hash", "How to obtain it"),
        ("23 Model performance", "Performance, with intervals and heterogeneity", "" if subgroups else "Subgroups"),
        ("24 Model updating", "", "Any recalibration, from each site's own report"),
        ("25, 26 Interpretation, limits", "The cautions and Methods name some", "Both, in the light of other studies"),
        ("27 Usability", "", "Handling of poor inputs, the users' expertise, next steps"),
    ]
    text = "TRIPOD+AI is the reporting guideline for clinical prediction models. This report alone does not meet it."
    caption = "What the report covers, and what a paper's authors must add."
    return Section("TRIPOD+AI", [Text(text), Table("tripod", caption, ["Item", "Here", "To add"], rows, style="prose")])
