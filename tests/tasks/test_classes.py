import pytest

from clinmm.data.task_labels import labels_of
from clinmm.runtime.errors import ClinmmError
from clinmm.study.schema import Study
from clinmm.tasks.multiclass.config import Config, Interventions
from clinmm.tasks.multiclass.labels import with_plans
from tests.support import TASKS, event_table, study

TASK = Config(kind="multiclass", index="IN", observe="10h", outcome="RISK", horizon="5h", classes=["low", "High", "3"])
find_stays = labels_of(Study(name="classes", task=TASK)).found


@pytest.mark.parametrize(
    ("events", "label"),
    [
        ([(11, "RISK//low")], "low"),
        ([(15, "RISK//HIGH")], "High"),
        ([(11, "RISK//high//by nurse")], "High"),
        ([(11, "RISK", None, None, " Low ")], "low"),
        ([(11, "RISK", 3.0)], "3"),
        ([(5, "RISK//High"), (10, "RISK//High"), (12, "RISK//low"), (13, "RISK//3")], "low"),
        ([(12, "RISK//High"), (12, "RISK//low")], "High"),
        ([(11, "RISK//other"), (12, "RISK//low")], "low"),
        ([(16, "RISK//low")], None),
        ([(11, "RISKY//low")], None),
        ([], None),
    ],
)
def test_the_class_is_the_first_after_the_prediction(events, label):
    stays = find_stays(event_table((1, 0, "IN"), *((1, *event) for event in events), (2, 11, "RISK//3")))
    assert stays.select("excluded", "label").rows() == [(None, label)]


def test_a_plan_is_the_actions_that_follow_in_order():
    hours = {9: "d", 10: "d", 11: "c", 12: "c", 13: "other", 14: "B", 16: "d", 31: "a", 32: "b", 33: "c", 34: "d"}
    actions = [(1, hour, f"ACTION//{name}") for hour, name in hours.items()]
    events = event_table((1, 0, "IN"), (1, 20, "IN"), (2, 0, "IN"), (1, 14, "ACTION//a"), *actions)
    rules = Interventions(actions=list("abcd"), within="5h", length=3)
    assert with_plans(find_stays(events), events, rules)["plan"].to_list() == [[3, 1, 2], [1, 2, 3], [0, 0, 0]]
    assert with_plans(find_stays(events.clear()), events.clear(), rules).is_empty()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["task.kind=multiclass"], "task.classes is missing"),
        (['task.classes=["a", "b"]'], 'task.classes. It needs kind = "multiclass"'),
        ([*TASKS["multiclass"], 'task.classes=["a", "A"]'], "names one twice"),
        ([*TASKS["plan"], 'task.plan.incompatible=[["a", "z"]]'], "'z', which is not one of the actions"),
        ([*TASKS["plan"], "task.plan.lenght=3"], "Did you mean length"),
    ],
)
def test_a_wrong_task_is_explained(settings, cause):
    with pytest.raises(ClinmmError, match=cause):
        study(*settings)
