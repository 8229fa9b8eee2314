site_name: opscorrect
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - mkdocs-click
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
nav:
  - Getting started:
      - index.md
      - installation.md
  - How to:
      - input.md
      - cell-tables.md
      - tables.md
      - experimental-design.md
      - hits.md
      - gene-clusters.md
      - explore.md
      - python.md
      - configuration.md
      - clusters.md
      - simulation.md
      - troubleshooting.md
  - Explanation:
      - report.md
      - scores.md
      - method.md
      - results.md
      - speed.md
      - paper.md
  - Reference:
      - outputs.md
      - commands.md
      - api.md
      - glossary.md
      - citation.md
  - Development:
      - architecture.md
      - extending.md
      - development.md
