"""Devices, mesh, placement, precision, the memory plan and attention kernels."""
