"""A few seeded ones. `python -m cases.random_programs` runs any number."""

import pytest

from cases.random_programs import check, drawn_case


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("number", range(6))
def test_a_random_program_agrees_with_numpy_fused_and_unfused(number, tmp_path):
    check(drawn_case(number), tmp_path)
