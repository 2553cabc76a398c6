"""warmloop beside its peers: one scripted model, one emulator, and each system in a process of its own."""
