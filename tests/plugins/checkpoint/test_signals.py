import gc
import json
import signal
import threading

import pytest
from safetensors.torch import load_file

from hookfit import finish, hookimpl, init
from reference import assert_same_weights, hand_loop, make_loader, make_model, run_python

# Each case is a fork in a process group of its own, which it signals as a scheduler would.
CASES = """
import json, os, signal, sys, time
from pathlib import Path
import torch
from hookfit import fit, hookimpl, init, train_epoch
from reference import StopAt, make_loader, make_model, sgd

def run(name, number, hook, split, step, workers):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent = []

    @hookimpl(specname=hook)
    def send(state):
        # From the second batch on, both workers are sure to have started.
        if (state.split, state.step) == (split, step) and state.batch_index and not sent:
            sent.append(os.killpg(0, number))
            time.sleep(0.2 * bool(workers))

    @hookimpl(tryfirst=True)
    def on_fit_setup(state):
        state.add_cleanup(Path(f"{name}.cleaned").touch)

    def loader():
        data = make_loader(40, shuffle=True, num_workers=workers)
        # No plugin can reach this one, so its workers die of the signal.
        return type("Hidden", (), {"__iter__": lambda _: iter(data)})() if "hid" in name else data

    fit(make_model(dropout=0.3), loader(), val=loader(), optimizer=sgd, epochs=2, run_dir=name,
        plugins=[on_fit_setup, "checkpoint", send])

sgd(make_model())  # Imports what every case needs.
codes = {}
for name, case in json.loads(sys.argv[1]).items():
    if not (child := os.fork()):
        run(name, *case)
        os._exit(0)
    codes[name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
print(json.dumps(codes))

# A run that is never finished must not keep its workers, and so this process, from ending.
data = make_loader(num_workers=1, persistent_workers=True)
state = train_epoch(init(make_model(), data, plugins=["checkpoint", StopAt(1)]))
"""


@pytest.mark.slow
def test_a_signal_to_the_group_saves_and_then_ends_the_process(train, saved_steps, tmp_path):
    cases = {
        "term": (signal.SIGTERM, "on_batch_end", "train", 3, 0),
        "usr1": (signal.SIGUSR1, "on_batch_end", "train", 3, 2),
        "int": (signal.SIGINT, "on_batch_end", "train", 3, 2),
        "workers": (signal.SIGTERM, "on_batch_end", "train", 3, 2),
        "hidden": (signal.SIGTERM, "on_batch_end", "train", 3, 2),
        "validating": (signal.SIGTERM, "on_batch_end", "val", 10, 2),
    }
    done = run_python(CASES, json.dumps(cases))
    assert json.loads(done.stdout) == {name: -case[0] for name, case in cases.items()}, done.stderr
    assert "Stopped by SIGTERM at step 3. The last checkpoint is" in done.stderr
    unbroken = hand_loop(make_model(dropout=0.3), make_loader(40, shuffle=True), epochs=2)
    for name, case in cases.items():
        assert saved_steps(name) == [case[3]] and (tmp_path / f"{name}.cleaned").exists()
        data, val = (make_loader(40, shuffle=True) for _ in range(2))
        resumed = train(seed=1, data=data, val=val, epochs=2, run_dir=name)
        assert_same_weights(resumed.model, unbroken)


@pytest.fixture(autouse=True)
def handlers():
    held = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = [signal.getsignal(number) for number in held]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: [signal.getsignal(number) for number in held]
    for pair in zip(held, before, strict=True):
        signal.signal(*pair)


def sending(*numbers):
    @hookimpl
    def on_batch_end(state):
        for number in numbers if state.step == 5 else ():
            signal.raise_signal(number)

    return on_batch_end


def test_a_first_ctrl_c_finishes_the_step(train, saved_steps, handlers):
    before = handlers()
    with pytest.raises(KeyboardInterrupt):
        train(sending(signal.SIGINT), model=(model := make_model()))
    assert (saved_steps(), handlers()) == ([3, 5], before)
    saved = load_file("run/checkpoints/step-00000005/model.safetensors")
    assert saved["0.bias"].equal(model[0].bias)


def test_a_second_ctrl_c_acts_at_once(train, saved_steps, handlers):
    before = handlers()
    with pytest.raises(KeyboardInterrupt) as caught:
        train(sending(signal.SIGINT, signal.SIGINT))
    assert (saved_steps(), handlers()) == ([3], before)
    assert not hasattr(caught.value, "__notes__")


def test_an_earlier_handler_is_called_after_the_save(train, saved_steps):
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(saved_steps()))
    assert train(sending(signal.SIGUSR1, signal.SIGUSR1)).stop_reason == "SIGUSR1"
    assert seen == [[3, 5]]


def test_runs_that_end_out_of_order_or_never(handlers):
    def start(name):
        return init(make_model(), plugins=["checkpoint"], run_dir=name)

    before, first, second = handlers(), start("first"), start("second")
    finish(first)
    finish(second)
    assert handlers() == before
    start("dropped")
    gc.collect()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    finish(start("dropped"))
    assert handlers() == before


def test_an_ignored_signal_stays_ignored(train):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert train(sending(signal.SIGINT)).step == 9


def test_a_loader_gets_its_own_worker_init_fn_back(train, tmp_path):
    def note(worker):
        (tmp_path / "started").touch()

    train(data=(data := make_loader(num_workers=1, worker_init_fn=note)), epochs=1)
    assert data.worker_init_fn is note and (tmp_path / "started").exists()


def test_outside_the_main_thread(train, saved_steps):
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert saved_steps() == [6, 9]
