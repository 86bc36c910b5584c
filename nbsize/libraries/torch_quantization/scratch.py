"""Moved. This file goes once nothing imports it."""

from nbsize.libraries.quantization.torch_ao import packed_kernel_scratch

__all__ = ["packed_kernel_scratch"]
