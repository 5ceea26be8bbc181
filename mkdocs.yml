# `mkdocs serve` shows the manual, and `mkdocs build --strict` checks it. Both need the `docs` extra.
site_name: hookfit
site_description: A small, exact training engine for PyTorch
site_dir: build/site

nav:
  - Start:
      - Overview: index.md
      - Installing: installing.md
      - Tutorial: tutorial.md
      - The four promises: promises.md
      - Coming from another trainer: migrating.md
      - Examples: examples.md
  - How-to:
      - Train:
          - Training: training.md
          - Learning-rate schedules: schedulers.md
          - Early stopping, clipping and more: recipes.md
          - Distillation: distillation.md
          - Transformers and PEFT: transformers.md
      - Save and resume:
          - Checkpoints: checkpoints.md
          - Resuming: resuming.md
          - A copy in S3 or GCS: mirror.md
      - Log and compare:
          - CSV logs: csv.md
          - Console: console.md
          - Plots: plots.md
          - TensorBoard: tensorboard.md
          - MLflow and Weights & Biases: trackers.md
          - Comparing runs: runs.md
      - Find mistakes:
          - The doctor: doctor.md
          - Troubleshooting: troubleshooting.md
      - Go faster:
          - Autotune: autotune.md
          - Speed plugins: speed.md
          - Trimming padding: trim-padding.md
          - Lazy logits: lazy-logits.md
          - Devices: devices.md
          - Several processes: distributed.md
      - Extend:
          - Writing plugins: writing-plugins.md
          - Built-in plugins: built-in.md
  - Reference:
      - Hooks: hooks.md
      - Checkpoint format: checkpoint-format.md
      - Performance: performance.md
      - Changelog: changelog.md
      - Core API:
          - hookfit: api.md
          - hookfit.hookspecs: api-hooks.md
          - hookfit.toolkit: api-toolkit.md
      - Plugin API: []  # docs/site/pages.py adds a page for each package under plugins/.
  - Internals:
      - Development: development.md
      - How the core checks a run: internals.md
      - Plugin internals: plugin-internals.md

not_in_nav: |
  /examples/*.md

exclude_docs: |
  /site/*.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/site/pages.py

watch: [README.md, CHANGELOG.md, core, plugins]

theme:
  name: material
  font: false  # The site makes no request to another host.
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow

extra_css: [site/style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search:
      # Also split at dots, brackets and the like, so that `state.log(...)` is found by `log`.
      separator: '[\s\-,:!=\[\]()"`/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [core, plugins/*]
          options:
            extensions: [docs/site/docstrings.py]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # One line may describe several arguments.
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_signature_annotations: true
            show_source: false
            show_labels: false
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
