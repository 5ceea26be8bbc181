"""Whether a long run costs more a step than a short one, and what importing hookfit costs.

Each run is a new process that trains the small MLP with CSV logging, so its peak memory is its own.
Its time is taken over that of a hand-written loop, epoch by epoch, which cancels drift.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from paired import summarise

TRAIN = """
import copy, json, resource, sys, tempfile, time, torch, hookfit
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
twin = copy.deepcopy(model)
optimizer, twins = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, twin))
data = [(torch.randn(32, 32), torch.randint(10, (32,))) for _ in range(500)]
ours = by_hand = 0
with tempfile.TemporaryDirectory() as folder:
    options = {"plugins": ["csv"], "run_dir": folder, "progress": False}
    state = hookfit.init(model, data, optimizer=optimizer, steps=int(sys.argv[1]), **options)
    while state.stop_reason is None:
        began = time.perf_counter()
        state = hookfit.train_epoch(state)
        middle = time.perf_counter()
        for x, y in data:
            twins.zero_grad()
            torch.nn.functional.cross_entropy(twin(x), y).backward()
            twins.step()
        ours, by_hand = ours + middle - began, by_hand + time.perf_counter() - middle
    hookfit.finish(state)
print(json.dumps([ours / by_hand, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
"""

IMPORT = """
import time
began = time.perf_counter()
import torch
middle = time.perf_counter()
import hookfit
print([middle - began, time.perf_counter() - middle])
"""


def run(code: str, *arguments: object) -> list[float]:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="check that it runs; ignore the times")
    steps, rounds = (10, 1) if parser.parse_args().quick else (10_000, 3)

    pairs = [(run(TRAIN, steps), run(TRAIN, steps * 10)) for _ in range(rounds)]
    print(f"{steps * 10:,} steps over {steps:,}:")
    for index, name in enumerate(("time a step", "peak memory")):
        print(f"  {name}  {summarise([long[index] / short[index] for short, long in pairs])}")

    compileall.compile_dir(Path(find_spec("hookfit").origin).parent, quiet=1)  # As pip does.
    imports = [run(IMPORT) for _ in range(rounds * 2 - 1)]
    torch_s, own_s = map(statistics.median, zip(*imports, strict=True))
    print(f"import hookfit adds {own_s * 1e3:.0f} ms, {own_s / torch_s:.1%} of import torch")


if __name__ == "__main__":
    main()
