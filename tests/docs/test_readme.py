from support.guides import run_examples


def test_the_examples_run(server):
    names = run_examples("README.md", server)
    assert len(names["generated"]) == 4
    assert "Score(' Paris'" in names["__stdout__"]
