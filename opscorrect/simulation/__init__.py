"""Simulated screens with ground truth, written in the formats of real screens."""

from opscorrect.simulation.settings import Simulation
from opscorrect.simulation.writer import get_image_entry, list_entries, write_screen

__all__ = ["Simulation", "get_image_entry", "list_entries", "write_screen"]
