"""The report of a compiled program: its data, and its text and HTML forms.

May import: _support, passes.ir, runtime, backends.vela, backends.stream,
backends.compiler.
"""
