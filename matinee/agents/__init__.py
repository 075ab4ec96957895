"""The interface of an agent, and the built-in agents. Importing this package does not import torch."""

from matinee.agents.base import Agent
from matinee.agents.loading import BUILT_IN_AGENTS, get_known_settings, load_agent

__all__ = ["BUILT_IN_AGENTS", "Agent", "get_known_settings", "load_agent"]
