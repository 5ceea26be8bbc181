"""What can go wrong with a mirror, apart from a wrong argument."""

from hookfit import HookfitError


class MirrorError(HookfitError):
    """The mirror cannot be read, or lacks the run's latest files. `run_dir` is intact.

    Example:
        try:
            fit(model, data, run_dir="runs/first", plugins=["checkpoint", Mirror(url)])
        except MirrorError:
            print("Keep this machine: it has the only whole copy.")
    """


class StoreError(MirrorError):
    """A request failed. The message is the client's own, without secrets."""


class DamagedPart(MirrorError):
    """An object that the manifest lists is missing, or fails its checksum."""


class LeaseLost(MirrorError):
    """Another run has taken the mirror over, so this one may write no more."""
