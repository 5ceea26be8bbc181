"""Damage, crashes, full disks and a second run."""

import json
import os
import resource
import shutil
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from hookfit import ResumeError, ResumeWarning, UsageError, finish, hookimpl, init
from hookfit_checkpoint import Checkpoint, load_weights
from reference import StopAt, assert_same_weights, make_model

NEWEST = Path("run/checkpoints/step-00000006")


def change(name, how):
    return lambda: (NEWEST / name).write_bytes(how((NEWEST / name).read_bytes()))


def flip(raw):
    return raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:]


def rewrite(**changes):
    """Edit the manifest and mend its checksum, as the format's page describes it."""
    manifest = json.loads((NEWEST / "manifest.json").read_text()) | changes
    del manifest["crc32"]
    crc = zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    (NEWEST / "manifest.json").write_text(json.dumps({**manifest, "crc32": crc}))


DAMAGE = {
    "bytes, and .* were written": change("state.safetensors", lambda raw: raw[:-1]),
    "model.safetensors fails its checksum": change("model.safetensors", flip),
    "state.safetensors fails its checksum": change("state.safetensors", flip),
    "was edited": change("manifest.json", lambda raw: raw.replace(b'"step": 6', b'"step": 7')),
    "is not valid JSON": change("manifest.json", lambda raw: raw[:99]),
    "not an object": change("manifest.json", lambda raw: b"[]"),
    "larger than 1 MiB": change("manifest.json", lambda raw: raw + b" " * 2**20),
    "nested over 32": change("manifest.json", lambda raw: b"[" * 500_000),
    "no manifest.json": lambda: (NEWEST / "manifest.json").unlink(),
    "no model.safetensors": lambda: (NEWEST / "model.safetensors").unlink(),
    "and no other file": lambda: rewrite(files={"../model.safetensors": {"bytes": 1, "crc32": 1}}),
    "its 'score' is 3": lambda: rewrite(score=3),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_or_passed_over(train, message):
    train(epochs=2)
    DAMAGE[message]()
    with pytest.raises(ResumeError, match=message):
        train(Checkpoint(resume=NEWEST))
    with pytest.warns(ResumeWarning, match=f"{message}.*Falling back to step-00000003"):
        resumed = train(seed=1)
    assert_same_weights(resumed.model, train(run_dir="unbroken").model)
    assert Path("run/checkpoints/set-aside-1", NEWEST.name).is_dir()


def test_load_weights_checks_the_weights(train):
    train(epochs=2)
    change("model.safetensors", flip)()
    with pytest.raises(ResumeError, match="fails its checksum"):
        load_weights(make_model(dropout=0.3), NEWEST / "model.safetensors")


def test_a_run_is_never_started_afresh_over_damaged_checkpoints(train, saved_steps):
    train(epochs=2)
    for path in Path("run").rglob("state.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(ResumeError, match="before it"):
        train()
    assert saved_steps() == [3, 6]


def test_a_newer_format_is_not_passed_over(train):
    train(epochs=2)
    rewrite(format=2)
    with pytest.raises(ResumeError, match=r"has format 2.*Upgrade"):
        train()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_again(train, encoding):
    train(epochs=2)
    change("manifest.json", lambda raw: raw.decode().replace("\n", "\r\n").encode(encoding))()
    assert train(Checkpoint(resume=NEWEST)).resumed


def test_only_its_own_files_are_pruned(train, saved_steps):
    train(epochs=2)
    (NEWEST / "notes.txt").touch()
    shutil.copytree(NEWEST, "run/checkpoints/step-00000006-copy")
    train(Checkpoint(keep=1), epochs=4)
    left = {path.name for path in NEWEST.parent.iterdir()}
    assert left == {NEWEST.name, "step-00000006-copy", "step-00000012"}


@pytest.mark.slow
def test_a_kill_between_any_two_operations_of_a_save(train):
    def dying(function):
        def call(*arguments, **options):
            if next(operations) == fatal:
                os._exit(9)
            return function(*arguments, **options)

        return call

    def checkpoint():
        return Checkpoint(keep=1, monitor="val/loss")

    # The resumed run exports the best, saves step 3 again, saves step 6, and prunes.
    unbroken = train(checkpoint(), epochs=2, run_dir="unbroken")
    train(checkpoint(), StopAt(3), run_dir="start")
    for fatal in range(99):
        shutil.copytree("start", folder := f"killed-{fatal}")
        if not (child := os.fork()):
            try:
                operations = iter(range(99))
                for owner, name in (
                    (Path, "rename"),
                    (Path, "replace"),
                    (os, "fsync"),
                    (os, "rmdir"),
                ):
                    setattr(owner, name, dying(getattr(owner, name)))
                train(checkpoint(), epochs=2, run_dir=folder)
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != 9:
            break
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*trains no further")
            resumed = train(checkpoint(), seed=1, epochs=2, run_dir=folder)
        assert_same_weights(resumed.model, unbroken.model)
        assert not list(Path(folder).glob("checkpoints/.*"))
    assert code == 0 and fatal > 15


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk(train, saved_steps, background):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    @hookimpl
    def on_fit_start(state):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        state.add_cleanup(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))

    train(epochs=1)
    with pytest.raises(OSError, match=r"could not write .*step-00000006.*is intact"):
        train(Checkpoint(keep=1, background=background), on_fit_start)
    assert os.listdir("run/checkpoints") == ["step-00000003"]
    assert_same_weights(train(seed=1).model, train(run_dir="unbroken").model)


def test_a_second_live_run_is_refused(train):
    first = init(make_model(), plugins=["checkpoint"], run_dir="run")
    with pytest.raises(UsageError, match="Another live run"):
        train()
    finish(first)
    assert train().step == 9


def test_the_lock_ends_with_its_process_though_children_live_on(train):
    (ready, set_ready), (released, release) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        with suppress(BaseException):
            os.close(release)
            state = init(make_model(), plugins=["checkpoint"], run_dir="run")
            if not os.fork():  # As a loader's worker.
                os.write(set_ready, b".")
            os.read(released, 1)
            del state
        os._exit(0)
    os.close(set_ready)
    try:
        assert os.read(ready, 1)
        with pytest.raises(UsageError, match="Another live run"):
            train()
        os.kill(child, 9)
        os.waitpid(child, 0)
        assert train().step == 9
    finally:
        for descriptor in (ready, released, release):
            os.close(descriptor)
