"""Reading every site on this machine."""

from clinmm.data.site import Cohort, load_cohort, outcome_problem
from clinmm.data.store import SiteFolder
from clinmm.runtime.errors import CHECK_HINT, ClinmmError, raise_problems
from clinmm.study.schema import Study


def checked_cohorts(folders: list[SiteFolder], study: Study) -> dict[str, Cohort]:
    """What each hospital would do on its own machine before it approves."""
    cohorts, problems = {}, []
    for folder in folders:
        try:
            cohorts[folder.name] = load_cohort(folder, study)
        except ClinmmError as error:
            problems.append(str(error))
            continue
        if problem := outcome_problem(cohorts[folder.name].labelled(), study):
            problems.append(problem)
    raise_problems(problems, CHECK_HINT)
    return cohorts
