"""Run the device tests and the benchmarks on this machine's GPU, and write a short report.

    pip install -e ".[test]" $(printf -- '-e %s ' plugins/*)
    python benchmarks/device_report.py

It needs no network. The exit code is 1 if a test or a benchmark failed. The report is written
either way.
"""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
_PARTS = ("tests", "steps", "autotune", "doctor")
_MOST_FAILURES_SHOWN = 20


def run(*arguments: object) -> tuple[bool, str]:
    """Run Python in the repository's root. Show its output as it comes, and also return it."""
    command, lines = [sys.executable, "-u", *map(str, arguments)], []
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return process.returncode == 0, "".join(lines)


def code_block(text: str) -> str:
    return f"```text\n{text.strip()}\n```"


def describe_machine() -> str:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    software = f"hookfit {metadata.version('hookfit')}, torch {torch.__version__}"
    software += f", Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    if not gpus:
        return f"{software}.\n\nThere is no CUDA device, so the tests ran on the stand-in."
    cuda = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return f"{software}, {cuda}.\n\nGPUs: {', '.join(gpus)}."


def files_with_device_tests() -> list[Path]:
    """Other test files import libraries that a machine with a GPU may lack."""
    takes_device = re.compile(r"mark\.cuda|def test_\w+\([^)]*\bdevice\b")
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [path for path in files if takes_device.search(path.read_text(encoding="utf-8"))]


def run_tests(*arguments: object) -> tuple[bool, str]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        ok, output = run("-m", "pytest", "-q", "-m", "cuda", f"--junitxml={results}", *arguments)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    # Without results, as after a crash, pytest's last words are all there is to show.
    return ok, summarise_tests(cases) if cases else code_block(output[-2000:])


def summarise_tests(cases: list[ElementTree.Element]) -> str:
    counts, skip_reasons, failures = Counter(), Counter(), []
    for case in cases:
        if problems := case.findall("failure") + case.findall("error"):
            counts["failed"] += 1
            message = " ".join(problems[0].get("message", "").split())[:300]
            failures.append(f"- `{case.get('classname')}::{case.get('name')}`: {message}")
        elif (skipped := case.find("skipped")) is not None:
            counts["skipped"] += 1
            skip_reasons[skipped.get("message")] += 1
        else:
            counts["passed"] += 1
    lines = [", ".join(f"{count} {outcome}" for outcome, count in counts.items()) + ".", ""]
    lines += failures[:_MOST_FAILURES_SHOWN]
    lines += [f"- {count} skipped: {reason}" for reason, count in skip_reasons.items()]
    return "\n".join(lines).strip()


def run_benchmark(meaning: str, *arguments: object) -> tuple[bool, str]:
    ok, output = run(*arguments)
    return ok, f"{meaning if ok else 'The benchmark failed.'}\n\n{code_block(output[-8000:])}"


def parts(quick: bool, data: Path | None) -> dict[str, Callable[[], tuple[bool, str]]]:
    """For each part of the report, a function that says whether it passed and gives its text."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    compare = ["benchmarks/compare.py", "--device", device]
    if data is not None:
        compare += ["--data", data.resolve()]
    steps, autotune = [*compare, "--no-peers"], [*compare, "--seconds", 20, "--autotune"]
    doctor = ["benchmarks/doctor_cost.py", "--device", device, "--steps", 400]
    if quick:
        meaning = "This was a run with --quick, whose times mean nothing."
        return {
            "tests": partial(run_tests, "tests/devices/test_stand_in.py"),
            "steps": partial(run_benchmark, meaning, *steps, "--quick", "--only", "step"),
        }
    paired = "Time as a multiple of the hand loop's: the median of paired runs, and its quartiles."
    return {
        "tests": partial(run_tests, *files_with_device_tests(), "-n", "auto", "--maxprocesses=12"),
        "steps": partial(run_benchmark, paired, *steps),
        "autotune": partial(run_benchmark, "Whole runs, with the search on the clock.", *autotune),
        "doctor": partial(run_benchmark, "What the doctor costs.", *doctor),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("device-report.md"))
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder; else noise is used")
    parser.add_argument("--quick", action="store_true", help="check that it runs; ignore the times")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    arguments = parser.parse_args()

    try:  # Opened first, so that a bad path is found before the work is done.
        report = arguments.output.open("w", encoding="utf-8")
    except OSError as error:
        parser.error(f"--output cannot be written: {error}")
    with report:
        print(f"# Device report\n\n{describe_machine()}", file=report, flush=True)
        passed = True
        for name, make in parts(arguments.quick, arguments.data).items():
            if name in arguments.only:
                ok, text = make()
                passed &= ok
                print(f"\n## {name.capitalize()}\n\n{text}", file=report, flush=True)
    print(f"\nThe report is in {arguments.output}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
