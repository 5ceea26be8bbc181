"""Computing a model's output head only where it is scored, and in chunks.

plugin    `LazyLogits`
heads     Finding the heads, and making their calls return lazy tensors
products  Catching a head's product
weights   A head's weights as they were at its call
recipe    How the values of lazy logits are computed
tensor    The lazy tensor
deferred  The operations whose result is lazy too
readers   The functions, such as `cross_entropy`, that need only some rows at a time
chunks    Running such a function, and its backward pass, chunk by chunk
joining   One lazy tensor from those of several groups of rows
"""

from hookfit_speed.lazy_logits.heads import LazyHeads
from hookfit_speed.lazy_logits.joining import join_lazily
from hookfit_speed.lazy_logits.plugin import LazyLogits

__all__ = ["LazyHeads", "LazyLogits", "join_lazily"]
