"""An ExecuTorch backend for Arm Ethos-U55, U65 and U85 NPUs."""
