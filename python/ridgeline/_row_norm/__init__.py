"""Layer and RMS norm in PyTorch."""
