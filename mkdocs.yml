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
hooks: [docs/_build/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [assets/site.css]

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
            extensions: [docs/_build/async_counterparts.py]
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
      - start/tutorial.md
      - start/comparison.md
      - start/glossary.md
  - Guide:
      - guide/workflows.md
      - guide/entities.md
      - guide/sagas.md
      - guide/runs.md
      - guide/waiting.md
      - guide/fan-out.md
      - guide/failures.md
      - guide/testing.md
      - guide/your-database.md
      - guide/workers.md
      - guide/queues.md
  - Recipes:
      - recipes/fastapi.md
      - recipes/django.md
      - recipes/dramatiq-and-celery.md
      - source/sagas/shop/README.md
  - Agents:
      - agents/index.md
      - agents/pydantic-ai.md
      - agents/openai-agents.md
      - agents/langgraph.md
      - agents/streams.md
      - agents/questions.md
      - agents/budgets.md
      - agents/external.md
      - source/sagas/swarm/README.md
  - Coordination:
      - coordination/facts.md
      - coordination/decisions.md
      - coordination/views.md
  - Operate:
      - operate/production.md
      - operate/upgrading.md
      - operate/troubleshooting.md
      - operate/monitoring.md
      - operate/server.md
      - operate/secrets.md
      - operate/backup-and-retention.md
      - operate/tuning.md
  - Reference:
      - reference/python.md
      - reference/cli.md
      - reference/http.md
      - reference/events.md
      - Event format: source/events/README.md
      - reference/settings-and-limits.md
      - reference/guarantees.md
      - Changelog: source/CHANGELOG.md
  - Internals:
      - internals/architecture.md
      - internals/extending.md
      - internals/performance.md
      - internals/verification.md
      - internals/known-faults.md
      - internals/contributing.md
