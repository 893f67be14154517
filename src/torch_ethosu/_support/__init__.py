"""Small helpers that know nothing of the compiler: files, progress bars, SQNR and private APIs.

May import: nothing.
"""
