"""The scripted model: its steps, and how they are played."""
