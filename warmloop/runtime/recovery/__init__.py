"""What happens when an endpoint rejects a request, or lacks a feature."""
