# The tools are those in .venv, so a commit is checked by the versions that `make lint` uses.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: codespell
        name: codespell
        entry: .venv/bin/codespell
        language: system
        types: [text]
