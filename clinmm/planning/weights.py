"""The size of a study's model. It is all that a plan needs torch for."""

from clinmm.study.schema import Study


def count_weights(study: Study) -> int:
    if not study.has_model:
        return 0
    from clinmm.models.network import Network

    return len(Network(study).weights())
