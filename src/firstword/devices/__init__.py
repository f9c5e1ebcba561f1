"""The hardware that runs a graph. `Device` and `Runner` in device.py are all that the engine sees.

cpu/ is the only package that imports the native extension, and reference.py runs graphs in NumPy.
Devices import `graph`, and know nothing of checkpoints, sequences or text.
"""
