"""Bringing a run back, and what happens to a run_dir that is not empty."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
from plugins.mirror.places import files_in, problem, train

from hookfit import HookfitWarning, UsageError, fit, hookimpl
from hookfit_checkpoint import Checkpoint
from hookfit_mirror import MirrorError, download
from reference import StopAt, assert_same_weights, timeless


def logged(run_dir):
    return pandas.read_csv(Path(run_dir, "metrics.csv")).drop(
        columns=["elapsed_s", "samples_per_s"]
    )


@pytest.mark.parametrize("is_first", [True, False])
def test_a_new_machine_goes_on_exactly(place, is_first):
    def run(run_dir, *others, seed=0):
        plugins = [Checkpoint(monitor="val/loss"), "csv", "tensorboard"]
        plugins = [*others, *plugins] if is_first else [*plugins, *others]
        return fit(**problem(seed), epochs=3, run_dir=run_dir, plugins=plugins)

    whole = run("whole")
    run("first", place.mirror(), StopAt(7))
    assert place.files() == files_in("first")
    resumed = run("second", place.mirror(), seed=5)
    assert resumed.resumed and timeless(resumed.history) == timeless(whole.history)
    assert_same_weights(resumed.model, whole.model)
    pandas.testing.assert_frame_equal(logged("second"), logged("whole"))
    assert place.files() == files_in("second")


def test_the_files_are_back_before_any_setup(disk):
    seen = []

    @hookimpl(tryfirst=True)
    def on_fit_setup(state):
        seen.append(files_in(state.run_dir))

    train(disk.mirror(), StopAt(4))
    fit(**problem(), run_dir="new", plugins=[on_fit_setup, disk.mirror()])
    assert seen == [files_in("run")]


def test_a_folder_that_is_ahead_of_the_mirror_is_kept(disk):
    train(disk.mirror(), StopAt(4))
    train(StopAt(9))  # As if the store had been down.
    steps = []
    train(disk.mirror(), hookimpl(specname="on_step_end")(lambda state: steps.append(state.step)))
    assert steps[0] == 10 and disk.files() == files_in("run")


def test_checkpoints_that_were_set_aside_do_not_come_back(disk):
    train(disk.mirror(), StopAt(8))
    back = Checkpoint(resume="run/checkpoints/step-00000006")
    fit(**problem(), epochs=3, run_dir="run", plugins=[back, StopAt(7)])
    state = fit(**problem(), steps=1, run_dir="run", plugins=[disk.mirror()])
    assert not (state.run_dir / "checkpoints/step-00000008").exists()


@pytest.mark.parametrize("older", ["run", "copy"])
def test_an_older_folder_gives_way_and_loses_nothing(place, older, capsys):
    class Copy:
        @hookimpl
        def on_epoch_end(self):
            shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))

    train(place.mirror(), Copy(), StopAt(8))
    train(place.mirror(), StopAt(12), run_dir="elsewhere")
    before = files_in(older)
    state = train(place.mirror(), run_dir=older)
    said = capsys.readouterr().err
    assert "was older than the mirror" in said and "Resumed at step 12" in said
    assert_same_weights(state.model, train(run_dir="whole").model)
    pandas.testing.assert_frame_equal(logged(older), logged("whole"))
    aside = files_in(f"{older}/.mirror/set-aside.1")
    assert aside["metrics.csv"] == before["metrics.csv"] and aside.items() <= before.items()


def test_another_runs_folder_is_refused(place):
    train(place.mirror(), StopAt(8))
    train(run_dir="other", seed=1)
    mirrored, local = place.files(), files_in("other")
    with pytest.raises(UsageError, match=r"did not come from the mirror.*checkpoints.*new URL"):
        train(place.mirror(), run_dir="other")
    assert place.files() == mirrored and files_in("other") == local
    assert place.manifest()["writer"]["ended"]


@pytest.mark.parametrize("pattern", ["*", "checkpoints"])
def test_deleted_files_come_back(disk, pattern, capsys):
    train(disk.mirror(), StopAt(8))
    for path in Path("run").glob(pattern):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    train(disk.mirror())
    assert "Resumed at step 8" in capsys.readouterr().err


def test_what_the_script_writes_before_fit_is_no_conflict(disk):
    for job in (1, 2, 3):
        Path(f"job{job}/logs").mkdir(parents=True)
        Path(f"job{job}/logs/train.log").write_text(f"job {job}")
        Path(f"job{job}/config.yaml").write_text("lr: 0.01")
        state = train(disk.mirror(), StopAt(4 * job), run_dir=f"job{job}")
        assert state.resumed == (job > 1)
    found = {name: data for name, data in disk.files().items() if name.startswith(("log", "con"))}
    assert found == {
        "config.yaml": b"lr: 0.01",
        "logs/train.1.log": b"job 1",
        "logs/train.2.log": b"job 2",
        "logs/train.log": b"job 3",
    }


def test_a_run_that_began_without_a_mirror(disk):
    train(StopAt(4))
    train(disk.mirror(), StopAt(8))
    train(run_dir="other", seed=1)
    with pytest.raises(UsageError, match="did not come from the mirror"):
        train(disk.mirror(), run_dir="other")


def test_download_gives_plain_files_that_can_be_trained_on(place):
    train(place.mirror(), StopAt(8))
    objects = place.objects()
    assert files_in(place.download("plain")) == files_in("run") and place.objects() == objects
    assert train(place.mirror(), run_dir="plain").resumed
    with pytest.raises(UsageError, match="new or empty folder"):
        place.download("plain")


def test_download_of_nothing(place):
    with pytest.raises(UsageError, match="holds no mirrored run"):
        place.download("plain")
    assert not Path("plain").exists() and not place.objects()


@pytest.mark.parametrize("fault", ["flipped", "cut", "missing"])
def test_a_damaged_part_is_found_and_nothing_comes_back(place, fault):
    train(place.mirror(), StopAt(8))
    path = "checkpoints/step-00000008/model.safetensors"
    name = f"parts/{place.manifest()['files'][path][0]['name']}"
    data = place.read(name)
    if fault == "missing":
        place.fs.rm_file(f"{place.url}/{name}")
    else:
        place.write(name, data[:-1] + (bytes([data[-1] ^ 1]) if fault == "flipped" else b""))
    with pytest.raises(MirrorError, match=f"{path} is damaged.*skip_damaged"):
        train(place.mirror(), run_dir="new")
    assert not files_in("new")
    with pytest.warns(HookfitWarning, match=f"{path} is damaged"):
        rescued = files_in(place.download("rescued", skip_damaged=True))
    assert rescued | {path: data} == files_in("run") and path not in rescued


def test_a_missing_part_is_sent_again(disk):
    train(disk.mirror(), StopAt(8))
    for name in disk.objects("parts"):
        disk.fs.rm_file(f"{disk.url}/{name}")
    fit(**problem(), run_dir="run", plugins=[disk.mirror()])
    assert disk.files() == files_in("run")


def edit_manifest(place, change):
    change(manifest := place.manifest())
    place.write(place.manifest_name(), json.dumps(manifest).encode())


@pytest.mark.parametrize("path", ["../out", "a/../../out", "{}/out", "", "a//b", ".mirror/x"])
def test_a_path_cannot_lead_outside(disk, path, tmp_path):
    train(disk.mirror(), StopAt(2))
    path = path.format(tmp_path)
    edit_manifest(disk, lambda each: each["files"].update({path: each["files"]["metrics.csv"]}))
    for attempt in (lambda: disk.download("new"), lambda: train(disk.mirror(), run_dir="new")):
        with pytest.raises(MirrorError, match="not a file inside"):
            attempt()
    assert not Path("out").exists() and not files_in("new")


def test_a_link_cannot_lead_outside(disk):
    train(disk.mirror(), StopAt(2))
    for folder in ("new", "outside"):
        Path(folder).mkdir()
    Path("new/checkpoints").symlink_to("../outside")
    with pytest.raises(UsageError, match="symbolic link"):
        train(disk.mirror(), run_dir="new")
    assert not files_in("outside")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each.update(format=3), "Upgrade hookfit-mirror"),
        (lambda each: each.pop("files"), "is damaged"),
        (lambda each: each["files"]["metrics.csv"][0].update(name="../x"), "is damaged"),
    ],
)
def test_a_manifest_that_cannot_be_used(disk, change, message):
    train(disk.mirror(), StopAt(2))
    edit_manifest(disk, change)
    objects = disk.objects()
    with pytest.raises(MirrorError, match=message):
        train(disk.mirror(), run_dir="new")
    assert disk.objects() == objects


def test_a_manifest_that_a_kill_cut_short_is_passed_over(disk):
    train(disk.mirror(), StopAt(4))
    whole = disk.manifest_name()
    disk.write("manifests/mirror-000000009999.json", disk.read(whole)[:50])
    assert train(disk.mirror(), StopAt(6), run_dir="new").resumed

    disk.write(disk.manifest_name(), b"{")  # Now no whole one is left.
    with pytest.raises(MirrorError, match="not valid JSON"):
        train(disk.mirror(), run_dir="third")


def test_format_1_opens():
    """The folder was written by the first release. Never write it anew."""
    found = files_in(download(Path(__file__).with_name("format-1"), "plain"))
    assert found == {"notes.txt": b"first", "a folder/é.txt": b"second", "empty": b""}
