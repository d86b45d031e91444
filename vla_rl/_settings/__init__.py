"""Every setting's type, default, limits and help text, each stated once.

These modules import nothing heavy, so the command line refuses a wrong value before torch or a simulator is loaded.
"""
