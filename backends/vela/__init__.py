"""Vela's configuration, and running Vela in a child process.

May import: passes.ir.
"""
