"""Batching, and the position in the training data. Nothing here knows the model.

While a run trains:
    cursor      which data is in use, and how far the epoch has come
    feed        hands out the batches of one pass
    source      what the data is made of
    checks      fingerprints and states of some windows, for a resume
    workers     the states of a loader's worker processes
    sharing     validating on data that training is in the middle of

At a resume:
    catch_up    tries a seek, and falls back on a replay
    seek        loads only a few batches
    replay      loads them all
    reader      reads a pass again, for both
    hidden      undoes what a failed seek did to the data
    agreement   keeps several processes in step
    countdown   says how long a replay will take
"""
