"""What an implementation of each hook may do."""

from typing import Literal, NamedTuple


class Rule(NamedTuple):
    """
    Attributes:
        plain: What an implementation without `wrapper=True` does. It is "called" beside the
            others; "chained", so that it gets what the one before it returned; "replaces" the
            engine's own work, which only one plugin may do; or it is "refused".
        wrappable: Whether `wrapper=True` is allowed.
        skip: What raising `SkipStep` does. It "skips" the training step, in every process; it
            "propagates" like any exception; or it is "refused" with an error.
    """

    plain: Literal["called", "chained", "replaces", "refused"]
    wrappable: bool
    skip: Literal["skips", "propagates", "refused"]


# fmt: off
RULES = {
    #                        plain       wrappable  skip
    "get_world":        Rule("called",   False,     "refused"),
    "transform_model":  Rule("chained",  False,     "refused"),
    "get_modules":      Rule("called",   False,     "refused"),
    "transform_data":   Rule("chained",  False,     "refused"),
    "on_fit_setup":     Rule("called",   True,      "refused"),
    "get_snapshot":     Rule("called",   False,     "refused"),
    "on_fit_start":     Rule("called",   True,      "refused"),
    "on_epoch_start":   Rule("called",   True,      "refused"),
    "run_gradients":    Rule("replaces", True,      "propagates"),
    "transform_batch":  Rule("chained",  False,     "skips"),
    "run_forward":      Rule("refused",  True,      "skips"),
    "run_backward":     Rule("replaces", True,      "skips"),
    "on_out_of_memory": Rule("called",   True,      "refused"),
    "on_batch_end":     Rule("called",   True,      "skips"),
    "on_gradients":     Rule("called",   True,      "skips"),
    "run_optimizer":    Rule("replaces", True,      "propagates"),
    "on_step_end":      Rule("called",   True,      "refused"),
    "run_validation":   Rule("refused",  True,      "refused"),
    "run_inference":    Rule("replaces", True,      "refused"),
    "transform_record": Rule("chained",  False,     "refused"),
    "on_record":        Rule("called",   True,      "refused"),
    "on_epoch_end":     Rule("called",   True,      "refused"),
    "get_stop_reason":  Rule("called",   False,     "refused"),
    "on_save_point":    Rule("called",   True,      "refused"),
    "on_fit_end":       Rule("called",   True,      "refused"),
}
# fmt: on

# Plugins from before these hooks existed may have ordinary methods of the same names.
ADDED_LATER = ("run_gradients", "run_inference", "on_out_of_memory")
MAY_SKIP = tuple(hook for hook, rule in RULES.items() if rule.skip == "skips")


def rule_for(hook: str) -> Rule:
    """The rule of one of the engine's hooks, or of a hook that a plugin declares."""
    if hook in RULES:
        return RULES[hook]
    chained = hook.startswith("transform_")
    return Rule("chained" if chained else "called", not chained, "propagates")
