"""Runs and their records, and the tables, figures and verdicts that are made from them."""
