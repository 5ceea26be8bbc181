"""A mirror under test, read by the documented format and without the plugin's own code."""

import hashlib
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import fsspec

from hookfit import fit, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_mirror import Mirror, download
from reference import adam, make_loader, make_model


class Place(NamedTuple):
    url: str
    options: dict

    @property
    def fs(self):
        return fsspec.url_to_fs(self.url, use_listings_cache=False, **self.options)[0]

    def mirror(self, **options):
        return Mirror(self.url, **{"storage_options": self.options, "every_seconds": 0, **options})

    def download(self, folder, **options):
        return download(self.url, folder, storage_options=self.options, **options)

    def objects(self, folder=""):
        root = self.fs._strip_protocol(self.url)
        return {name[len(root) + 1 :] for name in self.fs.find(f"{root}/{folder}")}

    def read(self, name):
        return self.fs.cat_file(f"{self.url}/{name}")

    def write(self, name, data):
        self.fs.pipe_file(f"{self.url}/{name}", data)

    def manifest_name(self):
        return max(name for name in self.objects("manifests") if name.endswith(".json"))

    def manifest(self):
        while True:
            try:
                return json.loads(self.read(self.manifest_name()))
            except (FileNotFoundError, ValueError):  # A live run is replacing it.
                time.sleep(0.01)

    def files(self):
        def content(part):
            data = self.read(f"parts/{part['name']}")
            assert (len(data), hashlib.sha256(data).hexdigest()) == (part["size"], part["sha256"])
            return data

        listed = self.manifest()["files"]
        return {path: b"".join(map(content, parts)) for path, parts in listed.items()}


def files_in(folder):
    """The files that a mirror should have."""
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if path.is_file() and "/." not in f"/{name}" and name != "hookfit-mirror.json"
    }


def problem(seed=0):
    model = make_model(seed, dropout=0.2, norm=True)
    data = {"data": make_loader(shuffle=True), "val": make_loader(8, seed=2)}
    return {"model": model, **data, "optimizer": adam, "log_every_steps": 1, "progress": False}


def train(*plugins, run_dir="run", seed=0, epochs=3, **options):
    """Five steps an epoch, with checkpoints, best weights and a log."""
    plugins = [Checkpoint(every_steps=2, monitor="val/loss"), "csv", *plugins]
    return fit(**problem(seed) | options, epochs=epochs, run_dir=run_dir, plugins=plugins)


class AtStep:
    """Calls `actions[step]()` once, after that step."""

    reports_only = True

    def __init__(self, actions):
        self._actions = dict(actions)

    @hookimpl
    def on_step_end(self, state):
        self._actions.pop(state.step, lambda: None)()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.005)


def move_to_another_machine():
    """From now on, this process does not see the locks of earlier runs."""
    tempfile.tempdir = tempfile.mkdtemp(dir=".")
