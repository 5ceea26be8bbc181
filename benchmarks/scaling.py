"""Whether a long run costs more a step than a short one, and what importing hookfit costs.

Each run is a new process that trains the small MLP with CSV logging, so its peak memory is its own.
"""

import argparse
import json
import statistics
import subprocess
import sys

from paired import summarise

TRAIN = """
import json, resource, sys, tempfile, time, torch, hookfit
steps = int(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = [(torch.randn(32, 32), torch.randint(10, (32,))) for _ in range(500)]
with tempfile.TemporaryDirectory() as folder:
    options = {"plugins": ["csv"], "run_dir": folder, "progress": False}
    began = time.perf_counter()
    hookfit.fit(model, data, optimizer=optimizer, steps=steps, **options)
    seconds = time.perf_counter() - began
print(json.dumps([seconds / steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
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

    imports = [run(IMPORT) for _ in range(rounds * 2 - 1)]
    torch_s, own_s = map(statistics.median, zip(*imports, strict=True))
    print(f"import hookfit adds {own_s * 1e3:.0f} ms, {own_s / torch_s:.1%} of import torch")


if __name__ == "__main__":
    main()
