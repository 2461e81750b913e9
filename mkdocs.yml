# Build with `python3 dev.py docs`. A page that is not in `nav`, or a link that leads nowhere, fails the build.
site_name: saga-orchestrator
site_description: Durable sagas for Python, on one event log.
strict: true
# So that the site can be opened from disk, with no server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/twins.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - comparison.md
  - How to:
      - fastapi.md
      - django.md
      - task-queues.md
      - agents.md
      - deploys.md
      - on-call.md
      - Examples:
          - source/sagas/shop/README.md
          - source/sagas/swarm/README.md
  - Write:
      - sagas.md
      - runs.md
      - testing.md
      - fan-out.md
      - waiting.md
      - policies.md
      - escalations.md
      - your-database.md
      - facts.md
      - decisions.md
      - views.md
  - Operate:
      - workers.md
      - queues.md
      - choosing.md
      - deployment.md
      - postgresql.md
      - dramatiq.md
      - server.md
      - console.md
      - observability.md
      - secrets.md
      - forensics.md
      - retention.md
      - backup.md
  - Reference:
      - api.md
      - command-line.md
      - commands.md
      - http.md
      - mcp.md
      - events.md
      - Event format: source/events/README.md
      - settings.md
      - limits.md
      - Changelog: source/CHANGELOG.md
  - Understand:
      - guarantees.md
      - architecture.md
      - performance.md
      - simulator.md
      - chaos.md
      - cases.md
      - contributing.md
