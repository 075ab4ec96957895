"""Settings: how they are declared, which every run has, and how they are parsed."""

from matinee.config.fields import setting
from matinee.config.groups import EpsilonGreedySettings, NetworkSettings, ReplaySettings
from matinee.config.settings import Config
from matinee.config.task import Task

__all__ = ["Config", "EpsilonGreedySettings", "NetworkSettings", "ReplaySettings", "Task", "setting"]
