import numpy as np
import pytest
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from clinmm.privacy.fixed_point import FixedPoint
from clinmm.secagg import primitives
from clinmm.secagg.collector import Collector, modular_sum
from clinmm.secagg.contributor import Contributor
from clinmm.secagg.messages import ProtocolError, Sealed
from clinmm.secagg.primitives import Setting

MODEL = b"model"


class Sum:
    def __init__(self, count=4, length=50):
        self.keys = {name: Ed25519PrivateKey.generate() for name in "abcdefg"[:count]}
        public = {name: key.public_key().public_bytes_raw() for name, key in self.keys.items()}
        self.setting = Setting(b"round 1", public, count // 2 + 1)
        self.sites = {name: Contributor(self.setting, name, key) for name, key in self.keys.items()}
        self.adverts = {name: site.advert for name, site in self.sites.items()}
        random = np.random.default_rng(0)
        self.vectors = {name: random.integers(0, 2**32, length, dtype=np.uint32) for name in self.sites}
        self.collector = Collector(self.setting)

    def route(self):
        adverts = self.collector.adverts(self.adverts)
        return self.collector.route({name: site.share(adverts) for name, site in self.sites.items()})

    def upload(self, models=None):
        for name, sealed in self.route().items():
            self.sites[name].receive(sealed, (models or {}).get(name, MODEL))
        return {name: site.mask(self.vectors[name]) for name, site in self.sites.items()}


@given(st.lists(st.sampled_from([0, 1, 2, 3, 4, 5, 5, 5, 5, 5]), min_size=2, max_size=7))
def test_the_sum_is_exact_or_refused_wherever_sites_drop_out(steps_taken):
    run = Sum(len(steps_taken))
    collector = run.collector

    def alive(step):
        return {name: site for (name, site), taken in zip(run.sites.items(), steps_taken, strict=True) if taken > step}

    def finish():
        adverts = collector.adverts({name: site.advert for name, site in alive(0).items()})
        routed = collector.route({name: site.share(adverts) for name, site in alive(1).items()})
        for name, site in alive(2).items():
            site.receive(routed[name], MODEL)
        survivors = collector.add({name: site.mask(run.vectors[name]) for name, site in alive(2).items()}, MODEL)
        signed = collector.confirmations({name: site.confirm(survivors) for name, site in alive(3).items()})
        return collector.unmask({name: site.open(signed) for name, site in alive(4).items()})

    if len(alive(4)) < run.setting.threshold:
        with pytest.raises(ProtocolError):
            finish()
    else:
        expected = [sum(int(run.vectors[name][i]) for name in alive(2)) % 2**32 for i in range(50)]
        assert finish().tolist() == expected


def test_a_masked_vector_is_uniform_even_when_the_update_is_zero():
    run = Sum(3, 100_000)
    run.vectors["a"][:] = 0
    masked = run.upload()["a"]
    assert stats.kstest(masked / 2**32, "uniform").pvalue > 1e-9
    assert len(np.unique(masked)) > 99_900


def test_every_byte_of_a_key_changes_its_mask():
    masks = set()
    for position in range(32):
        vector = np.zeros(4, np.uint32)
        primitives.apply_mask(vector, bytes(position) + b"\1" + bytes(31 - position), add=True)
        masks.add(vector.tobytes())
    assert len(masks) == 32


@pytest.mark.parametrize("fault", ["swapped", "own swapped", "stranger", "other round", "too few"])
def test_a_site_refuses_keys_that_are_not_the_rosters_for_this_round(fault):
    run = Sum()
    other_round = Setting(b"round 2", run.setting.signing_keys, run.setting.threshold)
    adverts = {
        "swapped": run.adverts | {"b": Contributor(run.setting, "b", Ed25519PrivateKey.generate()).advert},
        "own swapped": run.adverts | {"a": Contributor(run.setting, "a", run.keys["a"]).advert},
        "stranger": run.adverts | {"z": Contributor(run.setting, "z", Ed25519PrivateKey.generate()).advert},
        "other round": run.adverts | {"b": Contributor(other_round, "b", run.keys["b"]).advert},
        "too few": {name: run.adverts[name] for name in "ab"},
    }[fault]
    with pytest.raises(ProtocolError):
        run.sites["a"].share(adverts)
    with pytest.raises(ProtocolError):
        run.sites["a"].share(run.adverts)


@pytest.mark.parametrize("fault", ["misrouted", "reflected", "too few"])
def test_a_site_refuses_to_mask_without_its_peers_real_shares(fault):
    run = Sum()
    routed = run.route()
    shares = {
        "misrouted": routed["a"].shares | {"b": routed["c"].shares["b"]},
        "reflected": routed["a"].shares | {"b": routed["b"].shares["a"]},
        "too few": {"b": routed["a"].shares["b"]},
    }[fault]
    with pytest.raises(ProtocolError):
        run.sites["a"].receive(Sealed(shares=shares), MODEL)


def test_sites_that_were_sent_different_models_do_not_unmask():
    run = Sum()
    run.upload(models={"a": b"a model made for a"})
    signed = {name: site.confirm(list("abcd")) for name, site in run.sites.items()}
    for site in run.sites.values():
        with pytest.raises(ProtocolError):
            site.open(signed)


def test_sites_that_were_told_of_different_survivors_do_not_unmask():
    """Otherwise the coordinator would gather both kinds of share for site d."""
    run = Sum()
    run.upload()
    signed = {name: run.sites[name].confirm(list("abc" if name in "ab" else "abcd")) for name in "abcd"}
    for name, offered in {"a": "abc", "b": "ab", "c": "abcd", "d": "cd"}.items():
        with pytest.raises(ProtocolError):
            run.sites[name].open({signer: signed[signer] for signer in offered})


def test_no_step_can_be_taken_twice():
    run = Sum()
    run.upload()
    run.sites["b"].confirm(list("abcd"))
    with pytest.raises(ProtocolError):
        run.sites["a"].mask(run.vectors["a"])
    with pytest.raises(ProtocolError):
        run.sites["b"].confirm(list("abc"))


@pytest.mark.parametrize("threshold", [1, 2, 5])
def test_the_threshold_must_be_a_majority(threshold):
    with pytest.raises(ValueError, match="threshold"):
        Setting(b"", dict.fromkeys("abcd", b""), threshold)


@given(st.integers(1, 100), st.lists(st.floats(), min_size=1, max_size=8))
def test_a_fixed_point_sum_never_wraps_and_counts_what_was_cut(sites, values):
    code, vector = FixedPoint(2.0, sites), np.array(values)
    total, cut = code.decode(modular_sum({str(site): code.encode(vector) for site in range(sites)}))
    assert total == pytest.approx(sites * np.nan_to_num(vector).clip(-2, 2), abs=sites * 2.0 / code.limit)
    assert cut == (0 if np.all(np.abs(vector) < 2) else sites)


@pytest.mark.parametrize("beyond", [None, 0, 40_000, 99_999])
def test_a_long_weighted_vector_is_rounded_once_and_cut_only_where_it_must_be(beyond):
    code, values = FixedPoint(2.0, 3), np.random.default_rng(0).uniform(-7, 7, 100_000)
    if beyond is not None:
        values[beyond] = 9
    total, cut = code.decode(code.encode(values, 0.25), 2.0)
    assert np.abs(total - 2 * (values / 4).clip(-2, 2)).max() <= 1.001 * code.bound / code.limit
    assert cut == (beyond is not None)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(1, 100), st.binary(min_size=16, max_size=16), min_size=2, max_size=6))
def test_shares_combine_as_the_library_combines_them(shares):
    assert primitives.combine(shares) == Shamir.combine(list(shares.items()), False)


def test_every_byte_of_a_seed_and_whose_it_is_changes_both_keys():
    seeds = [bytes(position) + b"\1" + bytes(15 - position) for position in range(16)]
    cases = [(seed, site, context) for seed in seeds for site in "ab" for context in (b"round 1", b"round 2")]
    keys = {primitives.self_mask_key(*case, MODEL) for case in cases}
    keys |= {primitives.masking_key(*case).private_bytes_raw() for case in cases}
    assert len(keys) == 2 * len(cases)


def test_a_signature_that_once_matched_serves_no_other_key_or_statement():
    run = Sum()
    signature = run.keys["a"].sign(b"one")
    run.setting.verify("a", signature, b"one")
    for site, statement in [("b", b"one"), ("a", b"two")] * 2:
        with pytest.raises(ProtocolError):
            run.setting.verify(site, signature, statement)


@given(st.integers(2, 20), st.data())
def test_a_seed_is_opened_by_the_shares_chosen_whoever_has_dropped_out(count, data):
    threshold, seed = count // 2 + 1, bytes(range(16))
    shares = primitives.split(seed, threshold, count)
    left = sorted(data.draw(st.sets(st.sampled_from(list(shares)), min_size=threshold)))
    used = primitives.shares_to_combine(threshold, len(left))
    assert threshold <= used <= len(left)
    assert primitives.combine({at: shares[at] for at in left[:used]}) == seed
