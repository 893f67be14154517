"""The compile spec and the TOSA serializer. Subfolders take a partition to its payload.

May import: _support, arm.bases, passes.ir, runtime, backends.vela.
"""
