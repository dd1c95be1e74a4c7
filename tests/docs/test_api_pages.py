"""The examples of the API's pages."""

import pytest
from support.guides import run_examples

pytestmark = pytest.mark.slow


def test_api(server):
    printed = run_examples("docs/api.md", server)["__stdout__"]
    assert "The unknown field 'minp' was ignored. Did you mean 'min_p'?" in printed
    assert "\n 4, 5 STOP_SEQUENCE\n" in printed


def test_decisions(server):
    names = run_examples("docs/decisions.md", server)
    team = names["team"]
    assert 0 < names["refund"].probability < 1
    assert team.choice == max(team.probabilities, key=lambda option: option.probability).value
