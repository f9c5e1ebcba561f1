"""An NVIDIA GPU as a device, with the CPU's order of arithmetic and so with its logits.

kernels/ holds CUDA C++ that compiler.py compiles at first use. driver.py and compiler.py are the
only modules that import NVIDIA's packages, so the tests can put an emulator in their place.
"""
