"""The parts of scripts/benchmark.py.

A comparison is one entry in `comparisons.COMPARISONS`. It sets two sides against each other. A side is a function
under `sides/`, which runs in a process of its own, under any interpreter.
"""
