"""Reading and editing FX graphs and exported programs. It knows no operator's rule.

May import: _support, passes.ir.
"""
