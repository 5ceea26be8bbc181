"""Keeping the 4-bit layers of bitsandbytes trainable through a validation.

On a CPU with AVX512-BF16, such a layer repacks its weight for good at its first pass in eval mode.
It then rounds its scales, passes no gradient on, and scrambles its scales in `state_dict()`.
"""

from functools import partial

from hookfit import State, UsageError

_REPACKS = "support_avx512bf16_for_cpu"


def prevent_repacking(state: State) -> None:
    """Switch the repacking off until the run ends."""
    for name, layer in state.model.named_modules():
        if not vars(layer).get(_REPACKS):
            continue
        scales = getattr(layer.weight, "quant_state", None)
        if state.training and hasattr(scales, "packing_format_for_cpu"):
            raise UsageError(
                f"bitsandbytes has repacked the 4-bit layer {name!r} for inference on this CPU, at "
                "a pass in eval mode, and it can no longer be trained. Load the model again, and "
                "before fit call it only through hookfit's evaluate or predict."
            )
        setattr(layer, _REPACKS, False)
        state.add_cleanup(partial(setattr, layer, _REPACKS, True))
