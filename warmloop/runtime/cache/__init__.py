"""Keeping the prompt cache warm. Nothing here changes what the model sees."""
