"""Giving a run a feed that can come back to its exact place."""

from hookfit import Feed, PluginError, State, hookimpl
from hookfit.builtin.exact_data.feed import ExactFeed


class ExactData:
    """Bring the data back to the same batches after a resume, and warn if that fails."""

    @hookimpl
    def transform_feed(self, state: State, feed: Feed) -> Feed:
        return ExactFeed(feed.given, feed.data, state.devices, feed.is_borrowed)

    @hookimpl(trylast=True, specname="transform_feed")
    def refuse_another_feed(self, state: State, feed: Feed) -> None:
        if not isinstance(feed, ExactFeed):
            names = " or ".join(map(repr, state.hooks.plugins_with("transform_feed")))
            raise PluginError(
                f"Plugin {names} has replaced the feed with which 'exact-data' checks a resume. "
                "If the new feed finds its place by itself, add 'no:exact-data' to plugins=. To "
                "watch or change the batches, use transform_data."
            )
