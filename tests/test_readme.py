from pathlib import Path

from guides import run_examples


def test_the_examples_run(server, capsys):
    run_examples(Path(__file__).parent.parent / "README.md", server)
    assert "Score(' Paris'" in capsys.readouterr().out
