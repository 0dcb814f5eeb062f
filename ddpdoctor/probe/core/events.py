"""The moments in a job's life that more than one part of the probe cares about."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...evidence.job import Culprit, FinishReason
from ...evidence.rehearsal import Collective
from .registry import Event

# With its name, and its path unless it runs as a module.
script_starting: Event[Callable[[str, str], None]] = Event()

# Files. The path is as the job wrote it for `file_read` and `file_missing`, and else absolute.
file_read: Event[Callable[[str], None]] = Event()
file_overwritten: Event[Callable[[str], None]] = Event()
# By a rename or a hard link.
file_named: Event[Callable[[str], None]] = Event()
# A listener may create the file, and then answers True.
file_missing: Event[Callable[[str], bool | None]] = Event()

# In a rehearsal, by any means. It may be opened for that, or be the target of a rename.
checkpoint_written: Event[Callable[[str], None]] = Event()

# Child processes other than a loader's workers. They get the Process and what it is given.
child_starting: Event[Callable[[Any, dict[str, Any]], None]] = Event()
# A listener answers with the objects in what it is given that cannot be pickled.
child_not_pickled: Event[Callable[[dict[str, Any]], list[Culprit]]] = Event()
# In the child, before its target runs.
child_started: Event[Callable[[], None]] = Event()
worker_starting: Event[Callable[[], None]] = Event()

# In a loader's worker or a scanner, before it loads.
became_worker: Event[Callable[[], None]] = Event()
# A sample that takes long has got a piece further.
sample_progressed: Event[Callable[[], None]] = Event()

stand_in_started: Event[Callable[[], None]] = Event()

# Training, in a rehearsal only. Those of a step get the optimizer.
after_backward: Event[Callable[[], None]] = Event()
before_step: Event[Callable[[Any], None]] = Event()
after_step: Event[Callable[[Any], None]] = Event()
# The main thread is about to record a collective; a listener may add to the record.
collective: Event[Callable[[Collective], None]] = Event()

# The default process group is about to be destroyed.
leaving_group: Event[Callable[[], None]] = Event()
# This process will run no more of the script.
finishing: Event[Callable[[FinishReason], None]] = Event()
