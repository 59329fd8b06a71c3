site_name: optax-extras
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
nav:
  - Overview: index.md
  - getting-started.md
  - faq.md
  - How-to guides:
      - choosing.md
      - matrix-methods.md
      - matrices.md
      - curvature.md
      - recipes.md
      - fine-tuning.md
      - memory.md
      - mixed-precision.md
      - accumulation.md
      - devices.md
      - trainers.md
      - sparse-rows.md
      - diagnostics.md
      - configs-and-checkpoints.md
      - porting.md
      - switching.md
      - composing.md
      - own-algorithms.md
      - upgrading.md
  - Reference:
      - reference/adamw.md
      - reference/adan.md
      - reference/lamb.md
      - reference/ralars.md
      - reference/adahessian.md
      - reference/sophia.md
      - reference/muon.md
      - reference/soap.md
      - reference/api.md
      - reference/per-leaf-options.md
      - reference/configs.md
      - reference/state.md
      - reference/demo.md
  - Results:
      - results/convergence.md
      - results/memory.md
      - results/performance.md
      - results/agreement.md
  - For contributors:
      - design.md
      - contributing.md
validation:
  anchors: warn
  omitted_files: warn
extra_css:
  - style.css
hooks:
  - docs/equations.py
exclude_docs: "*.py*"
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search:
      # Also split at punctuation, so that a search for bf16 finds "(bf16)".
      separator: '[\s\-,:=()/]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_", "!^(choices|inner_rules|values?)$"]
