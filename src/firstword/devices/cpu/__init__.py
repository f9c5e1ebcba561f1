"""Runs graphs on the CPU's kernels. It also packs and calibrates weights for every device."""
