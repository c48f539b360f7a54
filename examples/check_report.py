"""Reads a `--report` file, and checks that the job really was spread: `python check_report.py run.json`."""

import json
import sys
from pathlib import Path

report = json.loads(Path(sys.argv[1]).read_text())
problems = [f"{server['name']} held no bytes" for server in report["servers"] if not server["bytes"]]
problems += [f"{worker['name']} pushed nothing" for worker in report["workers"] if not worker["pushes"]]
problems += [
    f"epoch {epoch['epoch']} applied {epoch['examples_by_shard']} of {epoch['size']} examples"
    for epoch in report["epochs"]
    if set(epoch["examples_by_shard"]) != {epoch["size"]}
]
if problems or not report["epochs"]:
    sys.exit("; ".join(problems) or "The job ran no epoch.")
print("Every server held bytes, every worker pushed, and every shard applied each example once an epoch.")
