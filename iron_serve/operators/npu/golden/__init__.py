"""Inputs for each operator, and what AMD's CPU references (amd/IRON, Apache-2.0) return for them.

expected.json has the SHA-256 of each packed buffer that the references were given. expected.npz has their outputs;
for DecodeLayer, `device` is AMD's emulation of the hardware's rounding and `exact` is float64 arithmetic.
"""
