"""Folders in the Agent Skills format, as tools. They are only ever read: nothing in them is run."""

from warmloop.tools.skill.loading import Skill, skills

__all__ = ["Skill", "skills"]
