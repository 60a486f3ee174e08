"""The trainer that runs a script's loop: how many steps it plans, and its settings."""

import math
import sys
import traceback
from typing import Any

from benchbed.observer.objects import instances


def planned_steps() -> int | None:
    """Call it during a step. It knows Hugging Face's Trainer and Lightning's."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "transformers.trainer" and frame.f_code.co_name == "train":
            state = frame.f_locals["self"].state
            return state.max_steps - state.global_step
        if module.endswith(".trainer.trainer") and frame.f_code.co_name == "fit":
            trainer = frame.f_locals["self"]
            total = getattr(trainer, "estimated_stepping_batches", math.inf)
            return int(total) - trainer.global_step if 0 < total < math.inf else None
    return None


def hugging_face_trainers() -> list[Any]:
    module = sys.modules.get("transformers.trainer")
    return instances(module.Trainer) if module else []
