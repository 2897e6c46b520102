import numpy as np
import pytest

from clinmm_server.checkpoints import Checkpoints, DamagedStudyError
from clinmm_server.progress import Log, Progress

STUDY = "ab" * 32


def at(*completed):
    return Progress(logs={training: Log(rounds=count) for training, count in enumerate(completed)})


def filled(value):
    return {"weights": np.full(3, value, np.float32)}


@pytest.mark.parametrize("following", [at(6), at(5, 0)], ids=["the next round", "the next training"])
def test_a_crash_before_or_after_the_progress_is_stored_finds_its_weights(tmp_path, following):
    checkpoints = Checkpoints(tmp_path, STUDY)
    assert checkpoints.read(at()) is None
    checkpoints.write(at(5), filled(1))
    checkpoints.write(following, filled(2))
    assert checkpoints.read(at(5))["weights"].tolist() == [1, 1, 1]
    checkpoints.tidy(following)
    assert checkpoints.read(following)["weights"].tolist() == [2, 2, 2]
    assert len(list(tmp_path.glob("*/*"))) == 1
    checkpoints.delete()
    assert not list(tmp_path.iterdir())


def test_a_matrix_comes_back_as_it_was_whatever_its_order_in_memory(tmp_path):
    checkpoints, matrix = Checkpoints(tmp_path, STUDY), np.arange(6.0).reshape(2, 3).T
    checkpoints.write(at(1), filled(1) | {"matrix": matrix})
    assert np.array_equal(checkpoints.read(at(1))["matrix"], matrix)


def test_a_checkpoint_that_is_missing_cut_short_or_changed_names_the_remedy(tmp_path):
    checkpoints = Checkpoints(tmp_path, STUDY)
    checkpoints.write(at(5), filled(1))
    (path,) = tmp_path.glob("*/*")
    whole = path.read_bytes()
    with pytest.raises(DamagedStudyError, match="restore FILE"):
        checkpoints.read(at(6))
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(DamagedStudyError, match=path.name):
                checkpoints.read(at(5))
