"""Rival learners, one idea to a file."""
