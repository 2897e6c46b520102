import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from clinmm.privacy.fixed_point import FixedPoint
from clinmm.privacy.masking import Masks, add_stream, digest, is_signed
from clinmm.privacy.query import Training
from clinmm.runtime.codes import RefusalError
from clinmm_server.rounds import modular_sum

SIGNING = {site: Ed25519PrivateKey.generate() for site in "abcdefg"}
ROSTER = {site: key.public_key().public_bytes_raw() for site, key in SIGNING.items()}
MASKS = {site: Masks("study", site, key, ROSTER) for site, key in SIGNING.items()}
TRAINING = Training(("g",), tuple("abcdef"), 3, True, 1)


def keys_of(sites):
    return {site: MASKS[site].key for site in sites}


def masked(site, sites, words, context=b"round"):
    MASKS[site].apply(words := words.copy(), keys_of(sites), context)
    return words


@given(st.sets(st.sampled_from("abcdef"), min_size=2), st.sampled_from([1, 50, 65_536, 70_001]))
def test_masks_cancel_over_the_whole_list_and_over_no_part_of_it(sites, length):
    random = np.random.default_rng(0)
    words = {site: random.integers(2**32, size=length, dtype=np.uint32) for site in sorted(sites)}
    uploads = {site: masked(site, sites, own) for site, own in words.items()}
    assert np.array_equal(modular_sum(uploads), sum(own.astype(np.uint64) for own in words.values()) % 2**32)
    del uploads[min(sites)], words[min(sites)]
    assert np.mean(modular_sum(uploads) == modular_sum(words)) < 0.01


def test_an_upload_is_uniform_even_when_the_update_is_zero():
    words = masked("a", "ab", np.zeros(100_000, np.uint32))
    assert stats.kstest(words / 2**32, "uniform").pvalue > 1e-9
    assert len(np.unique(words)) > 99_900


def test_sites_that_were_given_different_contexts_do_not_unmask():
    assert modular_sum({site: masked(site, "ab", np.zeros(50, np.uint32), site.encode()) for site in "ab"}).all()


def test_every_byte_of_a_key_changes_its_mask():
    masks = set()
    for position in range(32):
        words = np.zeros(4, np.uint32)
        add_stream(words, bytes(position) + b"\1" + bytes(31 - position), subtract=False)
        masks.add(words.tobytes())
    assert len(masks) == 32


def signed_by(site, public):
    return public + SIGNING[site].sign(digest("key", "study", site, public))


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({}, id="no masks"),
        pytest.param(keys_of("ab"), id="too few"),
        pytest.param(keys_of("bcd"), id="without this site"),
        pytest.param(keys_of("abg"), id="a held-out site"),
        pytest.param(keys_of("abc") | {"a": Masks("study", "a", SIGNING["a"], ROSTER).key}, id="its own earlier key"),
        pytest.param(keys_of("abc") | {"b": Masks("study", "b", SIGNING["g"], ROSTER).key}, id="a forged key"),
        pytest.param(keys_of("abc") | {"b": Masks("other", "b", SIGNING["b"], ROSTER).key}, id="another study's"),
        pytest.param(keys_of("abc") | {"b": MASKS["d"].key}, id="another site's"),
        pytest.param(keys_of("abc") | {"b": signed_by("b", MASKS["c"].key[:32])}, id="a copied key"),
        pytest.param(keys_of("abc") | {"b": signed_by("b", bytes(32))}, id="a key with a known secret"),
    ],
)
def test_a_site_refuses_a_list(keys):
    MASKS["a"].check(keys_of("abc"), TRAINING)
    with pytest.raises(RefusalError, match="PROTOCOL"):
        MASKS["a"].check(keys, TRAINING)


def test_a_signature_that_once_matched_serves_no_other_key_or_statement():
    signature = SIGNING["a"].sign(digest("one", "two"))
    assert is_signed(ROSTER["a"], signature, "one", "two")
    assert not is_signed(ROSTER["b"], signature, "one", "two")
    assert not is_signed(ROSTER["a"], signature, "onet", "wo")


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
