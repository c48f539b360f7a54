"""Runs of `heteps simulate` in the test's own process."""

import json
from pathlib import Path

from typer.testing import CliRunner

from heteps.cli.app import app

LAB = Path(__file__).parents[2] / "examples" / "lab.yaml"


def printed(arguments):
    result = CliRunner().invoke(app, ["simulate", *arguments.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def forecast(arguments):
    return json.loads(printed(f"--json {arguments}").stdout)


def gains(found):
    return {case["group"]: case["gain"] for case in found["what_if"]}
