"""Taking many runs through their steps: on which devices, in which groups, and driven how."""
