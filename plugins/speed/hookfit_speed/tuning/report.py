"""What `Autotune` prints."""

from collections.abc import Mapping

from hookfit_speed.tuning.choice import Choice, as_code


def report(headline: str, verdicts: Mapping[str, str], choice: Choice) -> str:
    width = max(map(len, verdicts), default=0)
    lines = [f"Autotune: {headline}"]
    lines += [f"  {code:{width}}  {verdict}" for code, verdict in verdicts.items()]
    return "\n".join([*lines, f"  The same without Autotune: plugins={as_list(choice)}"])


def as_list(choice: Choice) -> str:
    return f"[{', '.join(as_code(name, arguments) for name, arguments in choice.items())}]"


def back_to_float32(step: int, dropped: Choice, gradients: float) -> str:
    names = " and ".join(as_code(name, arguments) for name, arguments in dropped.items())
    return (
        f"Autotune: back to float32 from step {step} on, as {names} now changes the gradients "
        f"by {gradients:.0%}."
    )


def gain(plain_s: float, tuned_s: float, spent_s: float, with_update: bool) -> str:
    took = f"The search took {spent_s:.2f} s."
    step = "a step" if with_update else "a step without its update"
    if tuned_s >= 0.99 * plain_s:
        return f"{step} takes about {_duration(plain_s)}, and no trial was faster. {took}"
    return (
        f"{step} takes about {_duration(tuned_s)} in place of {_duration(plain_s)}, "
        f"{plain_s / tuned_s:.2f} times as fast. {took}"
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.999 else f"{seconds * 1000:.3g} ms"
