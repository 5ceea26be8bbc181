"""The built-in plugin `exact-data`.

While a run trains:
    plugin      gives the run its feed
    feed        hands out the batches of one pass
    source      what the data is made of
    landmarks   fingerprints and states of some windows, for a resume
    workers     the states of a loader's worker processes
    validation  the persistent workers of validation's loaders
    saved       the layout of all that in a snapshot

At a resume:
    catch_up    tries a seek, and falls back on a replay
    seek        loads only a few batches
    replay      loads them all
    reader      reads a pass again, for both
    agreement   keeps several processes in step
    countdown   says how long a replay will take

`first_batches` compares the validation data, and the data of a run that trains no further.
`torch_loader` has all that leans on the private parts of a DataLoader's iterator.
"""
