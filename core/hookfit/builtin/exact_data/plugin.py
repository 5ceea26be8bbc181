"""Giving a run a feed that can come back to its exact place."""

from hookfit import Feed, State, hookimpl
from hookfit.builtin.exact_data.feed import ExactFeed


class ExactData:
    """Bring the data back to the same batches after a resume, and warn if that fails."""

    @hookimpl
    def transform_feed(self, state: State, feed: Feed) -> Feed:
        return ExactFeed(feed.given, feed.data, state.devices, feed.is_borrowed)
