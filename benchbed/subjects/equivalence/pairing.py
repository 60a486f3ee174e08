"""Finds which of a follower's weights stands for which of the leader's."""

import re
from collections.abc import Callable, Mapping

from benchbed.spec.training import WeightInfo

# What torch's compiler and its wrappers put into a name.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_checkpoint_wrapped_module)\.")


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def pair_weights(
    own: Mapping[str, WeightInfo], leaders: Mapping[str, WeightInfo], by_name_alone: bool
) -> dict[str, str] | None:
    """The leader's name for each of the follower's, or None if the parameters do not pair up.

    Frozen weights and state, such as a running mean, may be left without a partner.
    """

    def pair(is_wanted: Callable[[WeightInfo], bool]) -> tuple[dict[str, str], bool]:
        """The pairs among these weights, and whether all of them have a partner."""
        mine = [name for name, info in own.items() if is_wanted(info)]
        theirs = [name for name, info in leaders.items() if is_wanted(info)]
        named = {n: n for n in mine if n in theirs and own[n].shape == leaders[n].shape}
        if len(named) == len(mine) == len(theirs):
            return named, True
        shapes_agree = [own[name].shape for name in mine] == [leaders[n].shape for n in theirs]
        if shapes_agree and not by_name_alone:
            return dict(zip(mine, theirs, strict=True)), True
        return named, False

    parameters, is_whole = pair(lambda info: not info.is_state)
    if not is_whole:  # one side may have frozen weights of its own, such as a moving average
        trained, is_whole = pair(lambda info: info.is_trainable)
        parameters = pair(lambda info: not (info.is_trainable or info.is_state))[0] | trained
    return parameters | pair(lambda info: info.is_state)[0] if is_whole else None
