"""This module has moved."""

from orchestrator.rules.checkpoints import CallTrace as CallTrace  # MOVED
from orchestrator.rules.checkpoints import StoreCheckpoint as StoreCheckpoint  # MOVED
from orchestrator.rules.children import ChildUpdate as ChildUpdate  # MOVED
from orchestrator.rules.children import ParentOrder as ParentOrder  # MOVED
from orchestrator.rules.children import SpawnChild as SpawnChild  # MOVED
from orchestrator.rules.claims import AssignTask as AssignTask  # MOVED
from orchestrator.rules.claims import ClaimTask as ClaimTask  # MOVED
from orchestrator.rules.claims import CompleteTask as CompleteTask  # MOVED
from orchestrator.rules.claims import DeferTask as DeferTask  # MOVED
from orchestrator.rules.claims import ExpireClaim as ExpireClaim  # MOVED
from orchestrator.rules.claims import MoveTimeout as MoveTimeout  # MOVED
from orchestrator.rules.claims import ReleaseTask as ReleaseTask  # MOVED
from orchestrator.rules.dispatch import Command as Command  # MOVED
from orchestrator.rules.escalations import ResolveEscalation as ResolveEscalation  # MOVED
from orchestrator.rules.failures import FailByBreaker as FailByBreaker  # MOVED
from orchestrator.rules.failures import FailTask as FailTask  # MOVED
from orchestrator.rules.failures import HaltTriggerLoop as HaltTriggerLoop  # MOVED
from orchestrator.rules.machine import CallCommand, TaskReport
from orchestrator.rules.ownership import RecordOwnership as RecordOwnership  # MOVED
from orchestrator.rules.run import CancelRun as CancelRun  # MOVED
from orchestrator.rules.run import StartRun as StartRun  # MOVED
from orchestrator.rules.signals import SignalRun as SignalRun  # MOVED
from orchestrator.rules.waits import BeginWait as BeginWait  # MOVED
from orchestrator.rules.waits import NotifyWaiter as NotifyWaiter  # MOVED
from orchestrator.rules.waits import WakeTask as WakeTask  # MOVED

Write = CallCommand  # MOVED
Report = TaskReport  # MOVED
