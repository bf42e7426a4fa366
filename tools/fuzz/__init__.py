"""Damages token files, recipes and states at random, to see that none is misread."""
