"""Moved to optimizer_step.py."""

from flows.models.batching import Graph
from flows.training.optimizer_step import WEIGHTS, select
from flows.training.optimizer_step import Updater as Optimizer

__all__ = ["WEIGHTS", "Graph", "Optimizer", "select"]
