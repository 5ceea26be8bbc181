"""Reading the summary of an earlier run, without opening that run."""

import json
import subprocess
from pathlib import Path
from typing import Any

import wandb
from wandb.apis.public.runs import RunNotFoundError

RUN_ID = "hookfit/run_id"


def from_server(entity: str | None, project: str, run: str) -> dict[str, Any] | None:
    try:
        found = wandb.Api().run(f"{entity}/{project}/{run}" if entity else f"{project}/{run}")
    except wandb.errors.CommError as error:
        if isinstance(error.exc, RunNotFoundError):
            return None
        raise
    return dict(found.summary_metrics)


def from_folder(folder: Path, run: str) -> dict[str, Any] | None:
    """Each start of a run has a log of its own. Read the newest that the plugin has written to."""
    logs = [path for path in folder.glob("*run-*/*.wandb") if path.name == f"run-{run}.wandb"]
    for log in sorted(logs, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        # This is `wandb leet summary`, without the second that another Python would take to start.
        command = [wandb.util.get_core_path(), "leet", "summary", "--no-observability"]
        command += ["--keys", "hookfit/*", "--run-file", str(log), str(folder)]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        # It fails on the empty log of a run that was killed at once.
        summary: dict[str, Any] = {} if done.returncode else json.loads(done.stdout)["summary"]
        if RUN_ID in summary:
            return summary
    return None
