"""The global and enclosing variables of a function."""

from types import CellType, FunctionType


class OuterVariables(dict[str, object]):
    """The variables outside a function that it names, with the values that they have now.

    Assigning to an item assigns to the variable itself.

    Example:
        OuterVariables(on_epoch_start)["stage"] = 2
    """

    def __init__(self, function: FunctionType) -> None:
        code, self._globals = function.__code__, function.__globals__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        found = {name: self._globals[name] for name in code.co_names if name in self._globals}
        for name, cell in self._cells.items():
            if cell != CellType():  # A variable that has not been assigned yet has an empty cell.
                found[name] = cell.cell_contents
        super().__init__(found)

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value
