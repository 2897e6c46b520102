import os
from pathlib import Path

import pytest
from hypothesis import settings

from clinmm.data.synthetic import write_synthetic_sites
from clinmm.study.pretrained import Knowledge
from clinmm.study.schema import Synthetic
from tests.knowledge.samples import OBO

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """No test reads or fills the user's cache, and none reaches the Hugging Face Hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLINMM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    """Four small synthetic hospitals. Copy them before changing them."""
    folder = tmp_path_factory.mktemp("sites")
    write_synthetic_sites(folder, Synthetic(sites=4, patients=300))
    return folder


@pytest.fixture(scope="session")
def real_data():
    if "CLINMM_REAL_DATA" not in os.environ:
        pytest.skip("needs real data: set CLINMM_REAL_DATA as docs/benchmarks.md describes")
    return Path(os.environ["CLINMM_REAL_DATA"])


@pytest.fixture(scope="session")
def small_knowledge(tmp_path_factory, _own_cache):
    """The [knowledge] table of a small ontology, which is installed."""
    from clinmm.knowledge.store import install

    path = tmp_path_factory.mktemp("ontology") / "example.obo"
    path.write_text(OBO)
    return Knowledge(sha256=install([str(path)]).stem, codes=["ICD10CM/*", "SNOMED/*"], concepts=4)
