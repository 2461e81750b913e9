"""The sagas that `depth` measures. They stand apart, so that its workers import nothing else."""

from orchestrator import Saga

flood, beside, apart = Saga("flood"), Saga("beside"), Saga("apart")
flood.step(lambda ctx: None, name="task", queue="bulk", pin="owner")
beside.step(lambda ctx: None, name="task", queue="bulk")
apart.step(lambda ctx: None, name="task", queue="other")
