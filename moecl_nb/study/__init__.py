"""What several notebooks share: Study, verdicts, tables and the style of plots."""
