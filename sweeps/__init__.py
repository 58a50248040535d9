"""Trains other people's models through ddpfix on simulated GPUs, and compares them with one device."""

from pathlib import Path

CACHE = Path(__file__).parent / ".cache"
