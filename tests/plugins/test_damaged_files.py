"""Each field of each stored JSON file is edited. A load must be right, or raise hookfit's error."""

import copy
import json
import math
import random
import shutil
import signal
import sys
import warnings
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from safetensors import safe_open
from safetensors.torch import save_file

from hookfit import HookfitError, HookfitWarning, fit
from hookfit.toolkit import run_command
from hookfit_checkpoint import Checkpoint, load_weights
from hookfit_distill import Distill, StoredLogits, write_logits
from hookfit_mirror import Mirror, MirrorError, download
from hookfit_runs import load_runs
from reference import make_batches, make_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's.")

GONE = object()
VALUES = [
    *(GONE, None, True, False, 0, 1, -1, 2**62, 10**400, 0.5, 1e308, math.inf, math.nan),
    *("", "x", "..", "\0\x1b[2J", "\ud800", "x" * 5000, [], [None], [[]], {}, {"x": {}}),
]
EDITS_OF_A_FIELD = 3
BATCHES = make_batches(4, 4)


@contextmanager
def capped(more_bytes=2**29, cpu_seconds=10):
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("A load does not end."))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + more_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def places(value, path=()):
    yield path
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def edited(content, path, value):
    holder = root = [copy.deepcopy(content)]
    *way, last = (0, *path)
    for key in way:
        holder = holder[key]
    if value is GONE:
        del holder[last]
    else:
        holder[last] = value
    return json.dumps(root[0]) if root else ""


def train(*plugins, model=None, **options):
    options = {"val": BATCHES, "run_dir": "run", "progress": False, **options}
    return fit(model or make_model(), BATCHES, plugins=list(plugins), **options)


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


class Stored(NamedTuple):
    """A file, and a load that returns what no edit of that file may change."""

    path: Path
    load: Callable


def run_json():
    for name in "ab":
        train("run-info", run_dir=f"runs/{name}", config={"lr": 0.1, "sizes": [1], "name": name})

    def load():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            frame = load_runs()
        is_named = any("a/run.json" in str(warning.message) for warning in caught)
        assert is_named == (frame["status"]["a"] == "unreadable")
        assert run_command(["runs", "--sort", "config.lr"]) == 0
        assert run_command(["diff", "runs/a", "runs/b"]) == 0
        return frame.loc["b", ["status", "config.name", "val/loss", "best/val/loss"]].tolist()

    return Stored(Path("runs/a/run.json"), load)


def checkpoint_manifest():
    train(checkpoint := Checkpoint(monitor="val/loss"))

    def load():
        shutil.rmtree("next", ignore_errors=True)
        again = Checkpoint(monitor="val/loss", resume=checkpoint.last)
        return weights(train(again, run_dir="next", epochs=2).model)

    return Stored(checkpoint.last / "manifest.json", load)


def shard_index():
    tensors = make_model(1).state_dict()
    files = {name: f"{number}.safetensors" for number, name in enumerate(tensors)}
    for name, file in files.items():
        save_file({name: tensors[name]}, file)
    path = Path("model.safetensors.index.json")
    path.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": files}))

    def load():
        load_weights(model := make_model(), ".")
        return weights(model)

    return Stored(path, load)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.suffix == ".csv")
    return {path.name: path.read_bytes() for path in paths}


def mirror_manifest():
    train("csv", Mirror(Path("store")))

    def load():
        shutil.rmtree("copy", ignore_errors=True)
        return files_in(download(Path("store"), "copy"))

    return Stored(max(Path("store/manifests").glob("*.json")), load)


def mirror_record():
    Path("run").mkdir()
    Path("run/notes.csv").write_text("kept")
    train(Mirror(Path("store")))

    def load():
        train(Mirror(Path("store")))
        return files_in("run")

    return Stored(Path("run/hookfit-mirror.json"), load)


def logits_manifest():
    write_logits(make_model(1), BATCHES, "logits", k=2, file_bytes=60, progress=False)

    def load():
        return weights(train(Distill(StoredLogits("logits"), temperature=2.0)).model)

    return Stored(Path("logits/manifest.json"), load)


FILES = [run_json, checkpoint_manifest, shard_index, mirror_manifest, mirror_record]
FILES += [logits_manifest]


def outcome(load):
    try:
        with capped():
            return load()
    except HookfitError as error:
        return error


def edits(content, seed):
    draw = random.Random(seed)
    for path in places(content):
        for value in draw.sample(VALUES, EDITS_OF_A_FIELD):
            yield f"{path} = {value!r:.40}", edited(content, path, value)


@pytest.mark.slow
@pytest.mark.parametrize("make", FILES)
def test_an_edited_field_gives_the_right_result_or_an_error_of_ours(make):
    path, load = make()
    right, refused = load(), 0
    for edit, text in edits(json.loads(path.read_bytes()), make.__name__):
        path.write_text(text)
        found = outcome(load)
        refused += isinstance(found, HookfitError)
        assert isinstance(found, HookfitError) or found == right, edit
    assert bool(refused) == (make is not run_json)  # One run's file must not hide the others.


def without_checksum(content):
    return {key: value for key, value in content.items() if key != "crc32"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hookfit.HookfitWarning")
@pytest.mark.parametrize("make", [checkpoint_manifest, mirror_manifest, logits_manifest])
def test_an_edit_that_no_checksum_reveals_raises_no_foreign_error(make):
    """Version 1 of two of these files had no checksum. In the third it is mended here."""
    path, load = make()
    right, original = load(), without_checksum(json.loads(path.read_bytes()))
    original["version" if make is logits_manifest else "format"] = 1

    def write(text):
        if make is checkpoint_manifest and text.startswith("{"):
            canonical = json.dumps(
                content := json.loads(text), sort_keys=True, separators=(",", ":")
            )
            text = json.dumps(content | {"crc32": zlib.crc32(canonical.encode())})
        path.write_text(text)

    write(json.dumps(original))
    assert load() == right
    kinds = set()
    for _, text in edits(original, make.__name__):
        write(text)
        kinds.add(isinstance(outcome(load), HookfitError))
    assert kinds == {True, False}


def six_gigabytes(path):
    with path.open("r+b") as file:
        file.truncate(6 * 10**9)  # A sparse file, which takes no room on the disk.


DAMAGE = {
    "larger than": six_gigabytes,
    "nested over 32": lambda path: path.write_text("[" * 200_000),
    "not valid JSON": lambda path: path.write_bytes(path.read_bytes()[:30]),
}


@pytest.mark.parametrize("make", FILES[1:])
def test_a_file_that_is_huge_deep_or_cut_short_is_named(make):
    path, load = make()
    original = path.read_bytes()
    for cause, damage in DAMAGE.items():
        path.write_bytes(original)
        damage(path)
        error = outcome(load)
        assert isinstance(error, HookfitError) and path.name in str(error) and cause in str(error)


@pytest.mark.parametrize(("plugin", "name"), [("run-info", "run.json"), ("csv", "metrics.csv")])
def test_a_huge_file_does_not_hide_the_other_runs(plugin, name):
    states = [train(plugin, run_dir=f"runs/{folder}") for folder in "ab"]
    load_runs()  # This imports pandas, which the cap leaves no room for.
    six_gigabytes(Path("runs/a", name))
    with pytest.warns(HookfitWarning, match=f"a/{name} .*larger than"), capped():
        frame = load_runs()
    assert frame["status"]["a"] == "unreadable"
    assert frame["val/loss"]["b"] == states[1].history[-1]["val/loss"]
    with capped():
        train(plugin, run_dir="runs/a")
    kept = Path("runs/a", name.replace(".", ".1."))
    assert kept.stat().st_size == 6 * 10**9
    kept.unlink()


def test_a_lease_without_end_is_not_waited_for():
    path, _ = mirror_manifest()
    content = json.loads(path.read_bytes())
    content["writer"] |= {"ended": False, "host": "elsewhere", "lease_seconds": 1e300}
    path.write_text(json.dumps(content))
    with pytest.raises(MirrorError, match='set "ended" to true'):
        train(Mirror(Path("store")), run_dir="new")
    path.write_text(path.read_text().replace('"ended": false', '"ended": true'))
    train(Mirror(Path("store")), run_dir="new")
    assert files_in("new") == files_in("run") != {}


def test_a_mirror_writes_no_manifest_that_it_could_not_read(monkeypatch):
    monkeypatch.setattr("hookfit_mirror.manifest.MAX_BYTES", 1000)
    Path("run").mkdir()
    for number in range(20):
        Path(f"run/{number}.txt").write_text("text")
    with pytest.raises(MirrorError, match="too many files"):
        train(Mirror(Path("store"), give_up_seconds=0.5))


@pytest.mark.parametrize("field", ["step", "value"])
@pytest.mark.parametrize("value", [math.inf, 10**400, "x", None], ids=["inf", "huge", "x", "null"])
def test_a_wrong_score_in_the_best_weights_is_damage(field, value):
    train(checkpoint := Checkpoint(monitor="val/loss"))
    with safe_open(checkpoint.best, "pt") as file:
        metadata = file.metadata()
    metadata["hookfit.best"] = json.dumps(json.loads(metadata["hookfit.best"]) | {field: value})
    save_file(make_model().state_dict(), checkpoint.best, metadata)
    with pytest.raises(HookfitError, match=r"best\.safetensors is damaged"):
        load_weights(make_model(), "run")
