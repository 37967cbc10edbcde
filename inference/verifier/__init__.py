"""Tests that hold any sampler's draws to the exact posterior."""
