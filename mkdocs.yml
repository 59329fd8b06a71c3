site_name: optax-extras
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - choosing.md
  - matrix-methods.md
  - matrices.md
  - recipes.md
  - memory.md
  - fine-tuning.md
  - porting.md
  - switching.md
  - composing.md
  - per-leaf-options.md
  - curvature.md
  - devices.md
  - mixed-precision.md
  - sparse-rows.md
  - own-algorithms.md
  - configs-and-checkpoints.md
  - diagnostics.md
  - performance.md
  - upgrading.md
  - api.md
  - design.md
  - contributing.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
