"""A quick run of the programs in `fuzz_state.py`."""

import fuzz_state
import pytest

import tracecomp


@pytest.mark.parametrize("share", range(4))
def test_programs_whose_state_changes_agree_with_eager_mode(share):
    outcomes = [fuzz_state.check(seed) for seed in fuzz_state.QUICK_SEEDS[share::4]]
    differences = [difference for difference, _ in outcomes if difference]
    assert not differences, "\n\n".join(differences)
    stats = [tracecomp.stats(fast) for _, fast in outcomes]
    assert 8 * sum(each.eager_calls for each in stats) < sum(each.calls for each in stats)
