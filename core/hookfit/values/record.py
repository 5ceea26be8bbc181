"""The rows that a run reports."""

import copy
from collections import OrderedDict
from typing import Any, NoReturn


class Record(dict[str, Any]):
    """A flat, read-only dict of what a run measured.

    To add a value, return a new mapping from `transform_record`.

    Example:
        if "val/loss" in record:
            return {**record, "val/perplexity": math.exp(record["val/loss"])}
    """

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "This mapping is read-only. To change a record, return a new one from "
            "transform_record: return {**record, 'name': value}"
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __copy__(self) -> "Record":
        return Record(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "Record":
        return Record(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as an OrderedDict, because `torch.load` refuses classes that it does not know."""
        return OrderedDict, (), None, None, iter(self.items())
