"""Vela's configuration, the chips that it describes, and running Vela in a child process.

May import: passes.ir.
"""
