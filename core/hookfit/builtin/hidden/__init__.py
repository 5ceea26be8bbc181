"""Saving state that no `state_dict` holds. The plugins `changes` and `exact-data` share this.

keeper     saves what has changed since the start, and sets it again
rules      decides which changes are saved, left alone or named
storable   turns a value into what a snapshot can hold, and back
"""
