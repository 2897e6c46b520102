"""Every message that a site sends is recorded, and every value in it is accounted for."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest
from scipy import stats

from clinmm.privacy.randomness import Randomness
from tests.support import MODELS, OpenSite, federation, study


def recorded(sites):
    sent = []

    def wrap(name, app):
        def record(message, context):
            reply = app(message, context)
            step = json.loads(message.content["body"]["json"])["step"]
            sent.append((name, step, reply, set(sites.ledgers[name].releases(sites.frozen.hash))))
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
    for name, step, reply, in_ledger in recorded(sites):
        site = sites.sites[name]
        seen.add(kind := step["step"])
        assert not reply.has_error()
        assert set(reply.content) == ({"body", "vector"} if kind == "upload" else {"body"})
        assert list(reply.content["body"]) == ["json"]
        body = json.loads(reply.content["body"]["json"])
        answer = body.pop("answer")
        assert body == {"charge": None}
        releases = answer.get("releases", {})
        if kind == "count":
            assert list(answer) == ["counts", "tallies", "signature"]
            assert (answer["tallies"], is_hex(answer["signature"], 64)) == ([], True)
            releases = {"count": answer["counts"]}
        elif kind == "evaluate":
            assert list(answer) == ["releases"]
            assert list(releases) == ["evaluation", "characteristics", "subgroups"]
        elif kind == "upload":
            assert answer == {"uploaded": True}
            assert f"training {step['training']} round {step['round']}" in in_ledger
            (array,) = reply.content["vector"].values()
            assert len(array.data) == 4 * ((6 if step["round"] >= 2 else site.size) + 1)
            masked.append(np.frombuffer(array.data, "<u4"))
        elif kind == "locate":
            assert answer == {"reached": {}, "runs": {"approval": 1}}
        else:
            assert answer == {"key": site.gate.masks.key.hex()}
        for release, counts in releases.items():
            assert release in in_ledger
            assert np.all(16 * np.array(counts) % 1 == 0)
            exact = OpenSite(sites.plan, site.inputs, site.labels).exact(release, sites.scored[name], Randomness())
            noise[release] += list((counts - exact) / sites.plan.queries[release].noise)
    assert seen == {"locate", "count", "advertise", "upload", "evaluate"}
    assert len(masked) == 4 * (3 * 2 + 4 * 3)
    calibrations = np.concatenate([words for words in masked if len(words) == 7])
    assert all(stats.kstest(words / 2**32, "uniform").pvalue > 1e-10 for words in [*masked, calibrations])
    for draws in noise.values():
        assert np.mean(np.array(draws) == 0) < 0.5
        assert stats.kstest(draws, "norm").pvalue > 1e-8


def test_the_shape_of_the_conversation_does_not_depend_on_the_patients(tmp_path, monkeypatch):
    monkeypatch.setattr("clinmm_server.rounds.RESTART_SECONDS", 1e9)

    def shape(folder, sizes):
        sent = recorded(federation(folder, study("training.rounds=2"), sizes))
        return [
            (step["step"], list(reply.content), re.sub(r'"[0-9a-f]{32,}"|-?\d[\d.e+-]*', "#", text))
            for name, step, reply, _ in sent
            if name == "a" and (text := reply.content["body"]["json"])
        ]

    assert shape(tmp_path / "empty", (0, 50, 50)) == shape(tmp_path / "full", (90, 50, 50))
