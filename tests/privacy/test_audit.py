import pytest
from audit import audit, lower_bound


@pytest.mark.parametrize(("canaries", "delta", "bound"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)])
def test_the_lower_bound_gives_the_figures_of_its_paper(canaries, delta, bound):
    assert lower_bound(canaries, 100, 75, delta, 0.05) == pytest.approx(bound, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["none", "no noise", "no clipping"])
def test_canaries_show_a_false_epsilon_only_where_the_trainer_is_faulty(fault):
    bound, right = audit("logistic", 2, fault, canaries=400)
    assert (bound > 2) == (fault != "none")
    assert right > 0.52, "an audit that learns nothing shows nothing"
