"""Keeping credentials out of what W&B's client records by itself when it opens a run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import wandb
from wandb.sdk.lib.gitlib import GitRepo

from hookfit.toolkit import hide_secrets


@contextmanager
def command_line_without_secrets() -> Iterator[None]:
    """The client reads `sys.argv`, and has no setting for it."""
    given, sys.argv = sys.argv, hide_secrets(sys.argv)
    try:
        yield
    finally:
        sys.argv = given


def git_without_secrets(settings: wandb.Settings) -> dict[str, str | None]:
    """Settings that replace the remote's URL.

    The client drops a URL's password but keeps its user. With GitHub's password "x-oauth-basic",
    the user is the token.
    """
    if settings.disable_git or settings.x_disable_machine_info:
        return {}
    settings.infer_git_root()
    repo = GitRepo(settings.git_root, settings.git_remote, commit=settings.git_commit)
    if not (url := settings.git_remote_url or repo.remote_url):
        return {}
    # Without the mark, W&B's link to the repository works. Given a URL, it looks for no commit.
    return {
        "git_remote_url": hide_secrets(url).replace("<hidden>@", ""),
        "git_commit": repo.last_commit,
    }
