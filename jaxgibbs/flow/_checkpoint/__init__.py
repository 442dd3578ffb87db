"""Saving a sweep as it goes, and recognising it again."""
