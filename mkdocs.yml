site_name: pgcomm
site_dir: build/docs
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme: readthedocs

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, proto]
          options:
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Using it:
      - groups.md
      - failures.md
      - store.md
      - gpu.md
      - mesh.md
      - gradient-sync.md
      - weight-sync.md
      - torch.md
      - migrating.md
  - Running it:
      - launching.md
      - monitoring.md
      - operations.md
      - standby.md
  - Reference:
      - api.md
      - performance.md
      - architecture.md
      - protocol.md
