"""The laws hold along chains and across chips. `benchmarks.reproduce.mixed` tries a thousand."""

import pytest
from linked_studies import check_laws, linked


@pytest.mark.parametrize("seed", range(16))
def test_linked_streams_keep_the_laws(seed, networks):
    check_laws(linked(seed, networks))
