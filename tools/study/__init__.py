"""The modules behind tools/sweep.py and tools/plot.py."""
