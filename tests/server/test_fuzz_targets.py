"""`make fuzz` is not part of CI, so its targets are held to their seeds here."""

import runpy
from pathlib import Path

import pytest

FUZZ = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "fuzz_targets.py"))


@pytest.mark.parametrize("name", FUZZ["TARGETS"])
def test_a_target_finds_no_fault_in_its_seeds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert FUZZ["SEEDS"][name]
    for seed in FUZZ["SEEDS"][name]:
        FUZZ["TARGETS"][name](seed)  # a target asserts for itself
