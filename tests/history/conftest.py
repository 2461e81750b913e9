from tests.maintenance.conftest import _named_folders, _replayed_migration, backend, tamper  # noqa: F401
