# `make docs` builds this. The site loads nothing from the network.
site_name: gaussx
site_description: Structured Gaussian linear algebra in JAX
site_dir: build/site
use_directory_urls: false  # So that the pages also open straight from disk.
exclude_docs: "*.py*"
hooks: [docs/theme/hooks.py]
extra_css: [theme/style.css]

nav:
  - Getting started: index.md
  - Guide:
      - structures.md
      - gaussians.md
      - sparse.md
      - matrix_free.md
      - gmrf.md
      - observations.md
      - laplace.md
      - ssm.md
      - messages.md
      - numpyro.md
      - devices.md
  - Notebooks: []  # The hooks list them.
  - API:
      - api/index.md
      - api/operators.md
      - api/linalg.md
      - api/gaussians.md
      - api/gmrf.md
      - api/observations.md
      - api/ssm.md
      - api/messages.md
      - api/numpyro.md
      - api/extending.md
  - Numerics and NaN: numerics.md
  - performance.md
  - architecture.md
  - equivalents.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, toc.integrate]

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/theme/docstrings.py]
            docstring_section_style: list
            members: false  # A page lists those of a class that are public.
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_attribute_values: false
            show_source: false
            heading_level: 3
