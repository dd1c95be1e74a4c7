"""The examples of the pages on serving and on the HTTP API."""

import json

import pytest
from support.guides import run_examples

pytestmark = pytest.mark.slow


def test_serving(server):
    printed = run_examples("docs/serving.md", server)["__stdout__"]
    assert any(line.startswith("' Paris' -") for line in printed.splitlines())


def test_clients(server):
    names = run_examples("docs/clients.md", server)
    assert "Paris" in names["reply"].choices[0].message.content
    assert "Paris" in names["message"].content[0].text


def test_ollama(server):
    assert "Paris" in run_examples("docs/api/ollama.md", server)["reply"].message.content


def test_completions(server):
    names = run_examples("docs/api/completions.md", server)
    first, *later = names["scored"].choices[0].logprobs.token_logprobs
    assert first is None
    assert len(later) == 5
    assert max(later) < 0
    assert "The unknown field 'minp' was ignored. Did you mean 'min_p'?" in names["__stdout__"]
    assert "\n 4, 5 STOP_SEQUENCE\n" in names["__stdout__"]


def test_chat(server):
    names = run_examples("docs/api/chat.md", server)
    assert (names["person"].name, names["person"].age) == ("Ada", 36)
    assert json.loads(names["call"].function.arguments) == {"city": "Oslo"}
    assert "-7" in names["answer"]


def test_responses_and_messages(server):
    names = run_examples("docs/api/responses-and-messages.md", server)
    assert "Paris" in names["first"].output_text
    assert "Rome" in names["second"].output_text


def test_embeddings_and_decisions(server):
    names = run_examples("docs/api/embeddings-and-decisions.md", server)
    team = names["team"]
    assert 0 < names["refund"].probability < 1
    assert team.choice == max(team.probabilities, key=lambda option: option.probability).value
