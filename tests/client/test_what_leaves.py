"""Every message that a site sends is recorded, and every value in it is accounted for."""

import json
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from clinmm.privacy.randomness import Randomness
from tests.support import MODELS, federation, study

HEX = {
    "sealing_key": 32,  # Public keys and signatures.
    "masking_key": 32,
    "signature": 64,
}


def recorded(sites):
    sent = []

    def wrap(name, app):
        def record(message, context):
            reply = app(message, context)
            steps = json.loads(message.content["body"]["json"])["steps"]
            sent.append((name, steps, reply, set(sites.ledgers[name].releases(sites.frozen.hash))))
            return reply

        return record

    sites.run(wrap)
    return sent


def is_hex(text, size):
    return re.fullmatch(f"[0-9a-f]{{{2 * size}}}", text) is not None


@pytest.mark.parametrize("model", MODELS)
def test_a_site_sends_nothing_but_masked_noised_or_public_values(tmp_path, model):
    settings = ("training.rounds=2", "privacy.buckets=2", "evaluation.subgroups=true")
    sites = federation(tmp_path, study(*MODELS[model], *settings), seed=None)
    noise, masked, seen = defaultdict(list), [], set()
    for name, steps, reply, in_ledger in recorded(sites):
        site, kinds = sites.sites[name], [step["step"] for step in steps]
        assert not reply.has_error()
        assert set(reply.content) == ({"body", "vector"} if "upload" in kinds else {"body"})
        assert list(reply.content["body"]) == ["json"]
        ((key, answers),) = json.loads(reply.content["body"]["json"]).items()
        assert key == "answers"
        for step, answer in zip(steps, answers, strict=True):
            seen.add(kind := step["step"])
            labels = site.learner._labels.numpy() != 0
            assert np.all(16 * np.array(answer.get("counts", 0)) % 1 == 0)
            if kind == "count":
                assert list(answer) == ["counts", "tallies", "signature"]
                assert answer["tallies"] == []
                assert "count" in in_ledger
                noise["count"] += list((np.ravel(answer["counts"]) - np.bincount(labels)) / sites.plan.count.sigma)
            elif kind == "evaluate":
                assert list(answer) == ["releases"]
                assert list(answer["releases"]) == ["evaluation", "characteristics", "subgroups"]
                for release, counts in answer["releases"].items():
                    assert release in in_ledger
                    assert np.all(16 * np.array(counts) % 1 == 0)
                    mechanism = sites.plan.evaluations[release]
                    exact = site.learner.evaluate(
                        release, sites.scored[name], replace(mechanism, sigma=0), Randomness()
                    )
                    noise[release] += list((counts - exact) / mechanism.noise)
            elif kind == "upload":
                assert answer == {"uploaded": True}
                assert f"training {step['round']['training']} round {step['round']['round']}" in in_ledger
                (array,) = reply.content["vector"].values()
                assert len(array.data) == 4 * ((6 if step["round"]["round"] >= 2 else site.learner.size) + 1)
                masked.append(np.frombuffer(array.data, "<u4"))
            elif kind in ("share", "open"):
                assert list(answer) == ["shares"]
                assert set(answer["shares"]) <= set(sites.sites)
                assert all(is_hex(share, 48 if kind == "share" else 16) for share in answer["shares"].values())
            else:
                assert all(is_hex(value, HEX[field]) for field, value in answer.items())
    assert seen == {"count", "advertise", "share", "upload", "confirm", "open", "evaluate"}
    assert len(masked) == 4 * 4 * (2 + 3)
    calibrations = np.concatenate([words for words in masked if len(words) == 7])
    assert all(stats.kstest(words / 2**32, "uniform").pvalue > 1e-10 for words in [*masked, calibrations])
    for draws in noise.values():
        assert np.mean(np.array(draws) == 0) < 0.5
        assert stats.kstest(draws, "norm").pvalue > 1e-8


def test_the_shape_of_the_conversation_does_not_depend_on_the_patients(tmp_path):
    def shape(folder, sizes):
        sent = recorded(federation(folder, study("training.rounds=2"), sizes))
        return [
            (steps[0]["step"], list(reply.content), re.sub(r'"[0-9a-f]{32,}"|-?\d[\d.e+-]*', "#", text))
            for name, steps, reply, _ in sent
            if name == "a" and (text := reply.content["body"]["json"])
        ]

    assert shape(tmp_path / "empty", (0, 50, 50)) == shape(tmp_path / "full", (90, 50, 50))
