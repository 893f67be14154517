"""The IR, the rules that legalize PyTorch to it, and the passes that optimize it."""
