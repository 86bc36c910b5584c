import sys

import pytest

from tests.checkpoints.fuzz import CASES, fuzz


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on a process's memory")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_damaged_file_gives_a_frame_or_an_error_that_names_it_within_the_caps(tmp_path):
    outcomes = fuzz(tmp_path, rounds=100)
    assert {case: counts for case, counts in outcomes.items() if "failed" in counts} == {}
    assert all(outcomes[case]["refused"] for case in CASES)
