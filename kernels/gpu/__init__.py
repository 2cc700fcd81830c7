"""The decoder's operations on NVIDIA GPUs, in Triton and FlashInfer."""
