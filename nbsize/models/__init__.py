"""Recognising what a user has passed, and giving it as a torch module that can be run."""
