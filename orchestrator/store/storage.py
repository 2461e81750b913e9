from orchestrator.store.artifacts import Artifacts as Artifacts  # MOVED
from orchestrator.store.file_storage import FolderName as FolderName  # MOVED
from orchestrator.store.file_storage import Folders as Folders  # MOVED
from orchestrator.store.file_storage import Storage as Storage  # MOVED

Place = FolderName  # MOVED
