"""Devices, mesh, placement, precision, the memory plan and the choice of attention kernel."""
