site_name: lightning_xai
site_description: Explain image classifiers, and measure which explanation to trust.
strict: true
# The pages then also work as files, without a server.
use_directory_urls: false

nav:
  - Home: index.md
  - Tutorial: tutorial.ipynb
  - Tasks:
      - explain.md
      - evaluate.md
      - recommend.md
      - audit.md
      - own-model.md
      - own-vit.md
      - own-images.md
      - labels.md
      - other-methods.md
      - paper.md
      - training.md
      - sharing.md
      - callback.md
      - sweeps.md
      - clusters.md
      - extending.md
  - Reference:
      - methods.md
      - metrics.md
      - audit-method.md
      - models.md
      - support.md
      - data.md
      - report.md
      - runs.md
      - glossary.md
  - API:
      - api/index.md
      - api/explainers.md
      - api/metrics.md
      - api/data.md
      - api/methods.md
      - api/evaluation.md
  - Measurements:
      - results.md
      - measurements.md
      - reproducing.md
      - performance.md
  - Development:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md

exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:Docstrings"]
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            filters: ["!^_"]
