"""What is particular to W&B. `tests/plugins/test_trackers.py` has resumes and open runs."""

import json
import math
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from hookfit import HookfitWarning, ResumeWarning, UsageError, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_wandb import WandB
from reference import Records
from trackers import ALL_STEPS, Crash, free_port, fresh_wandb, train


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    with fresh_wandb(tmp_path, monkeypatch) as runs:
        yield runs


def records_of(run, kind):
    return [each[kind] for each in run.raw if kind in each]


def config_of(run):
    updates = [each["config"] for each in records_of(run, "run")] + records_of(run, "config")
    return {key: value for each in updates for key, value in each.get("update", {}).items()}


def test_the_config_is_at_the_top_and_the_description_below_it(folder, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "größe")
    config = {"width": 8, "data": {"name": "猫"}, "api_key": "abc", "hookfit": 1}
    train(WandB(group="folds", tags=["a"]), config=config, epochs=1)
    with pytest.warns(ResumeWarning, match="config.width"):
        train(WandB(), config=config | {"width": 9}, epochs=2)
    (run,) = folder.runs()
    first, sent = records_of(run, "run")[0], config_of(run)
    assert (first["project"], first["run_group"], first["tags"]) == ("größe", "folds", ["a"])
    assert first["display_name"] == "run"
    assert (sent["width"], sent["data"], sent["api_key"]) == (9, {"name": "猫"}, "<hidden>")
    assert sent["hookfit"]["model"]["parameters"] == 83 and sent["config.hookfit"] == 1


def test_the_config_of_an_open_run_is_not_overwritten(folder):
    import wandb

    with wandb.init(config={"width": 4}):
        train(WandB(), config={"width": 8, "depth": 2}, epochs=1)
    sent = config_of(*folder.runs())
    assert (sent["width"], sent["depth"]) == (4, 2)


def test_any_key_and_any_value(folder):
    keys = ["top@1", "猫/größe", "a.b", "a*b", "a_b", "_step", "", "k" * 300, "half \ud800"]
    numbers = {key: 100.0 + index for index, key in enumerate(keys)}

    @hookimpl
    def transform_record(record):
        if record["kind"] == "step":
            return {**record, **numbers, "nan": math.nan, "inf": math.inf, "text": "007"}

    train(WandB(), transform_record, steps=1, epochs=None, checkpoint=False)
    (run,) = folder.runs()
    row = records_of(run, "history")[0]["item"]
    assert all(list(row.values()).count(value) == 1 for value in numbers.values())
    assert (row["top@1"], row["猫/größe"], row["a.b"], row["_step"]) == (100, 101, 102, 0)
    assert (row["nan"], row["inf"], row["text"]) == ("NaN", "Infinity", "007")
    axes = {each["name"]: each.get("step_metric") for each in records_of(run, "metric")}
    assert axes["train/loss"] == axes["猫/größe"] == "step"


def test_a_hook_can_log_to_the_plugins_run_and_no_record_is_dropped(folder):
    import wandb

    @hookimpl
    def on_step_end(state):
        for _ in range(3):
            wandb.log({"own": state.step})

    train(WandB(), on_step_end)
    (run,) = folder.runs()
    run.assert_whole()
    assert len(run.curves["own"]) == 45 and wandb.run is None


def test_the_best_weights(folder):
    train(WandB(best_weights=True), Checkpoint(monitor="val/loss"), checkpoint=False)
    (artifact,) = records_of(*folder.runs(), "artifact")
    (entry,) = artifact["manifest"]["contents"]
    assert artifact["type"] == "model" and entry["path"] == "best.safetensors"
    assert Path(entry["local_path"]).read_bytes() == Path("run/best.safetensors").read_bytes()


def test_wandb_run_id_names_the_run_of_one_job(folder, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "job-7")
    with pytest.raises(RuntimeError, match="crash"):
        train(WandB(), Crash(11))
    train(WandB())
    train(WandB(), run_dir="another")
    named, other = folder.runs()
    assert named.id == "job-7" == other.notes["parent"]
    named.assert_whole()
    other.assert_whole()


def test_disabled_writes_nothing(folder):
    for epochs in (1, 2):
        plugins = WandB(mode="disabled", best_weights=True), Checkpoint(monitor="val/loss")
        train(*plugins, checkpoint=False, epochs=epochs)
    assert folder.runs() == []


def assert_refused(message, **options):
    records = Records()
    with pytest.raises(UsageError, match=message):
        train(WandB(**options), records, checkpoint=False)
    assert not records


def test_a_project_name_that_is_not_allowed():
    assert_refused("Invalid project name", project="a/b")


def test_no_key_is_an_error_and_no_prompt_even_in_a_terminal(monkeypatch):
    import wandb

    monkeypatch.setattr(wandb.errors.term, "can_use_terminput", lambda: True)
    monkeypatch.setattr(wandb.errors.term, "terminput", pytest.fail)
    assert_refused("no API key.*wandb login.*WANDB_MODE=offline", mode="online")


@pytest.mark.slow
def test_a_wrong_url_is_an_error_before_the_first_step(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    assert_refused("127.0.0.1.*Check WANDB_BASE_URL", mode="online")


class Service(BaseHTTPRequestHandler):
    """As little of W&B's server as its real client needs for a run, which it keeps in `runs`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.is_down:
            return self.send_error(503)
        if self.path.endswith("/file_stream"):
            answer = self._store(self.server.runs[self.path.split("/")[-2]], request)
        else:
            answer = {"data": self._query(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()

    def _store(self, run, request):
        files = request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run["history"][history["offset"] :] = history["content"]
        if summary := files.get("wandb-summary.json"):
            run["summary"] = summary["content"][-1]
        run["exit"] = request.get("exitcode", run.get("exit"))
        return {}

    def _query(self, query, variables):
        runs, name = self.server.runs, variables.get("name")
        project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "me"}}
        if "upsertBucket" in query:
            name = name or variables["id"]
            runs.setdefault(name, {"history": [], "summary": "{}"})
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "createRunFiles" in query:
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": each, "uploadUrl": url} for each in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "me", "username": "me"}}
        found = name in runs and {
            "id": name,
            "name": name,
            "projectId": 1,
            "state": "finished",
            "config": "{}",
            "summaryMetrics": runs[name]["summary"],
            "historyLineCount": len(runs[name]["history"]),
            "historyTail": json.dumps(runs[name]["history"][-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }
        return {"project": {"run": found or None}, "model": project | {"bucket": found or None}}

    def log_message(self, *_):
        pass


@pytest.fixture
def service(monkeypatch):
    import wandb

    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.runs, server.is_down = {}, False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        try:
            yield server
            wandb.teardown()
        finally:
            server.shutdown()


def served_steps(run):
    return [row["step"] for row in map(json.loads, run["history"]) if "train/loss" in row]


@pytest.mark.slow
def test_online_a_resume_asks_the_server_what_it_holds(service):
    with pytest.raises(RuntimeError, match="crash"):
        train(WandB("tests"), Crash(11))
    (run,) = service.runs.values()
    assert (served_steps(run), run["exit"]) == (ALL_STEPS[:10], 1)
    train(WandB("tests"))
    assert (len(service.runs), served_steps(run), run["exit"]) == (1, ALL_STEPS, 0)

    service.runs.clear()  # The user has deleted it.
    train(WandB("tests"), epochs=4)
    assert [served_steps(run) for run in service.runs.values()] == [list(range(1, 21))]


@pytest.mark.slow
def test_online_an_outage_ends_no_run_and_a_resume_sends_what_was_lost(service):
    @hookimpl
    def on_step_end(state):
        service.is_down = True

    with pytest.warns(HookfitWarning, match="gave up.*wandb sync"):
        assert train(WandB("tests", wait_seconds=5), on_step_end, epochs=2).step == 10
    (run,) = service.runs.values()
    assert served_steps(run) == []
    service.is_down = False
    train(WandB("tests"))
    assert (len(service.runs), served_steps(run)) == (1, ALL_STEPS)


def test_what_the_client_records_by_itself_has_no_credential(folder, monkeypatch):
    flag, remote, tag = "Hq3madeUPflag8Zt5Wn", "Jd7madeUPremote2Kx9Pv", "Mc5madeUPtag6Ry1Bs"
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    url = f"https://{remote}:x-oauth-basic@git.example.org/team/project"
    for words in (
        ["init"],
        ["commit", "--allow-empty", "-m.", "-q"],
        ["remote", "add", "origin", url],
    ):
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    # The statistics stay off, and with them every question to a metadata service.
    monkeypatch.delenv("WANDB__DISABLE_MACHINE_INFO")
    monkeypatch.setattr(sys, "argv", command := ["train.py", "--hf-token", flag, "--lr", "0.1"])

    train(WandB(name=f"token={tag}", tags=[f"api_key={tag}"]))
    assert sys.argv is command and flag in command
    (run,) = folder.runs()
    recorded = {"remote_url": "https://git.example.org/team/project", "commit": commit}
    assert records_of(run, "run")[0]["git"] == recorded
    assert records_of(run, "environment")[0]["args"] == ["--hf-token", "<hidden>", "--lr", "0.1"]
    files = [path for path in Path().rglob("*") if path.is_file() and ".git" not in path.parts]
    assert not [path for path in files if b"madeUP" in path.read_bytes()]
