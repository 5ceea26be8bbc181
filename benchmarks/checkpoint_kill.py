"""Kill a training process with SIGKILL at random moments, and compare with the unbroken run.

Each attempt is a fork of this process, so that torch is imported once. It trains with shuffling,
augmentation and dropout, saves every other step, and is killed a random time after it enters
`fit`. Every attempt must resume from the newest checkpoint without a warning, and the final
weights, best weights and history must equal the unbroken run's bit for bit.

    python benchmarks/checkpoint_kill.py [--kills 100] [--quick]
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from hookfit import HookfitWarning, fit, hookimpl
from hookfit_checkpoint import Checkpoint


class Augmented:
    def __init__(self, samples):
        generator = torch.Generator().manual_seed(samples)
        self.x = torch.randn(samples, 32, generator=generator)
        self.y = torch.randint(4, (samples,), generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.randn(32) * random.random(), self.y[index]


def newest(run_dir):
    return max((int(path.name[5:]) for path in run_dir.glob("checkpoints/step-*")), default=0)


def train(run_dir, steps, background, tell, until):
    """One attempt. It calls `tell` as it enters fit and after each step, and idles at `until`."""
    expected = newest(run_dir)
    torch.manual_seed(expected)  # A restart must owe nothing to its seed.
    random.seed(expected)
    model = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 4))

    @hookimpl
    def on_fit_start(state):
        assert state.step >= expected, f"started at step {state.step}, not {expected}"

    @hookimpl
    def on_step_end(state):
        tell()
        if state.step == until:
            signal.pause()

    warnings.simplefilter("error", HookfitWarning)
    checkpoint = Checkpoint(every_steps=2, monitor="val/loss", background=background)
    tell()
    state = fit(
        model,
        DataLoader(Augmented(56), 8, shuffle=True),
        val=DataLoader(Augmented(16), 8),
        steps=steps,
        run_dir=run_dir,
        plugins=[checkpoint, on_fit_start, on_step_end],
        progress=False,
    )
    history = [[record["step"], record["val/loss"]] for record in state.history]
    (run_dir / "history.json").write_text(json.dumps(history))


def attempt(run_dir, steps, background=False, kill=None):
    """Run in a child. `kill` is how many of its reports to wait for, and then how many seconds."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(os.devnull, "w") as sys.stderr:
                until = steps - 1 if kill else None
                train(run_dir, steps, background, lambda: os.write(writing, b"."), until)
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
    os.close(writing)
    with open(reading, "rb", buffering=0) as reports:
        if kill:
            for _ in range(min(kill[0], steps - newest(run_dir))):
                reports.read(1)
            time.sleep(kill[1])
            os.kill(child, signal.SIGKILL)
        reports.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code != (-signal.SIGKILL if kill else 0):
        sys.exit(f"An attempt ended with {code}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--quick", action="store_true", help="5 kills")
    options = parser.parse_args()
    kills = 5 if options.quick else options.kills
    steps, chance = 6 * kills, random.Random(0)
    torch.set_num_threads(1)
    torch.optim.Adam([nn.Parameter(torch.ones(1))])  # Its lazy imports are slow in every child.

    with tempfile.TemporaryDirectory() as folder:
        unbroken, killed = Path(folder, "unbroken"), Path(folder, "killed")
        began = time.perf_counter()
        attempt(unbroken, steps)
        per_step = (time.perf_counter() - began) / steps
        in_save, places = 0, set()
        for number in range(kills):
            kill = chance.randint(1, 5), chance.uniform(0, 3 * per_step)
            attempt(killed, steps, background=number % 4 == 3, kill=kill)
            fresh = [*killed.glob("checkpoints/.step-*"), *killed.glob(".best*")]
            in_save += bool(fresh)
            places.add(newest(killed))
        attempt(killed, steps)

        files = "best.safetensors", f"checkpoints/step-{steps:08}/model.safetensors"
        for name in files:
            found, wanted = load_file(killed / name), load_file(unbroken / name)
            torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        assert (killed / "history.json").read_text() == (unbroken / "history.json").read_text()
    print(f"{kills} kills, {in_save} of them left a save half done")
    print(f"every restart resumed, from {len(places)} different steps of {steps}")
    print("weights, best weights and history: bit-identical to the unbroken run")


if __name__ == "__main__":
    main()
