"""Prints constraints.txt: the versions in this environment, and those that build the kernels."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

HEAD = """\
# The versions that `make` installs, on which the tests pass. `make constraints` writes this file.
# `pip install .` does not read it, and keeps the ranges of pyproject.toml."""


def pip(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "pip", *arguments]))


project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
dry_run = ("install", "--quiet", "--dry-run", "--report", "-")
builders = pip(*dry_run, *project["build-system"]["requires"])["install"]
packages = [*pip("list", "--format", "json"), *(each["metadata"] for each in builders)]
# A local label, as in 2.13.0+cpu, names one index's build.
pins = {
    each["name"].lower().replace("_", "-"): each["version"].partition("+")[0] for each in packages
}
print(HEAD)
for name in sorted(pins.keys() - {"pip", "truetoken"}):
    print(f"{name}=={pins[name]}")
