site_name: optax_ts
site_description: The stochastic two-step optimizer for Optax
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - index.md
  - choosing.md
  - optimizers.md
  - recipes.md
  - layout.md
  - migrating.md
  - diverging.md
  - stability.md
  - training.md
  - comparing.md
  - tasks.md
  - suite.md
  - networks.md
  - gpu.md
  - data.md
  - results.md
  - api.md
  - contributing.md
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight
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
            show_source: false
            # The three weights often share one line of a docstring.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
