site_name: otptorch
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: hooks/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

theme:
  name: material
  font: false  # The theme would fetch its fonts from another site.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, search.highlight]

extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/hooks/generated.py
  - docs/hooks/layout.py

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-.,:=()`]+'  # So that "microbatches" finds `replica.microbatches(...)`.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

# A page in guides/ or reference/ that is not listed here goes to the end of its section.
nav:
  - Overview: index.md
  - tutorial.md
  - ideas.md
  - Guides:
      - guides/sync-modes.md
      - guides/torchrun.md
      - guides/transformers.md
      - guides/lightning.md
      - guides/accelerate.md
      - guides/torchtitan.md
      - guides/slurm.md
      - guides/kubernetes.md
      - guides/skypilot.md
      - guides/long-runs.md
      - guides/last-night.md
  - Reference:
      - reference/index.md
      - Python:
          - reference/api/training.md
          - reference/api/otptorch.md
          - reference/api/cluster.md
          - reference/api/journal.md
      - reference/commands.md
      - reference/loops.md
      - reference/data.md
      - reference/training.md
      - reference/failures.md
      - reference/snapshots.md
      - reference/drift.md
      - reference/controller.md
      - reference/launch.md
      - reference/integrations.md
      - reference/clusters.md
      - reference/slurm.md
      - reference/kubernetes.md
      - reference/skypilot.md
      - reference/inspection.md
      - reference/journal.md
      - reference/supervision.md
      - reference/actors.md
      - reference/monarch.md
      - reference/native.md
      - reference/rdma.md
      - reference/security.md
      - reference/versions.md
      - reference/performance.md
      - reference/architecture.md
  - Project:
      - repository/CONTRIBUTING.md
      - repository/CHANGELOG.md
