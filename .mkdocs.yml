site_name: lightning_ood
strict: true
theme: readthedocs
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            merge_init_into_class: true
nav:
  - index.md
  - callback.md
  - models.md
  - default.md
  - guard.md
  - serving.md
  - monitoring.md
  - tuning.md
  - training.md
  - suite.md
  - detectors.md
  - extending.md
  - metrics.md
  - credibility.md
  - checkpoints.md
  - multi-gpu.md
  - performance.md
  - limits.md
  - comparison.md
  - architecture.md
  - api.md
  - changelog.md
