"""What the experiments share: their options, Lan & Barner's training, and their output."""
