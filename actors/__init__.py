"""Environments, exploration, and the actor that plays them."""
