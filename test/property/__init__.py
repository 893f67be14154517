"""Seeded random PyTorch programs, taken through the whole flow and compared with float."""
