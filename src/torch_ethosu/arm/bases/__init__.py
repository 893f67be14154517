"""What the core's classes inherit from the Arm backend's interface, and the values that it takes.

May import: nothing.
"""
