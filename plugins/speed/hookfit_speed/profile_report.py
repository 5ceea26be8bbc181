"""The text that `Profile` prints, and the reading of peak memory."""

import sys
from collections.abc import Sequence

import torch


def time_table(seconds: dict[str, float], steps: int) -> str:
    total = sum(seconds.values())
    title = f"Profile of {steps} step{'s' * (steps != 1)}"
    width = max(len(title), *(len(name) + 2 for name in seconds))
    lines = [f"{title:<{width}}  {'seconds':>9}  {'share':>6}  {'ms/step':>9}"]
    for name, spent in {**seconds, "total": total}.items():
        each = f"{1000 * spent / steps:.3f}" if steps else "-"
        lines.append(f"  {name:<{width - 2}}  {spent:9.3f}  {spent / (total or 1):6.1%}  {each:>9}")
    return "\n".join(lines)


def flops_lines(
    per_step: float, per_s: float | None, missed: Sequence[str], per_sample: Sequence[float]
) -> list[str]:
    """`per_sample` has the FLOPs of a sample in each counted step."""
    bound = "at least " if missed else ""
    rate = "" if per_s is None else f", {bound}{_with_prefix(per_s)}FLOP/s"
    lines = [f"Compute: {bound}{_with_prefix(per_step)}FLOP a step{rate}"]
    if missed:
        lines.append(f"  The count leaves out: {', '.join(missed)}.")
    if max(per_sample) > 1.05 * min(per_sample):
        low, high = _with_prefix(min(per_sample)), _with_prefix(max(per_sample))
        lines.append(
            f"  This is an estimate from {len(per_sample)} steps, in which a sample took from "
            f"{low}FLOP to {high}FLOP."
        )
    return lines


def _with_prefix(number: float) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5:
            return f"{number:.3g} {prefix}"
        number /= 1000
    return f"{number:,.2f} P"


class PeakMemory:
    """The most memory in use from now on: by tensors on an accelerator, or else by the process."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_host = device.type in ("cpu", "meta")
        # Only an accelerator's peak can be reset.
        self._earlier = self.read() if self._on_host else None
        if not self._on_host and self.read() is not None:
            torch.accelerator.reset_peak_memory_stats(device)

    def read(self) -> int | None:
        """In bytes, or None where the system does not tell."""
        if not self._on_host:
            try:
                return torch.accelerator.max_memory_allocated(self._device)
            except RuntimeError:  # This device's allocator keeps no statistics.
                return None
        if sys.platform == "win32":
            return None
        import resource  # Windows does not have it.

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def line(self, peak: int | None) -> str:
        if peak is None:
            return f"Peak memory: not available for {self._device} on this system"
        size = f"{peak / 2**20:,.1f} MiB"
        if not self._on_host:
            return f"Peak memory: {size} of tensors on {self._device}"
        if peak == self._earlier:
            return f"Peak memory: at most {size}, which this process had reached before the run"
        return f"Peak memory: {size} in this process"
