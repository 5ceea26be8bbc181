"""Refusing a resume in which `val=0.2` would hold out samples that the run has trained on."""

from typing import Any, TypedDict

from torch.utils.data import DataLoader, Subset

from hookfit import Data, ResumeError, State
from hookfit.builtin.describe.samples import outline_data, outline_order
from hookfit.toolkit import length


class Split(TypedDict):
    """How a run divided its dataset. The same two numbers always give the same indices."""

    total: int | None
    held_out: int  # 0 unless `val=` was a fraction.
    # These are empty without a fraction, and for samples that are not in memory.
    first_sample: list[int]  # Its checksums.
    order: list[int]  # What `outline_order` gives.


def split_of(state: State, training: Data) -> Split:
    dataset: Any = getattr(training, "dataset", None)
    if state.val_indices is None:
        return {"total": length(dataset), "held_out": 0, "first_sample": [], "order": []}
    whole, skip = dataset.dataset, [state.model]
    _, *checksums = outline_data(DataLoader(Subset(whole, [0])), skip).values()
    return {
        "total": len(whole),
        "held_out": len(state.val_indices),
        "first_sample": checksums,
        "order": outline_order(DataLoader(whole), skip),
    }


def check_split(then: Split, now: Split, is_said_to_be_new: bool) -> None:
    """`is_said_to_be_new` is whether `Restore(without=["data"])` applies."""
    if not now["held_out"]:
        return
    has_same_samples = bool(then["order"]) and then["order"][:1] == now["order"][:1]
    if has_same_samples and then["order"] != now["order"]:
        change = "had them in another order"
    elif then["total"] == now["total"] and now["held_out"] > then["held_out"]:
        change = f"held out {then['held_out']} of them"
    elif then["total"] != now["total"] and then["held_out"]:
        change = f"held out {then['held_out']} of {then['total']}"
    else:
        return
    has_same_start = bool(then["first_sample"]) and then["first_sample"] == now["first_sample"]
    may_be_new = not (has_same_samples or has_same_start)
    if is_said_to_be_new and may_be_new:
        return
    if_new = " If all these samples are new, pass restore=Restore(without=['data'])."
    raise ResumeError(
        f"val= now holds out {now['held_out']} of {now['total']} samples, and the saved run "
        f"{change}. So validation would get samples that were trained on, and score too well. "
        "Pass a new run_dir= to start afresh. To go on, split the data yourself: the samples at "
        f"the saved run's state.val_indices as val=, and the rest as data.{if_new * may_be_new}"
    )
