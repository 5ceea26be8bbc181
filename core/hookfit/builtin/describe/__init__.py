"""The built-in plugin `describe`.

plugin      keeps what the run was given, and names the settings that a resume has changed
experiment  does the same for the data, the loss and the layers, by comparing their outlines
samples     outlines data
layers      outlines modules and functions
held_out    refuses a resume that would validate on samples which were trained on
"""
