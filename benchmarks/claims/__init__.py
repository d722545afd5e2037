"""The tables of docs/results.md: one for each claim of the four papers."""
