"""What an agent learns from its own traffic. Importing this package loads no numeric library."""

from warmloop.tools.profile.profile import Profile

__all__ = ["Profile"]
