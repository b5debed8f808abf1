"""The PyTorch back end: CPU, CUDA and MPS."""
