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
  - Home: index.md
  - Tutorial: tutorial.md
  - Ideas: concepts.md
  - Guides:
      - Images: guides/images.md
      - Text: guides/text.md
      - Tables and series: guides/tables.md
      - Serving and monitoring: guides/serving.md
      - Many GPUs: guides/many-gpus.md
      - Research: guides/research.md
  - Reference:
      - callback.md
      - results.md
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
      - limits.md
      - api.md
  - Project:
      - performance.md
      - comparison.md
      - architecture.md
      - changelog.md
