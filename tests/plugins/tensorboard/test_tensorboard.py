import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary.writer.record_writer import RecordWriter

from hookfit import HookfitWarning, UsageError, World, evaluate, fit, hookimpl, snapshot
from hookfit_tensorboard import TensorBoard, marks
from open_elsewhere import Holder
from reference import (
    Records,
    StopAt,
    assert_same_weights,
    hand_loop,
    make_batches,
    make_model,
    run_python,
    sgd,
)

FOLDER = Path("run/tensorboard")
DATA = make_batches(4, 4, 4)


def train(*plugins, board="tensorboard", data=DATA, **options):
    options = {"epochs": 3, "log_every_steps": 1, "run_dir": "run", "progress": False, **options}
    return fit(make_model(), data, val=DATA[:1], plugins=[board, *plugins], **options)


def read(folder=FOLDER):
    return event_accumulator.EventAccumulator(str(folder), {"images": 0, "histograms": 0}).Reload()


def curves(folder=FOLDER):
    """What the public reader gives, checked against the server's reader and the bare file."""
    reader = read(folder)
    tags = [tag for tag in reader.Tags()["scalars"] if not tag.endswith("samples_per_s")]
    found = {tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in tags}
    server = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    events = [
        e
        for p in sorted(Path(folder).glob("*tfevents*"))
        for e in LegacyEventFileLoader(str(p)).Load()
    ]
    for tag, points in found.items():
        steps = [step for step, _ in points]
        assert [each.step for each in server.Tensors(tag)] == steps
        assert [e.step for e in events for value in e.summary.value if value.tag == tag] == steps
    return found


def steps_of(tag, folder=FOLDER):
    return [step for step, _ in curves(folder)[tag]]


class Snapshots(list):
    @hookimpl
    def on_save_point(self, state):
        self.append(snapshot(state))

    def at(self, step):
        return next(each for each in self if each["progress"]["step"] == step)


def test_records_become_curves_on_their_own_axes():
    records = Records()
    state = train(records, optimizer=sgd)
    found = curves()
    assert set(found) == {
        *("step/lr", "step/train/loss"),
        *("epoch/lr", "epoch/train/loss", "epoch/val/loss"),
    }
    for tag, points in found.items():
        kind, key = tag.split("/", 1)
        assert points == [(r[kind], pytest.approx(r[key])) for r in records if r["kind"] == kind]
    assert_same_weights(state.model, hand_loop(make_model(), DATA, epochs=3))


class WithoutLength:
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize("data", [DATA, WithoutLength()])
def test_validation_by_step_has_no_gap_and_no_double_at_an_epochs_end(data):
    train(data=data, val_every_steps=2)
    assert steps_of("step/val/loss") == [2, 3, 4, 6, 8, 9]
    assert steps_of("epoch/val/loss") == [1, 2, 3]


def test_keys_filter():
    train(board=TensorBoard(["val/*", "samples"]))
    assert set(curves()) == {"epoch/val/loss", "epoch/samples", "step/samples"}


def test_a_key_that_matches_nothing_warns():
    with pytest.warns(HookfitWarning, match="'val/los', which matched nothing.*val/loss"):
        train(board=TensorBoard("val/los"))
    train(StopAt(2), board=TensorBoard("val/loss"))


def test_late_keys_and_text_values():
    @hookimpl
    def transform_record(record):
        return {**record, "late": 2, "phase": "b", "no": None} if record["epoch"] == 3 else None

    train(transform_record)
    assert curves()["epoch/late"] == [(3, 2.0)]


def test_settings_are_text():
    train(optimizer=sgd, accumulate=2)
    text = read().Tensors("settings/text_summary")[0].tensor_proto.string_val[0].decode()
    for row in ("| accumulate | `2` |", "SGD(lr=0.1, momentum=0.9", "| parameters | `83 "):
        assert row in text


def test_a_lazy_model_has_settings_too():
    fit(torch.nn.LazyLinear(3), DATA, plugins=["tensorboard"], run_dir="run", progress=False)
    assert read().Tensors("settings/text_summary")


def test_logged_to_step_7_and_resumed_from_step_5():
    saved = Snapshots()
    train(saved, StopAt(7))
    before = next(FOLDER.glob("*tfevents*")).read_bytes()
    train(StopAt(6), resume=saved.at(5))
    assert steps_of("step/train/loss") == [1, 2, 3, 4, 5, 6]
    assert steps_of("epoch/val/loss") == [1]
    rest = (FOLDER / "superseded.1").read_bytes()
    assert rest and before.endswith(rest)
    assert max(FOLDER.glob("*tfevents*")).read_bytes().startswith(before[: -len(rest)])


@pytest.mark.parametrize("data", [DATA, WithoutLength()])
def test_a_resume_from_any_point_gives_the_unbroken_curves(data):
    saved = Snapshots()
    options = {"data": data, "val_every_steps": 2, "epochs": 2}
    train(saved, **options)
    unbroken = curves()
    for each in reversed(saved[:-1]):
        train(resume=each, **options)
        assert curves() == unbroken
    assert not Path("run/tensorboard.1").exists()


def test_a_clean_stop_is_continued_in_the_same_file(capsys):
    board = TensorBoard()
    stopped = train(StopAt(4), board=board)
    board.writer.add_scalar("test/loss", 0.5, 4)
    train(board=board, resume=stopped)
    assert len(list(FOLDER.iterdir())) == 1
    assert steps_of("step/train/loss") == list(range(1, 10))
    assert curves()["test/loss"] == [(4, 0.5)]
    assert capsys.readouterr().err == ""


def test_images_and_histograms_are_cut_back_too():
    board, saved = TensorBoard(), Snapshots()

    @hookimpl
    def on_epoch_end(state):
        board.writer.add_image("picture", torch.zeros(3, 4, 4), state.epoch)
        board.writer.add_histogram("weights", state.model[0].weight, state.step)

    train(on_epoch_end, saved, board=board, log_every_steps=None)
    train(on_epoch_end, board=board, log_every_steps=None, resume=saved.at(5))
    assert [each.step for each in read().Images("picture")] == [1, 2, 3]
    assert [each.step for each in read().Histograms("weights")] == [3, 6, 9]


def test_the_writers_methods_with_files_of_their_own():
    board = TensorBoard()

    @hookimpl
    def on_fit_start():
        board.writer.add_scalars("pair", {"a": 1.0}, 0)
        board.writer.add_hparams({"width": 8}, {"score": 0.5}, run_name="tried")
        board.writer.flush()

    train(on_fit_start, board=board)
    assert read(FOLDER / "pair_a").Scalars("pair")[0].value == 1.0
    assert read(FOLDER / "tried").Scalars("score")[0].value == 0.5


def test_a_fresh_run_keeps_the_earlier_one_beside_it(capsys):
    train()
    first = curves()
    train(epochs=2)
    train(epochs=1)
    assert curves("run/tensorboard.1") == first
    assert steps_of("epoch/val/loss", "run/tensorboard.2") == [1, 2]
    assert steps_of("epoch/val/loss") == [1]
    assert "kept as tensorboard.2" in capsys.readouterr().err


@pytest.mark.parametrize("other_batches", [0, 2, 3])
def test_a_resume_into_another_folder_starts_with_the_history(other_batches):
    stopped = train(StopAt(4), run_dir="elsewhere")
    if other_batches:
        train(data=DATA[:other_batches])
    train(resume=stopped)
    assert steps_of("epoch/val/loss") == [1, 2, 3]
    assert steps_of("step/train/loss") == [5, 6, 7, 8, 9]
    assert Path("run/tensorboard.1").exists() == bool(other_batches)


@pytest.mark.parametrize("damage", [lambda data: data[:-7], lambda data: data + bytes(40)])
def test_a_torn_file_is_continued(damage):
    stopped = train(StopAt(4))
    (path,) = FOLDER.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    train(resume=stopped)
    assert steps_of("epoch/val/loss") == [1, 2, 3]
    assert steps_of("step/train/loss")[-5:] == [5, 6, 7, 8, 9]


def test_what_was_logged_is_readable_after_an_error():
    @hookimpl
    def on_gradients(state):
        if state.step == 5:
            raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        train(on_gradients)
    assert steps_of("step/train/loss") == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_what_was_logged_is_readable_after_a_kill():
    code = """
        import os, signal
        from hookfit import fit, hookimpl
        from reference import make_batches, make_model

        @hookimpl
        def on_gradients(state):
            if state.step == 3:
                os.kill(os.getpid(), signal.SIGKILL)

        fit(make_model(), make_batches(4, 4, 4), log_every_steps=1, run_dir="run",
            plugins=["tensorboard", on_gradients])
    """
    assert run_python(code, check=False).returncode == -signal.SIGKILL
    assert steps_of("step/train/loss") == [1, 2]


def test_other_ranks_write_nothing():
    board = TensorBoard()

    @hookimpl
    def get_world():
        return World(rank=1)

    @hookimpl
    def on_epoch_end(state):
        board.writer.add_scalar("own", 1.0, state.epoch)

    train(get_world, on_epoch_end, board=board)
    assert not Path("run").exists()


def test_evaluate_writes_nothing():
    evaluate(make_model(), DATA, plugins=["tensorboard"], progress=False)
    assert not os.listdir()


def test_bad_input():
    with pytest.raises(UsageError, match="not a list of record keys"):
        TensorBoard(keys=3)
    with pytest.raises(UsageError, match="not a plain folder name"):
        TensorBoard(folder="a/b")
    with pytest.raises(UsageError, match="once a fit has started"):
        TensorBoard().writer.flush()
    with pytest.raises(UsageError, match="its own folder="):
        train(TensorBoard())
    Path("run").mkdir()
    FOLDER.touch()
    with pytest.raises(UsageError, match="cannot write"):
        train()


def to_version_1(path):
    """Rewrite a file's marks as the first release wrote them."""
    events = list(LegacyEventFileLoader(str(path)).Load())
    with path.open("wb") as file:
        for event in events:
            if text := event.session_log.msg:
                names = "step", "ended_epochs", "history_length", "elapsed_s"
                event.session_log.msg = json.dumps([json.loads(text)[name] for name in names])
            RecordWriter(file).write(event.SerializeToString())


def test_marks_of_version_1_are_read():
    saved = Snapshots()
    train(saved)
    unbroken = curves()
    to_version_1(*FOLDER.iterdir())
    for step in (7, 4):
        train(resume=saved.at(step))
        assert curves() == unbroken
    assert not Path("run/tensorboard.1").exists()


def test_marks_of_version_1_tell_another_run():
    stopped = train(StopAt(4), run_dir="elsewhere")
    train()
    other = curves()
    to_version_1(*FOLDER.iterdir())
    train(resume=stopped)
    assert curves("run/tensorboard.1") == other


def test_another_run_is_told_before_its_first_epoch_has_ended():
    stopped = train(StopAt(1), run_dir="elsewhere")
    train(StopAt(2))
    train(resume=stopped)
    assert steps_of("step/train/loss", "run/tensorboard.1") == [1, 2]
    assert steps_of("step/train/loss") == list(range(2, 10))


@pytest.mark.parametrize("version", [1, 2])
def test_new_points_can_be_read_wherever_the_file_is_damaged(version, capsys):
    saved = snapshot(train(StopAt(4)))
    (path,) = FOLDER.iterdir()
    if version == 1:
        to_version_1(path)
    intact = path.read_bytes()
    for offset in range(0, len(intact), len(intact) // 30):
        shutil.rmtree("run")
        FOLDER.mkdir(parents=True)
        damaged = bytearray(intact)
        damaged[offset] ^= 0x10
        path.write_bytes(damaged)
        train(resume=saved)
        *old, a, b, c, d, e = steps_of("step/train/loss")
        assert (old, [a, b, c, d, e]) == ([1, 2, 3, 4][: len(old)], [5, 6, 7, 8, 9])
        assert steps_of("epoch/val/loss") == [1, 2, 3]
        rest = (FOLDER / "superseded.1").read_bytes()
        assert damaged.endswith(rest) and len(rest) >= len(damaged) - offset
        assert "is damaged" in capsys.readouterr().err


def test_a_resume_does_not_run_the_slow_checksum_over_images(monkeypatch):
    board, checked, checksum = TensorBoard(), [], marks.masked_crc32c

    @hookimpl
    def on_epoch_end(state):
        board.writer.add_image("noise", torch.rand(3, 64, 64), state.epoch)

    stopped = train(on_epoch_end, StopAt(7), board=board)
    monkeypatch.setattr(marks, "masked_crc32c", lambda d: checked.append(len(d)) or checksum(d))
    train(resume=stopped)
    assert 0 < max(checked) < 64 * 64


@pytest.mark.parametrize("new_too", [False, True])
@pytest.mark.parametrize("allows", ["", "r"])
def test_a_file_that_another_program_holds_loses_no_event(allows, new_too):
    train(run_dir="unbroken")
    unbroken, saved = curves("unbroken/tensorboard"), Snapshots()
    with Holder("*tfevents*", allows=allows, epochs=[2], new_too=new_too) as holder:
        train(holder, saved)
    assert holder.refusals
    assert curves() == unbroken
    train(resume=saved.at(5))
    assert curves() == unbroken
    assert not Path("run/tensorboard.1").exists()


def test_events_that_no_event_file_takes_end_up_beside_it(capsys):
    with Holder("*tfevents*", epochs=[3], new_too=True) as holder:
        train(holder)
    assert "unwritten.1" in capsys.readouterr().err
    Path("rest").mkdir()
    (FOLDER / "unwritten.1").rename("rest/tfevents")
    assert steps_of("step/lr") + steps_of("step/lr", "rest") == list(range(1, 10))


@pytest.mark.parametrize("allows", ["", "r", "rw"])
def test_an_earlier_runs_file_is_moved_once_it_is_free(allows):
    train()
    earlier = curves()
    with Holder(*os.listdir(FOLDER), allows=allows, epochs=[1]) as holder:
        holder.is_holding = True
        train(holder, epochs=2)
    assert curves("run/tensorboard.1") == earlier
    assert steps_of("step/lr") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("allows", "first"), [("", 6), ("r", 1), ("rw", 1)])
def test_a_resume_from_an_earlier_step_while_the_file_is_held(allows, first):
    saved = Snapshots()
    train(saved)
    with Holder(*os.listdir(FOLDER), allows=allows):
        stopped = train(StopAt(7), resume=saved.at(5))
    train(StopAt(8), resume=stopped)
    assert [each.step for each in read().Scalars("step/lr")] == list(range(first, 9))
    assert [each.step for each in read().Scalars("epoch/val/loss")] == [1, 2]
