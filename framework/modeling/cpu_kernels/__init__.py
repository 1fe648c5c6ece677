"""Faster CPU versions of some of PyTorch's and torchvision's operators."""
