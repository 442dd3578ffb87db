"""Checks, safe arithmetic and the reading of traced programs, which every other part may use."""
