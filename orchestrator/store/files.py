from orchestrator.store.content_store import FileKind as FileKind  # MOVED
from orchestrator.store.content_store import FolderUnavailable as FolderUnavailable  # MOVED
from orchestrator.store.content_store import MissingFile as MissingFile  # MOVED
from orchestrator.store.content_store import atomic_write as atomic_write  # MOVED

Kind = FileKind  # MOVED
replacing = atomic_write  # MOVED
