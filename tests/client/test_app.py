"""A site, asked things that an honest coordinator would not ask."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from clinmm.privacy.masking import digest
from clinmm.runtime.codes import Code
from clinmm.transport import protocol
from clinmm.transport.local_grid import LocalGrid
from clinmm.transport.protocol import Refused, Reply, Request
from clinmm.transport.records import MESSAGE_TYPE, pack, unpack
from clinmm_client.app import client_app
from tests.support import federation, study


class Asker:
    def __init__(self, folder, sizes, *settings):
        self.sites = federation(folder, study("model.name=logistic", "training.rounds=2", *settings), sizes, seed=None)
        self.site, self.faults = self.sites.sites["a"], []
        self.grid = LocalGrid(
            {
                7: client_app(
                    lambda study: self.site, self.sites.ledgers["a"], lambda study, fault: self.faults.append(fault)
                )
            }
        )
        self.weights = np.zeros(self.site.size, np.float32)

    def send(self, content):
        (reply,) = self.grid.send_and_receive([Message(content, 7, MESSAGE_TYPE)])
        return reply

    def ask(self, step, weights=None):
        reply = self.send(pack(Request(study=self.sites.frozen.hash, step=step), weights))
        body, vector = unpack(reply.content, Reply, "uint32")
        answer = body.answer
        assert vector is None or not isinstance(answer, Refused)
        return answer.code if isinstance(answer, Refused) else answer

    def released(self):
        return [name for name in self.sites.ledgers["a"].releases(self.sites.frozen.hash) if name != "approval"]


@pytest.fixture
def asker(tmp_path):
    return Asker(tmp_path, (30, 30, 30))


def upload(asker, training, number=0, sites=""):
    keys = {site: asker.sites.sites[site].gate.masks.key for site in sites}
    return protocol.Upload(training=training, round=number, counts={"a": asker.ask(protocol.Count())}, keys=keys)


def test_a_repeated_request_gets_the_same_bytes_or_a_refusal(tmp_path):
    asker = Asker(tmp_path, (30, 30))
    assert asker.ask(protocol.Count()) == asker.ask(protocol.Count())
    assert asker.ask(protocol.Evaluate(), asker.weights) == asker.ask(protocol.Evaluate(), asker.weights)
    assert asker.ask(protocol.Evaluate(), asker.weights + 1) == Code.ALREADY_RELEASED
    assert asker.ask(upload(asker, training=1), asker.weights) == protocol.Uploaded(uploaded=True)
    assert asker.ask(upload(asker, training=1), asker.weights) == Code.ALREADY_RELEASED
    assert asker.released() == ["count", "evaluation", "characteristics", "training 1 round 0"]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"training": 0}, Code.NOT_IN_PLAN),  # The fold that holds this site out.
        ({"training": 4}, Code.NOT_IN_PLAN),
        ({"training": 1, "number": 5}, Code.NOT_IN_PLAN),  # Past two rounds, and three of calibration.
        ({"training": 1, "number": 4}, Code.PROTOCOL),
        ({"training": 1}, Code.PROTOCOL),  # Without masks.
        ({"training": 1, "sites": "a"}, Code.PROTOCOL),
    ],
)
def test_an_update_outside_the_plan_or_without_masks_is_refused(asker, options, code):
    step = upload(asker, **options)
    assert asker.ask(step, asker.weights) == code
    assert asker.released() == ["count"]


def test_the_coordinator_cannot_choose_a_sites_weight(tmp_path):
    asker = Asker(tmp_path, (30, 30))
    step = upload(asker, training=1)
    inflated = step.counts["a"].model_copy(update={"counts": [1e9, 0.0]})
    for counts in ({"a": inflated}, step.counts | {"b": inflated}, {}):
        assert asker.ask(step.model_copy(update={"counts": counts}), asker.weights) == Code.PROTOCOL


def signed(asker, site, counts):
    """What a site that colludes with the coordinator can make."""
    key = asker.sites.sites[site]._signing_key
    return protocol.SignedCount(
        counts=counts, signature=key.sign(digest(*protocol.count_statement(asker.sites.frozen, site, counts)))
    )


@pytest.mark.parametrize("counts", [[], [30.0], [10.0, 10.0, 10.0], [1e9] * 1000])
def test_a_signed_count_of_the_wrong_shape_is_refused(tmp_path, counts):
    asker = Asker(tmp_path, (30, 30, 30), "aggregation.secure=false")
    step = upload(asker, training=3)
    for theirs, answer in ((counts, Code.PROTOCOL), ([20.0, 10.0], protocol.Uploaded(uploaded=True))):
        changed = step.model_copy(update={"counts": step.counts | {"b": signed(asker, "b", theirs)}})
        assert asker.ask(changed, asker.weights) == answer


@pytest.mark.parametrize("count", ["NaN", "Infinity", "1e999", "1e10"])
def test_a_signed_count_that_is_not_finite_is_malformed(asker, count):
    step = upload(asker, training=1)
    text = Request(study=asker.sites.frozen.hash, step=step).model_dump_json()
    text = text.replace(f"[{step.counts['a'].counts[0]},", f"[{count},")
    assert asker.send(RecordDict({"body": ConfigRecord({"json": text})})).error.code == Code.MALFORMED


@pytest.mark.parametrize(("patients", "refused"), [(1e5, False), (1e8, True), (1e9, True)])
def test_a_colluders_huge_count_cannot_round_shared_noise_away(tmp_path, patients, refused):
    asker = Asker(tmp_path, (30, 30, 30, 30), "privacy.noise=shared")
    step = upload(asker, 4, sites="abcd")
    counts = step.counts | {"d": signed(asker, "d", [patients, 0.0])}
    answer = asker.ask(step.model_copy(update={"counts": counts}), asker.weights)
    assert answer == (Code.PROTOCOL if refused else protocol.Uploaded(uploaded=True))
    assert len(asker.released()) == 1 + (not refused)


def test_a_message_of_another_type_is_refused(asker):
    content = pack(Request(study=asker.sites.frozen.hash, step=protocol.Count()))
    (reply,) = asker.grid.send_and_receive([Message(content, 7, "query.run_this")])
    assert (reply.error.code, asker.released()) == (Code.MALFORMED, [])


def test_unusable_weights_are_refused_before_any_privacy_is_spent(asker):
    for weights in (None, asker.weights[1:], asker.weights + np.nan):
        assert asker.ask(protocol.Evaluate(), weights) == Code.MALFORMED
    assert asker.released() == []


@pytest.mark.parametrize("extra", ['"seed": 1', '"sigma": 0'])
def test_a_request_cannot_carry_a_seed_or_a_value_of_the_plan(asker, extra):
    text = f'{{"study": "{asker.sites.frozen.hash}", "step": {{"step": "count", {extra}}}}}'
    assert asker.send(RecordDict({"body": ConfigRecord({"json": text})})).error.code == Code.MALFORMED


@pytest.mark.parametrize("content", [{}, {"json": 3}, {"json": "[" * 100_000}, {"json": " " * 2_000_000}])
def test_a_malformed_message_gets_a_code_and_no_text(asker, content):
    error = asker.send(RecordDict({"body": ConfigRecord(content)})).error
    assert (error.code, error.reason) == (Code.MALFORMED, None)


def test_the_text_of_an_error_stays_at_the_site(asker, monkeypatch):
    def fail(*given):
        raise RuntimeError("patient 4711 has no age")

    monkeypatch.setattr(asker.site, "_release", fail)
    assert asker.ask(protocol.Count()) == Code.SITE_FAULT
    assert "4711" in str(asker.faults[0])


def test_sites_that_were_sent_different_lists_weights_or_counts_do_not_unmask(tmp_path):
    sites = Asker(tmp_path, (30, 30, 30), "training.rounds=4").sites.sites
    counts = {name: site.answer(protocol.Count(), None)[0] for name, site in sites.items()}
    keys, weights = {name: site.gate.masks.key for name, site in sites.items()}, np.zeros(sites["a"].size, np.float32)

    def check_word(number, other_weights=weights, **other):
        step = protocol.Upload(training=3, round=number, counts=counts, keys={name: keys[name] for name in "ab"})
        words = sites["a"].answer(step, weights)[1] + sites["b"].answer(step.model_copy(update=other), other_weights)[1]
        return words[-1]

    assert check_word(0) == 0
    assert check_word(1, weights + 1) > 2
    assert check_word(2, keys=keys) > 2
    assert check_word(3, counts={"b": counts["b"]}) > 2
